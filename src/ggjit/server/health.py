"""`/health`: whether the loaded models can answer. One that has failed is tried again, even with no traffic."""

import asyncio

from ggjit.errors import Error, UnsupportedError
from ggjit.model import Model
from ggjit.server.errors import ApiError, explain
from ggjit.server.exchange import Json
from ggjit.server.pool import ServedModel
from ggjit.server.service import RequestContext, Service

PROBE_SECONDS = 2.0


class Health:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._probes: dict[str, tuple[asyncio.Task[None], int]] = {}  # each with the model's passes when it began

    async def check(self) -> Json:
        if self._service.stopping:
            raise ApiError(503, "the server is shutting down", code="shutting_down")
        try:
            for served in self._service.pool.models:
                if served.model:
                    await self._check(served, served.model)
        except Error as error:
            raise ApiError(503, str(error), code="unhealthy") from None
        return {"status": "ok"}

    async def _check(self, served: ServedModel, model: Model) -> None:
        passes = model.stats().passes
        if not served.failure:
            return
        if served.name not in self._probes or self._probes[served.name][0].done():
            self._probes[served.name] = asyncio.create_task(self._try(served)), passes
        probe, before = self._probes[served.name]
        done, _ = await asyncio.wait([probe], timeout=PROBE_SECONDS)
        queued = not done and model.stats().passes > before  # behind requests that are advancing
        if served.failure and not queued:
            # No key is needed here, so the cause, which may name a file, is left out.
            raise ApiError(503, "the model cannot answer; a request or the server's log says why", code="unhealthy")

    async def _try(self, served: ServedModel) -> None:
        ctx = RequestContext(self._service)
        try:
            await ctx.use(served.name, served.keep_alive)
            try:
                await ctx.open(lambda ids: ctx.model.stream(ids, 1), [[0]])
            except UnsupportedError:  # it does not generate
                await ctx.compute(lambda: _read_only(ctx.model))
            await ctx.finish()
            served.failure = False
        except Exception as error:
            explain(error, generating=True)  # which logs it
        finally:
            ctx.close()


def _read_only(model: Model) -> object:
    return model.logits([0], audio=[0.0]) if model.takes_audio else model.hidden_states([0], -1)
