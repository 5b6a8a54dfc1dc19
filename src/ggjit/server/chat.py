"""`/v1/chat/completions`."""

import inspect
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from ggjit.engine.outputs import Completion, Delta
from ggjit.model import GENERATION_OPTIONS, Model
from ggjit.sampling.sampler import TokenLogprob
from ggjit.server.adapters import chosen_adapters
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Answer, Events, Json
from ggjit.server.generation import IMPOSSIBLE, choice_arguments, response_header, token_bytes, token_text, usage
from ggjit.server.limits import MAX_BODY, SLICE, check_text_fits, too_large
from ggjit.server.schemas import REASONING_PARTS, ChatRequest, Message, Part
from ggjit.server.service import RequestContext
from ggjit.text import Tokenizer
from ggjit.text.replies.tools import check_tools

# `Model.chat` would take these as its own options, and a template would write the tokens' names as control tokens.
_NOT_VARIABLES = {
    *inspect.signature(Model.chat).parameters,
    *GENERATION_OPTIONS,
    *("bos_token", "eos_token", "unk_token", "pad_token"),
}


async def chat(ctx: RequestContext, request: ChatRequest) -> Answer:
    ctx.admit(request.n)
    model, choices = ctx.model, choice_arguments(request, ctx.settings.defaults)
    shared = await ctx.work(lambda: _chat_arguments(request, model.tokenizer))
    images = [part.image_url for each in request.messages for part in each.content or () if part.image_url is not None]
    ctx.has_images, text_size = bool(images), ctx.body_size - sum(map(len, images)) * 4 // 3
    if text_size > (most := ctx.settings.max_body or MAX_BODY):
        raise too_large(f"the body is larger than the limit of {most} bytes, besides its images")
    if text_size > SLICE:
        text = [_message(each, images=False) for each in request.messages]
        await ctx.work(partial(_check_fits, model, shared | {"messages": text}))
    shared |= chosen_adapters(ctx, request)
    await ctx.open(lambda arguments: model.chat(stream=True, **shared, **arguments), choices)
    if request.stream:
        return _chunks(ctx, request)
    await ctx.finish()
    return partial(_response, ctx, request)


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


def _check_fits(model: Model, arguments: Json) -> None:
    """Checks the length of the rendered prompt, since a template may leave out much, such as old reasoning."""
    hidden = {"logprobs", "tool_choice", "parallel_tool_calls"}
    if arguments.get("tool_choice") == "none":
        hidden.add("tools")
    elif "tools" in arguments:
        check_tools(arguments["tools"])
    text = model.tokenizer.render_chat(**{name: value for name, value in arguments.items() if name not in hidden})
    check_text_fits(model, text, "the prompt")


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
    def entry(token: int, logprob: float) -> Json:
        piece = token_bytes(tokenizer, token)
        return {"token": token_text(piece), "logprob": max(IMPOSSIBLE, logprob), "bytes": list(piece)}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]} for each in logprobs
    ]
    return {"content": content, "refusal": None}
