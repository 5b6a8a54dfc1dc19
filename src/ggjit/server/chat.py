"""What every chat protocol shares: running a `ChatRequest`, and reading its reply."""

import inspect
import json
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ggjit.engine.outputs import ToolCall, ToolCallDelta
from ggjit.errors import ContextError
from ggjit.model import GENERATION_OPTIONS, Model
from ggjit.sampling.sampler import TokenLogprob
from ggjit.server.adapters import chosen_adapters
from ggjit.server.chat_request import REASONING_PARTS, ChatRequest, Message, Part
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Json
from ggjit.server.generation import choice_arguments
from ggjit.server.limits import MAX_BODY, SLICE, check_text_fits, too_large
from ggjit.server.service import RequestContext
from ggjit.text import Tokenizer
from ggjit.text.replies.tools import check_tools

# `Model.chat` would take these as its own options, and a template would write the tokens' names as control tokens.
_NOT_VARIABLES = {
    *inspect.signature(Model.chat).parameters,
    *GENERATION_OPTIONS,
    *("bos_token", "eos_token", "unk_token", "pad_token"),
}


HELD_CHARACTERS = 128  # of a call's arguments, which take a second or a few to write


@dataclass(frozen=True)
class Piece:
    """More of a reply's reasoning or content."""

    kind: Literal["reasoning", "content"]
    text: str
    logprobs: Sequence[TokenLogprob] = ()


@dataclass(frozen=True)
class CallPiece:
    """A step of a call: it begins, gains `text` as arguments, and is then whole, unless a limit cuts it."""

    kind: Literal["begun", "arguments", "whole"]
    call: ToolCall  # with all its arguments once it is whole
    text: str = ""


class _Call:
    """Holds a call back while it has fewer than `held` characters, so that one that fails early is never seen."""

    def __init__(self, first: ToolCallDelta, held: float) -> None:
        self._call, self._held = ToolCall(first.id or "", first.name or "", ""), held
        self._texts, self._size, self._given = list[str](), 0, 0

    def add(self, text: str) -> list[CallPiece]:
        self._texts += [text] if text else []
        self._size += len(text)
        return self._release() if self._size > self._held else []

    def end(self, cut: bool = False) -> list[CallPiece]:
        """A malformed call that has begun is an error: no protocol can take it back, and clients complete JSON."""
        with suppress(ValueError, RecursionError):
            json.loads(arguments := "".join(self._texts))
            return [*self._release(), CallPiece("whole", replace(self._call, arguments=arguments))]
        if self._given and not cut:
            raise ApiError(500, f"the model wrote a malformed call to {self._call.name!r:.80}; try again")
        return []

    def _release(self) -> list[CallPiece]:
        begun = [] if self._given else [CallPiece("begun", self._call)]
        texts, self._given = self._texts[self._given :], len(self._texts)
        return begun + [CallPiece("arguments", self._call, text) for text in texts]


async def open_chat(ctx: RequestContext, request: ChatRequest) -> None:
    """Checks the request and makes `ctx.streams`. Nothing is generated until they are read."""
    ctx.admit(request.n)
    model, choices = ctx.model, choice_arguments(request, ctx.settings.defaults)
    shared = await ctx.work(lambda: _chat_arguments(request, model.tokenizer))
    images = [part.image_url for each in request.messages for part in each.content or () if part.image_url is not None]
    ctx.has_images, text_size = bool(images), ctx.body_size - sum(map(len, images)) * 4 // 3
    if text_size > (most := ctx.settings.max_body or MAX_BODY):
        raise too_large(f"the body is larger than the limit of {most} bytes, besides its images")
    if text_size > SLICE:
        # The rendered prompt is checked, since a template may leave out much, such as old reasoning.
        text = await ctx.work(lambda: model.tokenizer.render_chat(**_text_only(request, shared)))
        await ctx.work(partial(check_text_fits, model, text, "the prompt"))
    shared |= chosen_adapters(ctx, request)
    await ctx.open(lambda arguments: model.chat(stream=True, **shared, **arguments), choices)


async def reply(ctx: RequestContext, early: bool = False) -> AsyncGenerator[Piece | CallPiece]:
    """The pieces of an opened chat as they come. A call comes once it is whole, or with `early` once it is long."""
    logprobs, call = list[TokenLogprob](), None
    async with aclosing(ctx.deltas()) as deltas:
        async for _, delta in deltas:
            if not delta:
                continue
            pieces, begun = list[Piece | CallPiece](), [each for each in delta.tool_calls if each.id]
            if call and not delta.withdrawn:
                pieces += call.add("".join(each.arguments for each in delta.tool_calls if not each.id))
            if call and (delta.withdrawn or delta.reasoning or delta.content or begun):
                pieces += call.end()
                call = None
            logprobs += delta.logprobs
            if delta.reasoning:
                pieces.append(Piece("reasoning", delta.reasoning, () if delta.content else logprobs))
            if delta.content:
                pieces.append(Piece("content", delta.content, logprobs))
            logprobs = [] if delta.reasoning or delta.content else logprobs
            for each in begun:
                pieces += call.end() if call else []
                call = _Call(each, HELD_CHARACTERS if early else math.inf)
                pieces += call.add(each.arguments)
            for piece in pieces:
                yield piece
    for piece in call.end(cut=ctx.streams[0].completion.finish_reason == "length") if call else ():
        yield piece


