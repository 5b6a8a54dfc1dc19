"""Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`."""

import base64
import hashlib
import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ggjit.server import limits
from ggjit.server.adapters import answering_model
from ggjit.server.chat import CallPiece, Piece, count_prompt, open_chat, reply, with_readable_results
from ggjit.server.chat_request import ChatRequest, image_part, text_parts
from ggjit.server.errors import ApiError, unsupported
from ggjit.server.exchange import Answer, Events, Json, last_event
from ggjit.server.generation import stop_string
from ggjit.server.generation_request import SamplingFields, Stops, translated
from ggjit.server.schemas import Body, Constraint, Integer, Items, Schema
from ggjit.server.service import RequestContext

# Claude Code puts this first in the system prompt, with a hash that changes and would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_REQUIRED = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}

Blocks = Annotated[Items["Block"], BeforeValidator(text_parts)]


class Source(Schema):
    type: str
    data: str = ""
    content: Blocks = []


class Block(Schema):
    type: str
    text: str | None = None
    source: Source | str | None = None  # a search result's is its address
    title: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: Blocks = []
    is_error: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if missing := [name for name in _REQUIRED.get(self.type, ()) if getattr(self, name) is None]:
            raise ValueError(f"has no {missing[0]}")
        return self


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Tool(Schema):
    type: str = "custom"
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: Constraint | None = None
    strict: bool | None = None


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str


class Format(Schema):
    type: Literal["json_schema"]
    value: Constraint = Field(alias="schema")


class OutputConfig(Schema):
    effort: str | None = None
    format: Format | None = None


