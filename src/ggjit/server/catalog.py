"""What the server says of its models: `/v1/models`, and llama-server's `/props` and `/lora-adapters`."""

import time
from datetime import UTC, datetime

from starlette.responses import JSONResponse

from ggjit.server.adapters import adapter_names
from ggjit.server.exchange import Answer, Json
from ggjit.server.pool import ModelPool
from ggjit.server.schemas import Body
from ggjit.server.service import RequestContext

_STARTED = int(time.time())


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def model_list(pool: ModelPool, anthropic: bool) -> Json:
    """It loads nothing, so a model's sizes are known only while it is loaded."""
    cards = list[Json]()
    for served in pool.models:
        meta: Json = {"loaded": bool(model := served.model)}
        if model:
            meta |= {"n_ctx": model.context, "n_ctx_train": model.trained_context, "n_vocab": model.vocab_size}
        card = {"id": served.name, "object": "model", "created": _STARTED, "owned_by": "ggjit", "meta": meta}
        adapters = adapter_names(model, served.name) if model else ()
        cards += [card, *(card | {"id": name, "parent": served.name} for name in adapters)]
    if not anthropic:
        return {"object": "list", "data": cards}
    same = {"type": "model", "created_at": timestamp(_STARTED), "lifecycle": "active"}
    data = [same | {"id": x["id"], "display_name": x["id"], "max_input_tokens": x["meta"].get("n_ctx")} for x in cards]
    return {"data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}


async def props(ctx: RequestContext, request: Body) -> Answer:
    model = ctx.model
    return lambda: {
        "model_alias": ctx.name,
        "model_path": ctx.name,  # clients show its last part, and have no need of the rest
        "total_slots": model.parallel,
        "default_generation_settings": {"n_ctx": model.context},
        "modalities": {"vision": model.takes_images, "audio": model.takes_audio},
        "chat_template": model.metadata.get("tokenizer.chat_template", ""),
    }


async def lora_adapters(ctx: RequestContext, request: Body) -> Answer:
    loras = ctx.model.adapters.loras
    return lambda: JSONResponse([{"id": at, "path": each.path, "scale": each.scale} for at, each in enumerate(loras)])
