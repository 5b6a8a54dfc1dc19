"""What Ollama's clients ask about models: `/api/tags`, `ps`, `show`, `pull` and `version`. None of them loads one."""

import contextlib
import hashlib
import math
import time

from gguf import LlamaFileType
from pydantic import AliasChoices, Field

from ggjit.engine.infill import prepare_infill
from ggjit.errors import Error
from ggjit.server.adapters import adapter_names
from ggjit.server.catalog import timestamp
from ggjit.server.exchange import Answer, Json
from ggjit.server.pool import Header, ServedModel
from ggjit.server.protocols.ollama import FOREVER
from ggjit.server.schemas import Body
from ggjit.server.service import RequestContext
from ggjit.text.templates.template_probe import knows_reasoning

VERSION = "0.13.4"  # of Ollama's API. Clients compare it with the release that brought a feature.
_FILE_TYPES = {each.value: each.name.partition("_")[2] for each in LlamaFileType}


class Named(Body):
    needs_model = False

    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


async def version(ctx: RequestContext, request: Named) -> Answer:
    return lambda: {"version": VERSION}


async def pull(ctx: RequestContext, request: Named) -> Answer:
    """Programs pull a model before they use it. That succeeds for one that is served, and downloads nothing."""
    ctx.pool.find(request.model)
    return lambda: {"status": "success"}


async def tags(ctx: RequestContext, request: Named) -> Answer:
    def entries(served: ServedModel) -> list[Json]:
        header = Header({})
        with contextlib.suppress(Error, OSError):  # a damaged file is listed, and a request for it says what is wrong
            header = served.header
        names = [served.name, *(adapter_names(model, served.name) if (model := served.model) else ())]
        return [_entry(name, header) | {"modified_at": timestamp(header.modified)} for name in names]

    return lambda: {"models": [entry for served in ctx.pool.models for entry in entries(served)]}


async def ps(ctx: RequestContext, request: Named) -> Answer:
    def entry(served: ServedModel, device: str, context: int) -> Json:
        since, stays = time.time() if served.users else served.used, served.load and served.keep_alive
        return _entry(served.name, served.header) | {
            "expires_at": timestamp(since + stays if stays else time.time() + FOREVER),
            "size_vram": 0 if device == "cpu" else served.header.nbytes,
            "context_length": context,
        }

    loaded = [(each, each.model.device, each.model.context) for each in ctx.pool.models if each.model]
    return lambda: {"models": [entry(*each) for each in loaded]}


async def show(ctx: RequestContext, request: Named) -> Answer:
    served = ctx.pool.find(request.model)

    def answer() -> Json:
        header, model = served.header, served.model
        # Clients size their prompts by this key, so it has the context that the model is served with.
        key = f"{header.metadata['general.architecture']}.context_length"
        context = model.context if model else min(served.context or math.inf, header.metadata.get(key, 0))
        info = {name: x for name, x in header.metadata.items() if not name.startswith("tokenizer.") and _is_json(x)}
        return {
            "modified_at": timestamp(header.modified),
            "template": header.metadata.get("tokenizer.chat_template", ""),
            "details": _details(header),
            "model_info": info | {key: context, "general.parameter_count": header.parameters},
            "capabilities": _capabilities(served, bool(ctx.settings.pooling)),
        }

    return answer


def _is_json(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def _entry(name: str, header: Header) -> Json:
    """The digest tells models apart, and is not that of their weights."""
    digest = hashlib.sha256(repr((name, header.nbytes, header.modified)).encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "size": header.nbytes, "details": _details(header)}


def _details(header: Header) -> Json:
    family, count = header.metadata.get("general.architecture", ""), header.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": _FILE_TYPES.get(header.metadata.get("general.file_type", -1), header.main_type.upper()),
    }


def _capabilities(served: ServedModel, pooled: bool) -> list[str]:
    header, model = served.header, served.model
    own, template = header.metadata["general.architecture"], str(header.metadata.get("tokenizer.chat_template", ""))
    if header.metadata.get(f"{own}.pooling_type") or header.metadata.get(f"{own}.attention.causal") is False:
        return ["embedding"]
    if f"{own}.encoder.block_count" in header.metadata:  # a speech model, which cannot chat
        return ["audio"]
    vision, insert = False, any(f"tokenizer.ggml.{name}_token_id" in header.metadata for name in ("fim_pre", "prefix"))
    with contextlib.suppress(Error):
        vision = model.takes_images if model else bool(header.mmproj and header.mmproj())
    with contextlib.suppress(Error):
        insert = bool(prepare_infill(model.tokenizer, model.metadata, "", "")) if model else insert
    found = {
        "completion": True,
        "tools": True,  # whatever the template
        "thinking": knows_reasoning(template),
        "vision": vision,
        "insert": insert,
        "embedding": pooled,
    }
    return [name for name, has in found.items() if has]