class MessagesRequest(SamplingFields, Body):
    most_values = limits.MAX_VALUES
    takes_images = True

    messages: Annotated[Items[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: Blocks = []
    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    stop_sequences: Stops | None = None
    stream: bool = False
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # where the beta had it
    mcp_servers: Items[Any] = []
    thread: Json = {}
    compaction: Any = None


def _chat(request: MessagesRequest) -> ChatRequest:
    if request.thread.get("type") == "continue":  # with only the new messages. On this code, clients send them all.
        raise ApiError(404, "this server keeps no threads; send the whole conversation", code="thread_not_found")
    if request.compaction is not None:
        raise unsupported("compaction; ask the model for a summary", "compaction")
    if request.mcp_servers:
        raise unsupported("mcp_servers: the client has to run the tools", "mcp_servers")
    if hosted := [tool.type for tool in request.tools if tool.type != "custom"]:
        raise unsupported(f"the built-in tool {hosted[0]!r:.60}, only tools with an input_schema", "tools")
    system = _parts([block for block in request.system if not (block.text or "").startswith(_BILLING)])
    choice, form = request.tool_choice, request.output_config.format or request.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    functions = (
        {"name": each.name, "description": each.description, "parameters": each.input_schema, "strict": each.strict}
        for each in request.tools
    )
    return translated(
        ChatRequest,
        request,
        model=request.model,
        messages=[{"role": "system", "content": system}] * bool(system) + list(_messages(request.messages)),
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        tools=[{"function": each} for each in functions],
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        enable_thinking=request.thinking.type != "disabled",
        reasoning_effort=request.output_config.effort,
        json_schema=form and form.value,
    )


def _messages(turns: Sequence[Turn]) -> Iterator[Json]:
    """Neighbouring turns of one role are one turn. A user's holds the results of calls, which go first."""
    blocks = list[Block]()
    for at, turn in enumerate(turns, 1):
        blocks += turn.content
        if at < len(turns) and turns[at].role == turn.role:
            continue
        if turn.role == "assistant":
            calls = [each for each in blocks if each.type == "tool_use"]
            words = [each for each in blocks if each.type not in ("tool_use", "thinking", "redacted_thinking")]
            yield {
                "role": "assistant",
                "content": _parts(words, between=""),
                "reasoning_content": "".join(each.thinking or "" for each in blocks) or None,
                "tool_calls": [{"id": x.id, "function": {"name": x.name, "arguments": x.input}} for x in calls],
            }
        else:
            results = [each for each in blocks if each.type == "tool_result"]
            for each in results:
                parts = [_text("Error: ")] * each.is_error + _parts(each.content, of_tool=True)
                yield {"role": "tool", "tool_call_id": each.tool_use_id, "content": parts}
            if (parts := _parts([each for each in blocks if each.type != "tool_result"])) or not results:
                yield {"role": turn.role, "content": parts}
        blocks = []


def _parts(blocks: Sequence[Block], between: str = "\n\n", of_tool: bool = False) -> list[Json]:
    parts = list[Json]()
    for block in blocks:
        source = block.source if isinstance(block.source, Source) else Source(type="")
        if block.type == "text":
            more = [_text(block.text or "")]
        elif block.type == "image" and source.type == "base64":
            more = [image_part(source.data)]
        elif block.type == "image":
            raise unsupported("an image's URL or file; send it in base64, since the server opens neither", "messages")
        elif block.type == "search_result" or (block.type == "document" and source.type in ("text", "content")):
            texts = [Block(type="text", text=text) for text in (block.title, source.data) if text]
            more = _parts([*texts, *source.content, *block.content], between, of_tool)
        elif of_tool:  # a refusal would end the agent's session
            more = [_text(block.tool_name or f"[A {block.type} is left out: this model cannot read it.]")]
        else:
            raise unsupported(f"this block of type {block.type!r:.40}, only text, images and tools'", "messages")
        apart = parts and more and "text" in parts[-1] and "text" in more[0]
        parts += [_text(between)] * bool(apart) + more
    return parts


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


async def count_tokens(ctx: RequestContext, request: MessagesRequest) -> Answer:
    tokens = await count_prompt(ctx, await with_readable_results(ctx, await ctx.work(lambda: _chat(request))))
    return lambda: {"input_tokens": tokens}


async def messages(ctx: RequestContext, request: MessagesRequest) -> Answer:
    chat = await with_readable_results(ctx, await ctx.work(lambda: _chat(request)))
    await open_chat(ctx, chat)
    message: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": answering_model(ctx, chat),
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(ctx),
    }
    if request.stream:
        return _events(ctx, request, message)
    await last_event(_events(ctx, request, message))
    return lambda: message


async def _events(ctx: RequestContext, request: MessagesRequest, message: Json) -> Events:
    """The stream's events. `message` is filled in as a client would fill it in from them."""
    blocks: list[Json] = message["content"]

    def event(name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(blocks) - 1, **fields}

    def end_block() -> Iterator[Json]:
        if blocks and blocks[-1]["type"] == "thinking":  # clients drop a block that has no signature; none is checked
            signature = base64.b64encode(hashlib.sha256(blocks[-1]["thinking"].encode()).digest()).decode()
            blocks[-1]["signature"] = signature
            yield event("delta", delta={"type": "signature_delta", "signature": signature})
        if blocks and blocks[-1]["type"] != "tool_use":  # agents run a call when it stops, so only a whole one does
            yield event("stop")

    def start_block(block: Json) -> Iterator[Json]:
        yield from end_block()
        blocks.append(block)
        yield event("start", content_block=block)

    def add(piece: Piece | CallPiece) -> Iterator[Json]:
        if isinstance(piece, Piece):
            kind = "thinking" if piece.kind == "reasoning" else "text"
            if not blocks or blocks[-1]["type"] != kind:
                yield from start_block({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            blocks[-1][kind] += piece.text
            yield event("delta", delta={"type": f"{kind}_delta", kind: piece.text})
        elif piece.kind == "begun":
            call_id = piece.call.id.replace("call_", "toolu_")
            yield from start_block({"type": "tool_use", "id": call_id, "name": piece.call.name, "input": {}})
        elif piece.kind == "arguments":
            yield event("delta", delta={"type": "input_json_delta", "partial_json": piece.text})
        else:
            blocks[-1]["input"] = json.loads(piece.call.arguments)
            yield event("stop")

    yield {"type": "message_start", "message": message}
    async with aclosing(reply(ctx, early=request.stream)) as pieces:
        async for piece in pieces:
            for each in add(piece):
                yield each
    for each in end_block():
        yield each
    message |= (ending := _ending(ctx, request)) | {"usage": _usage(ctx)}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _ending(ctx: RequestContext, request: MessagesRequest) -> Json:
    answer, stop = ctx.streams[0].completion, None
    if answer.finish_reason == "length":
        full = answer.prompt_tokens + len(answer.tokens) > ctx.model.context
        reason = "model_context_window_exceeded" if full else "max_tokens"
    elif answer.finish_reason == "tool_calls":
        reason = "tool_use"
    else:
        stop = stop_string(ctx.model.tokenizer, answer.tokens, request.stop_sequences or ())
        reason = "stop_sequence" if stop else "end_turn"
    return {"stop_reason": reason, "stop_sequence": stop}


def _usage(ctx: RequestContext) -> Json:
    """To Anthropic, the input tokens are only those that were not in the cache."""
    answer = ctx.streams[0].completion
    return {
        "input_tokens": answer.prompt_tokens - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(answer.tokens),
    }
