"""OpenAI's Responses API: `/v1/responses`, and reading or deleting a stored response."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import aclosing, suppress
from functools import cache
from typing import Any, Literal

from pydantic_core import from_json

from ggjit.server.adapters import answering_model
from ggjit.server.chat import CallPiece, Piece, open_chat, reply, with_readable_results
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Answer, Events, Json, last_event
from ggjit.server.generation import logprob_entries
from ggjit.server.limits import MAX_MEDIA_BODY, too_large
from ggjit.server.protocols.response_store import ResponseStore
from ggjit.server.protocols.responses_input import Functions, Item, ResponsesRequest
from ggjit.server.schemas import Body
from ggjit.server.service import RequestContext
from ggjit.server.wire import encoded

_REPEATED = {
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata"),
}


class StoredResponse(Body):
    needs_model = False

    id: str
    stream: Literal["false"] = "false"  # a client that waits for events would find none in the JSON, and no error


async def retrieve(store: ResponseStore, ctx: RequestContext, request: StoredResponse) -> Answer:
    return lambda: store.get(request.id)[0]


async def delete(store: ResponseStore, ctx: RequestContext, request: StoredResponse) -> Answer:
    await ctx.work(lambda: store.delete(request.id))
    return lambda: {"id": request.id, "object": "response", "deleted": True}


async def respond(store: ResponseStore, ctx: RequestContext, request: ResponsesRequest) -> Answer:
    ctx.admit(1)
    items = await ctx.work(lambda: _whole_input(store, ctx, request))
    functions = await ctx.work(lambda: request.functions(items))
    chat = await with_readable_results(ctx, await ctx.work(lambda: request.chat(items, functions)))
    await open_chat(ctx, chat)
    response: Json = request.model_dump(include=_REPEATED, exclude_none=True, by_alias=True) | {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": answering_model(ctx, chat),
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
    }
    if request.tool_choice.type in ("none", "auto", "required"):
        response["tool_choice"] = request.tool_choice.type

    async def events() -> Events:
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        output = _Output(ctx, functions, response)
        async with aclosing(reply(ctx, early=request.stream)) as pieces:
            async for piece in pieces:
                for event in output.add_call(piece) if isinstance(piece, CallPiece) else output.add_text(piece):
                    yield event
        ending = _ending(ctx)
        for event in output.end_text(ending["status"]):
            yield event
        final = response | ending | {"output": output.finished}
        if request.store:
            await ctx.work(lambda: store.put(final, [each.model_dump(exclude_defaults=True) for each in items]))
        yield {"type": f"response.{final['status']}", "response": final}

    if request.stream:
        return events()
    last = await last_event(events())
    return lambda: last["response"]


def _whole_input(store: ResponseStore, ctx: RequestContext, request: ResponsesRequest) -> list[Item]:
    """The request's items after those of the previous response. What the store adds counts as part of the body."""

    def counted(item: Json) -> Item:
        ctx.body_size += len(encoded(item))
        if ctx.body_size > (most := ctx.settings.max_body or MAX_MEDIA_BODY):
            raise too_large(f"with the stored items that it names, the body is larger than the limit of {most} bytes")
        return Item.checked(item)

    @cache
    def output_of(digits: str) -> dict[str, Json]:
        return {each["id"]: each for each in store.get(f"resp_{digits}", "input")[0]["output"]}

    def referred(name: str) -> Item:
        if not (item := output_of(name.partition("_")[2][:32]).get(name)):
            raise ApiError(400, f"the item {name!r:.80} was not found", "input")
        return counted(item)

    earlier = list[Item]()
    if request.previous_response_id:
        response, items = store.get(request.previous_response_id, "previous_response_id")
        earlier = list(map(counted, [*items, *response["output"]]))
    return earlier + [referred(each.id or "") if each.type == "item_reference" else each for each in request.input]


