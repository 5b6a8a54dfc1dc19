"""`/v1/embeddings`."""

import base64
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggjit.llm import Model
from ggjit.models.pooling import NoPoolingError
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Answer, Json
from ggjit.server.limits import check_ids_fit, check_text_fits, longest_first
from ggjit.server.schemas import EmbeddingRequest
from ggjit.server.service import Ticket

BATCH_TOKENS = 1024  # a call cannot be cancelled, so this is about the most that is computed for a client who has left


async def embed(ticket: Ticket, request: EmbeddingRequest) -> Answer:
    ticket.admit(1)
    model, pooling = ticket.model, ticket.settings.pooling
    try:
        await ticket.work(partial(model.embed, [], pooling=pooling))
    except NoPoolingError:
        message = (
            "this model generates text and declares no pooling, so it gives no embeddings of its own; "
            "serve an embedding model, or start the server with --pooling mean or --pooling last"
        )
        raise ApiError(400, message) from None
    inputs = await ticket.work(lambda: longest_first(lambda at: _ids(model, request.input[at], at), request.input))
    vectors: list[NDArray[np.float32]] = []
    for batch in _batches(inputs):
        vectors.extend(await ticket.compute(partial(model.embed, batch, normalize=True, pooling=pooling)))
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
    if isinstance(given, str):
        check_text_fits(model, given, f"input {index}")
        given = model.tokenizer.encode(given)
    return check_ids_fit(model, given, f"input {index}")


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
