"""A request's choice among the loaded adapters: by `id`, as in llama-server, or by `model`, as in vLLM."""

from typing import Annotated, Any

from pydantic import Field

from ggjit.model import Model
from ggjit.server.errors import ApiError
from ggjit.server.schemas import Body, Integer, Items, Schema
from ggjit.server.service import RequestContext


class AdapterScale(Schema):
    id: Integer
    # Bounded, since activations that overflow an f16 cache make it f32 for every client.
    scale: Annotated[float, Field(ge=-100, le=100)]


class AdapterFields(Body):
    lora: Items[AdapterScale] = []
    control_vectors: Items[AdapterScale] = []


def chosen_adapters(ctx: RequestContext, request: AdapterFields) -> dict[str, Any]:
    """The keywords for `Model`. To llama-server, an empty list means the scales that the server was started with."""
    lists = {"lora": request.lora, "control_vectors": request.control_vectors}
    chosen: dict[str, Any] = {name: [(x.id, x.scale) for x in given] or None for name, given in lists.items()}
    if (name := answering_model(ctx, request)) != ctx.name:
        if request.lora:
            raise ApiError(400, f"model names the adapter {name!r}, so leave out lora", "lora")
        chosen["lora"] = name
    return chosen


def answering_model(ctx: RequestContext, request: AdapterFields) -> str:
    """The adapter that `model` names, or else the model's own name."""
    names = {name for each in ctx.model.adapters.loras for name in (each.name, each.path)}
    return request.model if request.model and request.model in names else ctx.name


def adapter_names(model: Model, served_as: str) -> list[str]:
    """The names for /v1/models. An adapter whose name is not its alone goes by its path."""
    taken = [served_as, *(each.name for each in model.adapters.loras)]
    return [each.name if taken.count(each.name) == 1 else each.path for each in model.adapters.loras]
