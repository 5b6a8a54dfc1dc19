"""`/v1/rerank`, in the shape that llama-server, Jina and Cohere share."""

import math
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ggjit.runtime.model_loader import model_settings
from ggjit.server.adapters import AdapterFields, answering_model, chosen_adapters
from ggjit.server.embeddings import batches, readable
from ggjit.server.exchange import Answer, Json
from ggjit.server.limits import MAX_INPUTS
from ggjit.server.schemas import Integer, Items
from ggjit.server.service import RequestContext
from ggjit.weights.pair_input import PairInput


def _document(given: Any) -> Any:
    """As in Cohere's API, an object's other fields are only handed back."""
    text = given.get("text") if isinstance(given, dict) else given
    if not isinstance(text, str) or (isinstance(given, dict) and "image" in given):
        raise ValueError("should be a string, or an object with a text and no image")
    return given if isinstance(given, dict) else {"text": text}


class RerankRequest(AdapterFields):
    query: str
    documents: Annotated[Items[Annotated[Json, BeforeValidator(_document)]], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[Integer, Field(ge=1)] | None = None
    return_documents: bool = False
    raw_scores: bool = False
    instruction: str | None = None


async def rerank(ctx: RequestContext, request: RerankRequest) -> Answer:
    ctx.admit(1)
    model = ctx.model
    reader = PairInput.read(model.metadata, model_settings(model.metadata))
    cut = partial(readable, model, reader.text)
    query, documents = cut(request.query), [cut(each["text"]) for each in request.documents]
    prompt = request.instruction and cut(request.instruction)
    score = partial(model.rerank, query, prompt=prompt, **chosen_adapters(ctx, request))
    await ctx.work(partial(score, []))  # refuses a model that is no reranker

    def count() -> list[int]:
        encode = reader.encoder(model.tokenizer, model.context, reader.text.prompt(prompt, None), query)
        return [len(encode(document)[0]) for document in documents]

    counts, scores = await ctx.work(count), list[float]()
    for batch in batches(counts):
        scores += (await ctx.compute(partial(score, documents[batch]))).tolist()

    def result(index: int) -> Json:
        raw = scores[index]
        shown = {"document": request.documents[index]} if request.return_documents else {}
        return {"index": index, "relevance_score": raw if request.raw_scores else _sigmoid(raw), **shown}

    def answer() -> Json:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(counts))
        name = answering_model(ctx, request)
        return {"object": "list", "results": list(map(result, best)), "model": name, "usage": usage}

    return answer


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))
