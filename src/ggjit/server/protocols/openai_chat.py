"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from ggjit.engine.outputs import Completion, Delta
from ggjit.sampling.sampler import TokenLogprob
from ggjit.server.chat import open_chat
from ggjit.server.chat_request import ChatRequest
from ggjit.server.exchange import Answer, Events, Json
from ggjit.server.generation import logprob_entries, response_header, usage
from ggjit.server.service import RequestContext
from ggjit.text import Tokenizer


async def chat(ctx: RequestContext, request: ChatRequest) -> Answer:
    await open_chat(ctx, request)
    if request.stream:
        return _chunks(ctx, request)
    await ctx.finish()
    return partial(_response, ctx, request)


def _response(ctx: RequestContext, request: ChatRequest) -> Json:
    choices = [
        {
            "index": index,
            "message": _reply(stream.completion),
            "logprobs": _logprobs(ctx.model.tokenizer, stream.completion.logprobs) if request.logprobs else None,
            "finish_reason": stream.completion.finish_reason,
        }
        for index, stream in enumerate(ctx.streams)
    ]
    return response_header(ctx, request, "chatcmpl", "chat.completion") | {
        "choices": choices,
        "usage": usage(ctx, request.n),
    }


def _reply(completion: Completion) -> Json:
    only_calls = completion.tool_calls and not completion.content
    return completion.message | {"content": None if only_calls else completion.content, "refusal": None}


async def _chunks(ctx: RequestContext, request: ChatRequest) -> Events:
    head, counted = (
        response_header(ctx, request, "chatcmpl", "chat.completion.chunk"),
        request.stream_options.include_usage,
    )
    if counted:
        head["usage"] = None

    def chunk(index: int, change: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        return head | {"choices": [{"index": index, "delta": change, "logprobs": logprobs, "finish_reason": reason}]}

    for index in range(request.n):
        yield chunk(index, {"role": "assistant", "content": ""})
    async with aclosing(ctx.deltas()) as deltas:
        async for index, delta in deltas:
            if delta is None:
                yield chunk(index, {}, reason=ctx.streams[index].completion.finish_reason)
            elif delta.logprobs:
                yield chunk(index, _delta_fields(delta), _logprobs(ctx.model.tokenizer, delta.logprobs))
            elif change := _delta_fields(delta):
                yield chunk(index, change)
    if counted:
        yield head | {"choices": [], "usage": usage(ctx, request.n)}


def _delta_fields(delta: Delta) -> Json:
    calls = []
    for call in delta.tool_calls:
        # Clients join the strings of a call's deltas, so its id and name come once.
        first = {"id": call.id, "type": "function"} if call.id else {}
        function = ({"name": call.name} if call.name else {}) | {"arguments": call.arguments or ""}
        calls.append({"index": call.index, **first, "function": function})
    parts = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def _logprobs(tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob]) -> Json:
    return {"content": logprob_entries(tokenizer, logprobs), "refusal": None}
