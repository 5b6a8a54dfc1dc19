"""`/v1/completions`, which continues raw text."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from pydantic import model_validator

from ggjit.engine.infill import Infill, prepare_infill
from ggjit.engine.input_processor import check_ids_fit
from ggjit.engine.outputs import Completion
from ggjit.model import Model
from ggjit.sampling.sampler import TokenLogprob, token_logprob
from ggjit.server import limits
from ggjit.server.adapters import chosen_adapters
from ggjit.server.errors import ApiError, unsupported
from ggjit.server.exchange import Answer, Events, Json
from ggjit.server.generation import IMPOSSIBLE, choice_arguments, response_header, token_bytes, token_text, usage
from ggjit.server.generation_request import Alternatives, GenerationRequest
from ggjit.server.limits import check_text_fits, longest_first
from ggjit.server.schemas import Integer, Prompts
from ggjit.server.service import RequestContext
from ggjit.text import Tokenizer

DEFAULT_TOKENS = 16  # OpenAI's
MAX_ECHOED_LOGITS = 1 << 28  # 1 GiB of them


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Integer = 1
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.best_of not in (1, self.n):
            raise unsupported("a best_of other than n", "best_of")
        if self.suffix and (self.echo or not all(isinstance(each, str) for each in self.prompt)):
            raise unsupported("a suffix with echo, or with a prompt of token ids", "suffix")
        if len(self.prompt) * self.n > limits.MAX_INPUTS:
            raise ApiError(
                400, f"{len(self.prompt)} prompts times n={self.n} is more than {limits.MAX_INPUTS} choices", "n"
            )
        return self


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str  # empty if it came as ids and the answer does not need it
    added_bos: bool  # the first id stands for nothing in the text
    scores: Sequence[TokenLogprob] = ()  # of each id after the first, if they are to be echoed
    infill: Infill | None = None


class ChoiceWriter:
    """Formats one choice, whole or in streamed parts, and tracks each token's offset in the text."""

    def __init__(self, model: Model, request: CompletionRequest, index: int, prompt: Prompt) -> None:
        self._index, self._prompt, self._echo = index, prompt, request.echo
        self._tokenizer = model.tokenizer if request.logprobs is not None else None
        self._decoder = self._tokenizer.stream_decoder(continuation=True) if self._tokenizer else None
        self._offset = len(prompt.text)

    def part(self, text: str, logprobs: Sequence[TokenLogprob], reason: str | None = None) -> Json:
        """The next part. An echoed prompt leads the first."""
        echo, self._echo, table = self._echo, False, None
        if self._tokenizer and self._decoder:
            rows = self._prompt_rows(self._tokenizer) if echo else []
            for each in logprobs:
                rows.append(_row(self._tokenizer, each, self._offset))
                self._offset += len(self._decoder.push(each.token)) if each.token < len(self._tokenizer) else 0
            columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            table = {name: [row[at] for row in rows] for at, name in enumerate(columns)}
        text = self._prompt.text + text if echo else text
        return {"index": self._index, "text": text, "logprobs": table, "finish_reason": reason}

    def _prompt_rows(self, tokenizer: Tokenizer) -> list[tuple[object, ...]]:
        prompt, decoder = self._prompt, tokenizer.stream_decoder(special=True)
        first = prompt.ids[0]
        rows: list[tuple[object, ...]] = [(token_text(token_bytes(tokenizer, first)), None, None, 0)]
        offset = 0 if prompt.added_bos else len(decoder.push(first))
        for each in prompt.scores:
            rows.append(_row(tokenizer, each, min(offset, len(prompt.text))))
            offset += len(decoder.push(each.token))
        return rows


def _row(tokenizer: Tokenizer, scored: TokenLogprob, offset: int) -> tuple[object, ...]:
    """The alternatives always include the token itself, as OpenAI's do."""
    text, logprob = token_text(token_bytes(tokenizer, scored.token)), max(IMPOSSIBLE, scored.logprob)
    top: dict[str, float] = {}
    for token, value in (*scored.top, (scored.token, logprob)):
        top.setdefault(token_text(token_bytes(tokenizer, token)), max(IMPOSSIBLE, value))
    return text, logprob, top, offset


