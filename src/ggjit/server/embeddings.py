"""`/v1/embeddings`."""

import base64
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ContextError
from ggjit.llm import Model
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Answer, Json
from ggjit.server.schemas import EmbeddingRequest
from ggjit.server.service import Ticket

BATCH_TOKENS = 1024  # a call cannot be cancelled, so this is about the most that is computed for a client who has left


async def embed(ticket: Ticket, request: EmbeddingRequest) -> Answer:
    ticket.admit(1)
    model = ticket.model
    inputs = await ticket.work(lambda: [_ids(model, given, at) for at, given in enumerate(request.input)])
    vectors: list[NDArray[np.float32]] = []
    for batch in _batches(inputs):
        vectors.extend(await ticket.compute(partial(model.embed, batch, normalize=True)))
        if (request.dimensions or 0) > (width := len(vectors[0])):
            raise ApiError(
                400, f"dimensions is {request.dimensions}, but this model's vectors have {width}", "dimensions"
            )

    def answer() -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, request)}
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, inputs)))
        return {"object": "list", "data": data, "model": ticket.settings.name, "usage": usage}

    return answer


def _ids(model: Model, given: str | list[int], index: int) -> list[int]:
    """Checked here, so that a bad input costs no passes for those before it, and is named by its place."""
    if not given:
        raise ApiError(400, f"input {index} is empty", "input")
    ids = model.tokenizer.encode(given) if isinstance(given, str) else given
    if len(ids) > model.context:
        raise ContextError(f"input {index} has {len(ids)} tokens, but the context holds {model.context}")
    return ids


def _batches(inputs: list[list[int]]) -> Iterator[list[list[int]]]:
    start = tokens = 0
    for end, ids in enumerate(inputs, 1):
        tokens += len(ids)
        if tokens >= BATCH_TOKENS or end == len(inputs):
            yield inputs[start:end]
            start, tokens = end, 0


def _encoded(vector: NDArray[np.float32], request: EmbeddingRequest) -> str | list[float]:
    if request.dimensions and request.dimensions < len(vector):
        vector = vector[: request.dimensions]
        vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return list(vector.tolist())
