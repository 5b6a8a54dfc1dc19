"""`/v1/embeddings`."""

import base64
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ggjit.engine.input_processor import check_ids_fit
from ggjit.model import Model
from ggjit.runtime.model_loader import model_settings
from ggjit.server.adapters import AdapterFields, answering_model, chosen_adapters
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Answer, Json
from ggjit.server.limits import ALWAYS_READ, CHARACTERS_PER_TOKEN, check_text_fits, longest_first
from ggjit.server.schemas import Integer, Prompts
from ggjit.server.service import RequestContext
from ggjit.weights.embedding_input import EmbeddingInput
from ggjit.weights.pooling import NoPoolingError

BATCH_TOKENS = 1024  # a call cannot be cancelled, so this is about the most that is computed for a client who has left
_SEND_TEXT = "if these are OpenAI's tokens, send text: in LangChain, set check_embedding_ctx_length=False"


class EmbeddingRequest(AdapterFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: Literal[True] = True
    truncate: bool = False
    prompt_name: str | None = None
    dimensions: Annotated[Integer, Field(ge=1)] | None = None


async def embed(ctx: RequestContext, request: EmbeddingRequest) -> Answer:
    if empty := [index for index, given in enumerate(request.input) if not given]:  # OpenAI's rule, and not Ollama's
        raise ApiError(400, f"input {empty[0]} is empty", "input")
    vectors, tokens = await embeddings(ctx, request)

    def answer() -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded_vector(vector, request)}
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
        return {"object": "list", "data": data, "model": answering_model(ctx, request), "usage": usage}

    return answer


async def embeddings(
    ctx: RequestContext, request: EmbeddingRequest, normalize: bool | None = True
) -> tuple[list[NDArray[np.float32]], int]:
    """Each input's vector, and the tokens in all."""
    ctx.admit(1)
    model, pooling = ctx.model, ctx.settings.pooling
    try:
        await ctx.work(partial(model.embed, [], pooling=pooling))
    except NoPoolingError:
        message = (
            "this model generates text and declares no pooling, so it gives no embeddings of its own; "
            "serve an embedding model, or start the server with --pooling mean or --pooling last"
        )
        raise ApiError(400, message) from None
    reader, inputs = EmbeddingInput.read(model_settings(model.metadata)), list(request.input)
    prompt = reader.prompt(None, request.prompt_name)

    def count(index: int) -> int:
        """An input's tokens. All are checked first, so that a bad one wastes no work and is named by its index."""
        given, subject = inputs[index], f"input {index}"
        if not isinstance(given, str):
            if (highest := max(given)) >= model.vocab_size:
                raise ApiError(
                    400, f"{subject} has the token id {highest}, which this model lacks; {_SEND_TEXT}", "input"
                )
            tokens = len(given if request.truncate else check_ids_fit(given, model.context, subject))
        elif request.truncate:
            inputs[index] = given = readable(model, reader, given)
            tokens = len(reader.encode(model.tokenizer, prompt, given))
        else:
            check_text_fits(model, given, subject)
            reader.check_length(tokens := len(reader.encode(model.tokenizer, prompt, given)), model.context, subject)
        return min(tokens, reader.length(model.context)) if request.truncate else tokens

    counts = await ctx.work(lambda: longest_first(count, inputs))
    options = {"truncate": request.truncate, "prompt_name": request.prompt_name, **chosen_adapters(ctx, request)}
    compute = partial(model.embed, normalize=normalize, pooling=pooling, **options)
    vectors: list[NDArray[np.float32]] = []
    for batch in batches(counts):
        vectors.extend(await ctx.compute(partial(compute, inputs[batch])))
        if (request.dimensions or 0) > (width := len(vectors[0])):
            raise ApiError(
                400, f"dimensions is {request.dimensions}, but this model's vectors have {width}", "dimensions"
            )
    return vectors, sum(counts)


def readable(model: Model, reader: EmbeddingInput, text: str) -> str:
    """As much of a text as is worth tokenizing, if it is to be truncated."""
    most = max(CHARACTERS_PER_TOKEN * model.context, ALWAYS_READ)
    return text[-most:] if reader.cuts_start else text[:most]


def batches(counts: list[int]) -> Iterator[slice]:
    start = tokens = 0
    for end, count in enumerate(counts, 1):
        tokens += count
        if tokens >= BATCH_TOKENS or end == len(counts):
            yield slice(start, end)
            start, tokens = end, 0


def encoded_vector(vector: NDArray[np.float32], request: EmbeddingRequest) -> str | list[float]:
    if request.dimensions and request.dimensions < len(vector):
        vector = vector[: request.dimensions]
        vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return list(vector.tolist())
