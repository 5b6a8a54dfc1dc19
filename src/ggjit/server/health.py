"""`/health`: whether the model can answer. After a failure it is tried again, since no traffic may come to show it."""

import asyncio

from ggjit.errors import Error, UnsupportedError
from ggjit.model import Model
from ggjit.server.errors import ApiError, explain
from ggjit.server.exchange import Json
from ggjit.server.service import RequestContext, Service

PROBE_SECONDS = 2.0


class Health:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._probe: asyncio.Task[None] | None = None
        self._passes = 0  # when the probe began

    async def check(self) -> Json:
        service = self._service
        try:
            passes = service.model.stats().passes
        except Error as error:
            raise ApiError(503, str(error), code="unhealthy") from None
        if service.stopping:
            raise ApiError(503, "the server is shutting down", code="shutting_down")
        if service.failure:
            if not self._probe or self._probe.done():
                self._probe, self._passes = asyncio.create_task(self._try()), passes
            done, _ = await asyncio.wait([self._probe], timeout=PROBE_SECONDS)
            queued = not done and service.model.stats().passes > self._passes  # behind requests that are advancing
            if service.failure and not queued:
                # No key is needed here, so the cause, which may name a file, is left out.
                raise ApiError(503, "the model cannot answer; a request or the server's log says why", code="unhealthy")
        return {"status": "ok"}

    async def _try(self) -> None:
        ctx = RequestContext(self._service)
        try:
            try:
                await ctx.open(lambda ids: ctx.model.stream(ids, 1), [[0]])
            except UnsupportedError:  # it does not generate
                await ctx.compute(lambda: _read_only(ctx.model))
            await ctx.finish()
            self._service.failure = False
        except Exception as error:
            explain(error, generating=True)  # which logs it
        finally:
            ctx.close()


def _read_only(model: Model) -> object:
    return model.logits([0], audio=[0.0]) if model.takes_audio else model.hidden_states([0], -1)