async def open_completion(ctx: RequestContext, request: CompletionRequest, default_tokens: int | None) -> list[Prompt]:
    ctx.admit(len(request.prompt) * request.n)
    model, arguments = ctx.model, choice_arguments(request, ctx.settings.defaults, default_tokens)
    prompts = await ctx.work(lambda: longest_first(partial(_prompt, model, request), request.prompt))
    calls: list[Json] = [
        each | {"text_or_ids": prompt.infill or prompt.ids} for prompt in prompts for each in arguments
    ]
    adapters = chosen_adapters(ctx, request)
    await ctx.open(lambda call: model.stream(logprobs=request.logprobs, **call, **adapters), calls)
    return prompts


async def complete(ctx: RequestContext, request: CompletionRequest) -> Answer:
    prompts = await open_completion(ctx, request, DEFAULT_TOKENS)
    model, adapters = ctx.model, chosen_adapters(ctx, request)
    if request.echo and request.logprobs is not None:
        prompts = [await ctx.compute(partial(_scored, model, prompt, request.logprobs, adapters)) for prompt in prompts]
    choices = [ChoiceWriter(model, request, index, prompts[index // request.n]) for index in range(len(ctx.streams))]
    if request.stream:
        return _chunks(ctx, request, choices)
    await ctx.finish()
    return partial(_response, ctx, request, choices)


def _prompt(model: Model, request: CompletionRequest, index: int) -> Prompt:
    given, subject = request.prompt[index], f"prompt {index}" if len(request.prompt) > 1 else "the prompt"
    if not isinstance(given, str):
        check_ids_fit(given, model.context, subject)
        needed = request.echo or request.logprobs is not None
        return Prompt(given, model.tokenizer.decode(given, special=True) if needed else "", False)
    check_text_fits(model, given + request.suffix, subject)
    tokenizer = model.tokenizer
    if request.suffix:
        infill = prepare_infill(tokenizer, model.metadata, given, request.suffix)
        return Prompt(check_ids_fit(infill.ids, model.context, subject), given, False, infill=infill)
    ids = tokenizer.encode(given, request.add_special_tokens, parse_special=True)  # so templates can be handwritten
    added = ids[:1] == [tokenizer.bos] and not given.encode().startswith(tokenizer.piece(ids[0]))
    return Prompt(check_ids_fit(ids, model.context, subject), given, added)


def _scored(model: Model, prompt: Prompt, alternatives: int, adapters: Json) -> Prompt:
    ids = prompt.ids
    if not alternatives or len(ids) == 1:
        scores = zip(ids[1:], model.log_probs(ids, **adapters).tolist(), strict=True)
        return replace(prompt, scores=[TokenLogprob(token, score) for token, score in scores])
    if len(ids) > (most := MAX_ECHOED_LOGITS // model.vocab_size):
        message = f"the prompt has {len(ids)} tokens, but at most {most} are echoed with alternatives; use logprobs=0"
        raise ApiError(400, message, "logprobs")
    rows = zip(model.logits(ids[:-1], **adapters), ids[1:], strict=True)
    return replace(prompt, scores=[token_logprob(row, token, alternatives) for row, token in rows])


def _only_end(answer: Completion) -> list[TokenLogprob]:
    """An answer that ends at once still has a row. lm-eval drops the last, which would else be the prompt's."""
    return [answer.end_logprob] if answer.end_logprob and not answer.tokens else []


def _response(ctx: RequestContext, request: CompletionRequest, choices: list[ChoiceWriter]) -> Json:
    answers = [stream.completion for stream in ctx.streams]
    parts = [
        choice.part(each.text, each.logprobs or _only_end(each), each.finish_reason)
        for choice, each in zip(choices, answers, strict=True)
    ]
    return response_header(ctx, request, "cmpl", "text_completion") | {"choices": parts, "usage": usage(ctx, request.n)}


async def _chunks(ctx: RequestContext, request: CompletionRequest, choices: list[ChoiceWriter]) -> Events:
    head, counted = response_header(ctx, request, "cmpl", "text_completion"), request.stream_options.include_usage
    if counted:
        head["usage"] = None
    for choice in choices if request.echo else ():
        yield head | {"choices": [await ctx.work(partial(choice.part, "", ()))]}
    async with aclosing(ctx.deltas()) as deltas:
        async for index, delta in deltas:
            if delta is None:
                answer = ctx.streams[index].completion
                yield head | {"choices": [choices[index].part("", _only_end(answer), answer.finish_reason)]}
            elif delta.text or delta.logprobs:
                yield head | {"choices": [choices[index].part(delta.text, delta.logprobs)]}
    if counted:
        yield head | {"choices": [], "usage": usage(ctx, request.n)}
