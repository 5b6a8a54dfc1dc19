"""Ollama's `/api/chat`, `/api/generate`, `/api/embed` and `/api/embeddings`."""

import json
import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from itertools import chain, cycle
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import from_json

from ggjit.engine.outputs import ToolCall
from ggjit.server import limits
from ggjit.server.catalog import timestamp
from ggjit.server.chat import Piece, open_chat, reply, with_readable_results
from ggjit.server.chat_request import ChatRequest, image_part
from ggjit.server.completions import CompletionRequest, open_completion
from ggjit.server.embeddings import EmbeddingRequest, embeddings, encoded_vector
from ggjit.server.errors import unsupported
from ggjit.server.exchange import Answer, Events, Json
from ggjit.server.generation import logprob_entries
from ggjit.server.generation_request import Alternatives, SamplingFields, Stops, translated
from ggjit.server.schemas import Body, Constraint, Integer, Items, Schema
from ggjit.server.service import RequestContext
from ggjit.text.replies.tools import function_of

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)(ns|us|µs|ms|s|m|h|$)"
FOREVER = 1e9  # seconds


def _duration(value: Any) -> Any:
    """Seconds, or a duration as Go writes it, such as "1h30m". A negative one is for ever."""
    if isinstance(value, str):
        if len(value) > 64 or not re.fullmatch(f"-?(?:{_AMOUNT})+", value):
            raise ValueError('should be seconds, or a duration such as "5m"')
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_AMOUNT, value))
        value = math.copysign(seconds, -1 if value[0] == "-" else 1)
    return None if isinstance(value, int | float) and not 0 <= value < FOREVER else value


def _format(value: Any) -> Any:
    if isinstance(value, str) and value not in ("", "json"):
        raise ValueError('should be "json" or a JSON Schema')
    return {"type": "object"} if value == "json" else None if value == "" else value


class Options(SamplingFields):
    """Those that say how to load a model, such as `num_ctx`, are ignored: the command line has said that."""

    num_predict: Integer | None = None
    seed: Integer | None = None
    stop: Stops | None = None


class OllamaRequest(Body):
    needs_model = False  # the handlers pass on `keep_alive`
    refuses_fields = False  # apps send what Ollama ignores, as Open WebUI does a chat's `system`

    keep_alive: Annotated[float | None, BeforeValidator(_duration)] = None


