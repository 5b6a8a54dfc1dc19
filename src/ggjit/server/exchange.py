"""The life of an HTTP request: reading its body, sending JSON or events, and errors, disconnects and shutdown."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggjit.server.errors import ApiError, explain
from ggjit.server.limits import MAX_BODY, MAX_MEDIA_BODY, READ_SECONDS, too_large
from ggjit.server.metrics import CLIENT_LEFT, OUTCOME
from ggjit.server.schemas import Body
from ggjit.server.service import LARGE_BODY, RequestContext, Service
from ggjit.server.wire import Json as Json
from ggjit.server.wire import Wire, encoded, wire_for

S = TypeVar("S", bound=Body)
Events = AsyncGenerator[Json]
Answer = Callable[[], Json | Response] | Events  # a whole answer is built off the event loop, since it may be large
Handler = Callable[[RequestContext, S], Awaitable[Answer]]

PING_SECONDS = 15.0
_INLINE_BODY = 16 << 10  # bytes that are parsed sooner than a thread would wake
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # nginx would hold events back


async def last_event(events: Events) -> Json:
    """Runs a stream to its end, for a client that wants only the whole answer."""
    last = Json()
    async for event in events:
        last = event
    return last


def _response(answer: Json | Response) -> Response:
    return answer if isinstance(answer, Response) else Response(encoded(answer), media_type="application/json")


class Exchange(Response, Generic[S]):
    """A response that does all of a request's work, in a task that a disconnect or a shutdown cancels."""

    def __init__(self, service: Service, schema: type[S], handler: Handler[S]) -> None:
        super().__init__()
        self._service, self._schema, self._handler = service, schema, handler
        self._ctx, self._started, self._streaming, self._sent = RequestContext(service), False, False, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire = wire_for(scope)
        task = asyncio.create_task(self._answer(wire, scope, receive, send))
        self._service.tasks.add(task)
        if self._service.stopping:
            task.cancel()
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._service.tasks.discard(task)
            self._ctx.close()
        error = None if task.cancelled() else task.exception()
        if self._sent:
            return
        if task.cancelled() and self._service.stopping:
            failure = ApiError(503, "the server is shutting down", code="shutting_down")
        elif isinstance(error, Exception) and not isinstance(error, ClientDisconnect):
            failure = explain(error, self._ctx.generating)
        else:
            failure = ApiError(CLIENT_LEFT, "the client closed the connection")
        scope[OUTCOME] = failure.status
        self._ctx.failed(failure)
        if self._streaming:
            await send({"type": "http.response.body", "body": wire.failure(failure)})
        elif not self._started:
            await wire.refusal(failure)(scope, receive, send)

    async def _answer(self, wire: Wire, scope: Scope, receive: Receive, send: Send) -> None:
        body, ctx = await self._read(http := Request(scope, receive)), self._ctx
        ctx.body_size = len(body)
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, asyncio.current_task()))
        try:
            read = partial(self._schema.read, content_type=http.headers.get("content-type", ""))
            if http.method == "POST":
                request = read(body) if len(body) <= _INLINE_BODY else await ctx.work(lambda: read(body))
            else:
                request = self._schema.checked({**http.query_params, **http.path_params})
            if request.needs_model:
                await ctx.use(request.model)
            answer = await self._handler(ctx, request)
            if isinstance(answer, AsyncGenerator):
                await self._send_events(wire, answer, send)
            else:
                response = await ctx.work(lambda: _response(answer()))
                ctx.close()  # before the client can send its next request
                self._started = True
                await response(scope, receive, send)
            self._sent = True
        finally:
            watcher.cancel()

    async def _read(self, request: Request) -> bytes:
        given, body = self._service.settings.max_body, bytearray()
        only = self._service.pool.only  # of several models, any may take media: the body has yet to name one
        most = given or (MAX_MEDIA_BODY if self._schema.takes_audio and (not only or only.takes_audio) else MAX_BODY)

        async def check(size: int) -> None:
            nonlocal most
            if size > most and not given and self._schema.takes_images:
                most = MAX_MEDIA_BODY if not only or await self._ctx.work(lambda: only.takes_images) else most
            if size > most:
                raise too_large(f"the body is larger than the limit of {most} bytes")

        await check(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(READ_SECONDS) as patience:
                async for chunk in request.stream():  # a chunked body declares no length
                    body += chunk
                    await check(len(body))
                    if len(body) > LARGE_BODY:  # or any number of them could fill the memory
                        self._ctx.admit(1 + len(body) // (given or MAX_BODY))
                    patience.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)
        except TimeoutError:
            message = f"no more of the body came for {READ_SECONDS} seconds"
            raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
        return bytes(body)

    async def _send_events(self, wire: Wire, events: Events, send: Send) -> None:
        headers = [(b"content-type", wire.media_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streaming = True
        pings = asyncio.create_task(_ping(wire, send))
        try:
            async with aclosing(events):
                async for event in events:
                    await send({"type": "http.response.body", "body": wire.event(event), "more_body": True})
        finally:
            pings.cancel()
        await send({"type": "http.response.body", "body": wire.end})


async def _ping(wire: Wire, send: Send) -> None:
    """Clients and proxies drop a stream that is silent in the queue or over a long prompt."""
    while True:
        await asyncio.sleep(PING_SECONDS)
        await send({"type": "http.response.body", "body": wire.ping(), "more_body": True})


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[Any] | None) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if task:
        task.cancel()