class _Output:
    """Builds a response's items, and yields the events that say so. An item's id holds its response's."""

    def __init__(self, ctx: RequestContext, functions: Functions, response: Json) -> None:
        self._tokenizer, self._tools, self._digits = ctx.model.tokenizer, functions, response["id"][5:]
        self.items: list[Json] = response["output"]  # pings repeat the response, and clients replace theirs with it
        self.finished = list[Json]()
        self._arguments = ""  # of the call that is being written
        self._part: Json | None = None  # the one that is being written

    def add_text(self, piece: Piece) -> Iterator[Json]:
        kind = "reasoning_text" if piece.kind == "reasoning" else "output_text"
        if not self._part or self._part["type"] != kind:
            yield from self.end_text()
            self._part = {"type": kind, "text": ""}
            if piece.kind == "reasoning":
                yield self._begin("rs", type="reasoning", summary=[], content=[])
            else:
                self._part |= {"annotations": [], "logprobs": []}
                yield self._begin("msg", type="message", role="assistant", content=[])
            self.items[-1]["content"].append(self._part)
            yield self._event("content_part.added", content_index=0, part=self._part)
        self._part["text"] += piece.text
        logprobs = logprob_entries(self._tokenizer, piece.logprobs)
        self._part.get("logprobs", []).extend(logprobs)
        yield self._event(f"{kind}.delta", content_index=0, delta=piece.text, **self._scores(logprobs))

    def end_text(self, status: str = "completed") -> Iterator[Json]:
        if part := self._part:
            scores = self._scores(part.get("logprobs", []))
            yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], **scores)
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._end(status)
        self._part = None

    def add_call(self, piece: CallPiece) -> Iterator[Json]:
        """Agents run a call when it is done. So one that a limit cuts is never done, and is left out."""
        namespace, tool = self._tools[piece.call.name]
        custom = tool.type == "custom"
        prefix, kind, field = ("ctc", "custom_tool_call", "input") if custom else ("fc", "function_call", "arguments")
        if piece.kind == "begun":
            yield from self.end_text()
            names = {"call_id": piece.call.id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
            self._arguments = ""
            yield self._begin(prefix, type=kind, **{field: ""}, **names)
        else:
            text = self._arguments = self._arguments + piece.text
            if custom:
                text = json.loads(text)["input"] if piece.kind == "whole" else _input_so_far(text)
            if delta := text[len(self.items[-1][field]) :]:
                self.items[-1][field] = text
                yield self._event(f"{kind}_{field}.delta", delta=delta)
            if piece.kind == "whole":
                yield self._event(f"{kind}_{field}.done", **{field: text})
                yield self._end("completed")

    def _scores(self, logprobs: list[Json]) -> Json:
        """Events have them without their bytes, and only for output text."""

        def plain(entry: Json) -> Json:
            return {"token": entry["token"], "logprob": entry["logprob"]}

        entries = [plain(each) | {"top_logprobs": list(map(plain, each["top_logprobs"]))} for each in logprobs]
        return {"logprobs": entries} if self._part and "logprobs" in self._part else {}

    def _begin(self, prefix: str, **item: Any) -> Json:
        status = {} if prefix == "ctc" else {"status": "in_progress"}
        self.items.append({"id": f"{prefix}_{self._digits}{len(self.items)}"} | item | status)
        return {"type": "response.output_item.added", "output_index": len(self.items) - 1, "item": self.items[-1]}

    def _end(self, status: str) -> Json:
        if "status" in self.items[-1]:
            self.items[-1]["status"] = status
        self.finished.append(self.items[-1])
        return {"type": "response.output_item.done", "output_index": len(self.items) - 1, "item": self.items[-1]}

    def _event(self, name: str, **fields: Any) -> Json:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return {"type": f"response.{name}"} | place | fields


def _input_so_far(arguments: str) -> str:
    """A custom tool's text, from JSON that is still being written. "" where that ends within an escape."""
    with suppress(ValueError):
        return str(from_json(arguments, allow_partial="trailing-strings").get("input", ""))
    return ""


def _ending(ctx: RequestContext) -> Json:
    answer = ctx.streams[0].completion
    usage = {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(answer.tokens),
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + len(answer.tokens),
    }
    if answer.finish_reason == "length":
        return {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": usage}
    return {"status": "completed", "completed_at": int(time.time()), "usage": usage}