async def count_prompt(ctx: RequestContext, request: ChatRequest) -> int:
    """The prompt's tokens. Beyond the context, images are not counted."""
    try:
        await open_chat(ctx, request)
        return ctx.streams[0].completion.prompt_tokens
    except ContextError:
        tokenizer = ctx.model.tokenizer
        arguments = await ctx.work(lambda: _text_only(request, _chat_arguments(request, tokenizer)))
        return len(await ctx.work(lambda: tokenizer.encode_chat(**arguments)))


async def with_readable_results(ctx: RequestContext, request: ChatRequest) -> ChatRequest:
    """Tells a model that takes only text that a tool returned an image. A refusal would end the agent's session."""

    def has_image(message: Message) -> bool:
        return message.role == "tool" and any(part.image_url is not None for part in message.content or ())

    def worded(message: Message) -> Message:
        note = Part(type="text", image_url=None, text="[An image is left out: this model reads only text.]")
        parts = [part if part.image_url is None else note for part in message.content or ()]
        ctx.body_size -= sum(len(part.image_url or b"") for part in message.content or ()) * 4 // 3
        return message.model_copy(update={"content": parts})

    if not any(map(has_image, request.messages)) or await ctx.work(lambda: ctx.model.takes_images):
        return request
    return request.model_copy(update={"messages": [worded(x) if has_image(x) else x for x in request.messages]})


def _chat_arguments(request: ChatRequest, tokenizer: Tokenizer) -> Json:
    variables: Json = {
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.messages[-1].prefix or request.continue_final_message,
    }
    if taken := sorted(_NOT_VARIABLES.intersection(request.chat_template_kwargs) - variables.keys()):
        raise ApiError(400, f"chat_template_kwargs may not set {taken[0]!r}", "chat_template_kwargs")
    variables = {name: value for name, value in (variables | _reasoning(request)).items() if value is not None}
    # Clients send the same variables to any model.
    variables |= {name: value for name, value in request.chat_template_kwargs.items() if tokenizer.prompts.reads(name)}
    arguments: Json = {"messages": [_message(each) for each in request.messages]}
    if request.logprobs:
        arguments["logprobs"] = request.top_logprobs
    return variables | arguments | _tool_arguments(request)


def _reasoning(request: ChatRequest) -> Json:
    """The template's variables, from whichever field the client uses."""
    asked = (request.reasoning, request.thinking, request.think)
    effort = next(filter(None, (request.reasoning_effort, *(each.effort for each in asked))), None)
    switches = {request.enable_thinking, *(each.switch for each in asked)}
    if False in switches:
        return {"reasoning_effort": "none"}
    return {"reasoning_effort": effort, "enable_thinking": (True in switches and effort != "none") or None}


def _text_only(request: ChatRequest, arguments: Json) -> Json:
    """Of the arguments of `Model.chat`, those for the tokenizer, and without images."""
    hidden = {"logprobs", "tool_choice", "parallel_tool_calls"}
    if arguments.get("tool_choice") == "none":
        hidden.add("tools")
    elif "tools" in arguments:
        check_tools(arguments["tools"])
    messages = [_message(each, images=False) for each in request.messages]
    return {name: value for name, value in arguments.items() if name not in hidden} | {"messages": messages}


def _message(message: Message, images: bool = True) -> Json:
    plain = message.model_dump(exclude={"content"}, exclude_none=True)
    if message.content is not None:
        thoughts = [part.model_dump(exclude_none=True) for part in message.content if part.type in REASONING_PARTS]
        shown = [part for part in message.content if part.type not in REASONING_PARTS]
        text = "".join(part.words or "" for part in shown)
        plain["content"] = [*thoughts, {"type": "text", "text": text}] if thoughts else text
        if images and any(part.image_url is not None for part in shown):
            plain["content"] = [*thoughts, *map(_part, shown)]
    elif not message.tool_calls:
        plain["content"] = ""
    if not message.tool_calls:
        plain.pop("tool_calls", None)  # templates test whether the key is there
    return plain


def _part(part: Part) -> Json:
    return (
        {"type": "text", "text": part.words} if part.image_url is None else {"type": "image", "image": part.image_url}
    )


def _tool_arguments(request: ChatRequest) -> Json:
    tools, choice = request.tools, request.tool_choice
    wanted: str | Json = choice.type
    if choice.type == "function" and choice.function:
        wanted = {"type": "function", "function": {"name": choice.function.name}}
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        if unknown := sorted(names - {tool.function.name for tool in tools}):
            raise ApiError(400, f"tool_choice allows {unknown[0]!r:.80}, which is not among the tools", "tool_choice")
        tools, wanted = [tool for tool in tools if tool.function.name in names], choice.allowed_tools.mode
    if not tools:
        if wanted not in ("auto", "none"):
            raise ApiError(400, "tool_choice asks for a call, but there are no tools", "tool_choice")
        return {}
    return {
        "tools": [tool.model_dump(exclude_none=True) for tool in tools],
        "tool_choice": wanted,
        "parallel_tool_calls": request.parallel_tool_calls,
    }