class _Generation(OllamaRequest):
    most_values = limits.MAX_VALUES
    takes_images = True

    stream: bool = True
    options: Options = Options.checked({})
    format: Annotated[Constraint | None, BeforeValidator(_format)] = None
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def shared(self) -> Json:
        """The fields that a chat and a completion both take."""
        limit = self.options.num_predict
        return {
            "model": self.model,
            "max_tokens": limit if limit is None or limit > 0 else -1,
            "seed": self.options.seed,
            "stop": self.options.stop,
            "json_schema": self.format,
        }

    def chat(self, messages: list[Json], tools: list[Json]) -> ChatRequest:
        own = {"think": self.think, "logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        return translated(ChatRequest, self.options, messages=messages, tools=tools, **own, **self.shared())


class Message(Schema):
    role: str
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Items[Json] = []
    tool_name: str = Field(default="", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""

    def for_chat(self) -> Json:
        return {
            "role": self.role.lower(),
            "content": [*map(image_part, self.images), {"type": "text", "text": self.content}],
            "reasoning_content": self.thinking or None,
            "tool_calls": self.tool_calls,
            "name": self.tool_name or None,
            "tool_call_id": self.tool_call_id or None,
        }


def _messages(messages: Sequence[Message]) -> list[Json]:
    """Ollama's clients often send no ids, by which templates pair results with calls.

    So a result answers the first open call of its tool, or else the first open call.
    """
    chat, waiting = [each.for_chat() for each in messages], list[Json]()
    for at, message in enumerate(chat):
        if message["role"] != "tool":
            calls = enumerate(message["tool_calls"])
            message["tool_calls"] = [call | {"id": call.get("id") or f"call_{at}_{index}"} for index, call in calls]
            waiting = message["tool_calls"][: limits.MAX_TOOLS]
        elif waiting:
            same_id = (call for call in waiting if call["id"] == message["tool_call_id"])
            same_name = (call for call in waiting if function_of(call).get("name") == message["name"])
            waiting.remove(answered := next(chain(same_id, same_name, waiting)))
            message["tool_call_id"] = answered["id"]
    return chat


class OllamaChat(_Generation):
    messages: Annotated[Items[Message], Field(max_length=limits.MAX_MESSAGES)] = []
    tools: Items[Json] = []


class Context(Schema):
    """The conversation that `/api/generate` has held. Clients only hand it back, so its numbers are bytes of JSON.

    Ollama's are tokens, which a chat template could not continue.
    """

    system: str = ""
    turns: Items[str] = []  # questions and answers in turn


def _context(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        if isinstance(value, list):
            return from_json(bytes(value) or b"{}")
    raise ValueError("should be the context of an earlier answer from this server")


class Generate(_Generation):
    most_values = limits.MAX_IDS

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = []
    raw: bool = False
    template: str = ""
    context: Annotated[Context, BeforeValidator(_context)] = Context()


class Embed(OllamaRequest):
    input: str | Items[str] = ""
    prompt: str = ""  # of the older route
    truncate: bool = True
    dimensions: Integer | None = None


async def chat(ctx: RequestContext, request: OllamaChat) -> Answer:
    def shaped(content: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": content} | more}

    if not request.messages:
        return await _load_only(ctx, request, shaped("", {}))
    asked = await ctx.work(lambda: request.chat(_messages(request.messages), request.tools))
    await ctx.use(request.model, request.keep_alive)
    await open_chat(ctx, await with_readable_results(ctx, asked))
    return await _answer(ctx, request, shaped)


async def generate(ctx: RequestContext, request: Generate) -> Answer:
    def shaped(content: str, more: Json) -> Json:
        return {"response": content} | more

    if request.template:
        raise unsupported("a request's own template; send the whole prompt with raw", "template")
    if not (request.prompt or request.suffix or request.images):
        return await _load_only(ctx, request, {"response": ""})
    if request.raw or request.suffix:
        if request.images:
            raise unsupported("images with raw or suffix", "images")
        own = {"prompt": request.prompt, "suffix": request.suffix} | request.shared()
        own["logprobs"] = request.top_logprobs if request.logprobs else None
        await ctx.use(request.model, request.keep_alive)
        await open_completion(ctx, translated(CompletionRequest, request.options, **own), default_tokens=None)
        return await _answer(ctx, request, shaped)

    system, turns = request.system or request.context.system, request.context.turns
    earlier = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]
    user = Message(role="user", content=request.prompt, images=request.images)
    first = [{"role": "system", "content": system}] if system else []
    asked = await ctx.work(lambda: request.chat([*first, *earlier, user.for_chat()], []))
    await ctx.use(request.model, request.keep_alive)
    await open_chat(ctx, asked)

    def context() -> Json:
        held = Context(system=system, turns=[*turns, request.prompt, ctx.streams[0].completion.content])
        return {"context": list(held.model_dump_json().encode())}

    return await _answer(ctx, request, shaped, context)


async def _load_only(ctx: RequestContext, request: _Generation, empty: Json) -> Answer:
    """A request with nothing to answer loads its model, or with a `keep_alive` of 0 unloads it."""
    served, unloading = ctx.pool.find(request.model), request.keep_alive == 0
    if served.model or not unloading:
        await ctx.use(request.model, request.keep_alive)
    done = {"done": True, "done_reason": "unload" if unloading else "load"}
    return lambda: _head(request.model or served.name) | empty | done


async def _answer(
    ctx: RequestContext, request: _Generation, shaped: Callable[[str, Json], Json], last: Callable[[], Json] = dict
) -> Answer:
    """`shaped` puts some content, with any reasoning and calls, under the route's own keys. `last` adds to the end."""
    name, answer = request.model or ctx.name, ctx.streams[0].completion

    def chunk(content: str, thinking: str, calls: list[ToolCall], logprobs: Any) -> Json:
        whole = [
            {"id": call.id, "function": {"index": at, "name": call.name, "arguments": json.loads(call.arguments)}}
            for at, call in enumerate(calls)
        ]
        more = {key: value for key, value in {"thinking": thinking, "tool_calls": whole}.items() if value}
        scores = {"logprobs": logprob_entries(ctx.model.tokenizer, logprobs)} if logprobs else {}
        return _head(name) | shaped(content, more) | scores | {"done": False}

    def ending() -> Json:
        return {
            **last(),
            **_durations(ctx),
            "done": True,
            "done_reason": "length" if answer.finish_reason == "length" else "stop",
            "prompt_eval_count": answer.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(ctx.first_token - ctx.loaded),
            "eval_count": len(answer.tokens),
            "eval_duration": _nanoseconds(time.perf_counter() - ctx.first_token),
        }

    async def events() -> Events:
        calls = []
        async with aclosing(reply(ctx)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Piece):
                    texts = ("", piece.text) if piece.kind == "reasoning" else (piece.text, "")
                    yield chunk(*texts, [], piece.logprobs)
                elif piece.kind == "whole":
                    calls.append(piece.call)
        if calls:
            yield chunk("", "", calls, ())
        yield chunk("", "", [], ()) | ending()

    if request.stream:
        return events()
    calls = [piece.call async for piece in reply(ctx) if piece.kind == "whole"]
    return lambda: chunk(answer.content, answer.reasoning, calls, answer.logprobs) | ending()


async def embed(ctx: RequestContext, request: Embed) -> Answer:
    vectors, tokens = await _vectors(ctx, request, request.input, normalize=True)
    counts = {"prompt_eval_count": tokens} | _durations(ctx)
    return lambda: {"model": request.model or ctx.name, "embeddings": vectors} | counts


async def embed_one(ctx: RequestContext, request: Embed) -> Answer:
    """The older route, whose vectors are not scaled to unit length."""
    vectors, _ = await _vectors(ctx, request, request.prompt, normalize=False)
    return lambda: {"embedding": vectors[0] if vectors else []}


async def _vectors(ctx: RequestContext, request: Embed, texts: object, normalize: bool) -> tuple[list[Any], int]:
    await ctx.use(request.model, request.keep_alive)
    if not texts:
        return [], 0
    own = {"truncate": request.truncate, "dimensions": request.dimensions or None}
    asked = EmbeddingRequest.checked({"model": request.model, "input": texts} | own)
    vectors, tokens = await embeddings(ctx, asked, normalize)
    return await ctx.work(lambda: [encoded_vector(each, asked) for each in vectors]), tokens


def _head(name: str) -> Json:
    return {"model": name, "created_at": timestamp(time.time())}


def _durations(ctx: RequestContext) -> Json:
    total, load = time.perf_counter() - ctx.began, ctx.loaded - ctx.began
    return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(load)}


def _nanoseconds(seconds: float) -> int:
    return max(int(seconds * 1e9), 1)  # clients divide by it
