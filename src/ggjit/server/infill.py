"""`/infill`, in llama-server's shapes, for editors' plugins such as llama.vim and llama.vscode."""

import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from ggjit.engine.infill import Infill, prepare_infill
from ggjit.server import limits
from ggjit.server.adapters import answering_model, chosen_adapters
from ggjit.server.exchange import Answer, Events, Json
from ggjit.server.generation import choice_arguments, stop_string
from ggjit.server.generation_request import GenerationRequest
from ggjit.server.schemas import Integer, Items, Schema
from ggjit.server.service import RequestContext


class ExtraFile(Schema):
    text: str
    filename: str = "tmp"


class InfillRequest(GenerationRequest):
    most_values = limits.MAX_VALUES

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[ExtraFile], Field(max_length=limits.MAX_INPUTS)] = []
    prompt: str = ""  # the line so far, which follows the prefix
    n: Literal[1] = 1
    n_indent: Annotated[Integer, Field(le=1 << 16)] = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Annotated[Items[str], Field(max_length=64)] = []


async def infill(ctx: RequestContext, request: InfillRequest) -> Answer:
    ctx.admit(1)
    model, [arguments] = ctx.model, choice_arguments(request, ctx.settings.defaults)
    files = [(each.filename, each.text) for each in request.input_extra]
    texts = request.input_prefix, request.input_suffix, files, request.prompt
    # The room does not depend on n_predict, so that a request for no tokens fills the cache for those that follow it.
    room = model.context - model.context // 8
    prompt = await ctx.work(lambda: prepare_infill(model.tokenizer, model.metadata, *texts, room))
    writer = _Writer(ctx, request, prompt, arguments)
    arguments = arguments | chosen_adapters(ctx, request) | ({"max_tokens": 1} if writer.only_prefill else {})
    await ctx.open(lambda call: model.stream(prompt, **call), [arguments])
    if request.stream:
        return writer.events()
    async for _ in writer.pieces():
        pass
    return partial(writer.last, whole=True)


class _Writer:
    """Follows one answer, and ends it at the limits of `n_indent` and `t_max_predict_ms`."""

    def __init__(self, ctx: RequestContext, request: InfillRequest, prompt: Infill, arguments: Json) -> None:
        self._ctx, self._request, self._prompt, self._stops = ctx, request, prompt, arguments.get("stop") or ()
        self.only_prefill = arguments["max_tokens"] == 0
        self._content, self._tokens, self._stop_type = "", list[int](), "limit"
        self._began = self._first = self._latest = time.perf_counter()

    async def pieces(self) -> AsyncGenerator[Json]:
        request, started = self._request, False
        outdented = re.compile(rf"\n[ \t]{{0,{request.n_indent - 1}}}(?=[^ \t])") if request.n_indent > 0 else None
        async with aclosing(self._ctx.deltas()) as deltas:
            async for _, delta in deltas:
                self._latest = time.perf_counter()
                self._first, started = self._first if started else self._latest, True
                if delta is None or self.only_prefill:
                    continue
                done, text = len(self._content), self._content + delta.text
                cut = outdented and outdented.search(text, max(text.rfind("\n", 0, done), 0))
                self._content = text[: cut.end()] if cut else text
                self._tokens += delta.tokens
                if delta.finish_reason == "stop" and not cut:
                    self._stop_type = "word" if delta.tokens and self._stops else "eos"
                if delta.tokens or delta.text:
                    yield self._counts() | {"content": self._content[done:], "tokens": delta.tokens, "stop": False}
                if cut or ("\n" in delta.text and 0 < request.t_max_predict_ms < 1000 * (self._latest - self._first)):
                    break
        self._ctx.close()

    async def events(self) -> Events:
        async with aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                yield piece
        yield await self._ctx.work(partial(self.last, whole=False))

    def last(self, whole: bool) -> Json:
        model, cached = self._ctx.model, self._ctx.streams[0].completion.cached_tokens
        prompt, predicted, word = len(self._prompt.ids), len(self._tokens), ""
        if self._stop_type == "word":
            word = stop_string(model.tokenizer, self._tokens, self._stops) or ""
        timings = _timing("prompt", prompt - cached, self._first - self._began)
        timings |= _timing("predicted", predicted, self._latest - self._first)
        body = self._counts() | {
            "content": self._content if whole else "",
            "tokens": self._tokens if whole and self._request.return_tokens else [],
            "stop": True,
            "model": answering_model(self._ctx, self._request),
            "generation_settings": {"n_ctx": model.context},
            "has_new_line": "\n" in self._content,
            "truncated": self._prompt.truncated,
            "stop_type": self._stop_type,
            "stopping_word": word,
            "tokens_cached": prompt + predicted,
            "timings": {"cache_n": cached} | timings,
        }
        paths = self._request.response_fields
        return {path: value for path in paths if (value := _at(body, path)) is not None} if paths else body

    def _counts(self) -> Json:
        counts = {"tokens_predicted": len(self._tokens), "tokens_evaluated": len(self._prompt.ids)}
        return {"index": 0, "id_slot": 0} | counts


def _timing(name: str, tokens: int, seconds: float) -> Json:
    figures = {"n": tokens, "ms": 1000 * seconds, "per_token_ms": 1000 * seconds / max(tokens, 1)}
    return {f"{name}_{key}": x for key, x in (figures | {"per_second": tokens / seconds if seconds else 0.0}).items()}


def _at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
