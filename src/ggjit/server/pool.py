"""The models that a server may use: which one a name picks, loading on first use, and unloading to make room."""

import asyncio
import contextlib
import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from ggjit.backends import get_device
from ggjit.engine.config import SchedulerConfig, Stats
from ggjit.model import Model
from ggjit.server.errors import ApiError, explain
from ggjit.server.workers import DaemonExecutor
from ggjit.system import machine
from ggjit.weights.checkpoint import ModelFile

T = TypeVar("T")

HEADROOM = 512 << 20  # bytes for caches and temporaries; with less free, idle models are unloaded
WAIT_SECONDS = 60  # for a model that is in use to become idle, if only that would make room


@dataclass(frozen=True)
class Header:
    """What a model's files say, without its weights or vocabulary."""

    metadata: dict[str, Any]
    parameters: int = 0
    nbytes: int = 0  # of the weights
    main_type: str = ""  # that most of them have
    modified: float = 0
    mmproj: Callable[[], object] | None = None

    @classmethod
    def of(cls, file: ModelFile) -> Self:
        parameters, nbytes = 0, Counter[str]()
        for each in file.tensors.values():
            parameters += each.size
            nbytes[each.dtype.name] += each.dtype.nbytes(each.size)
        scalars = {key: value for key, value in file.metadata.items() if isinstance(value, str | int | float)}
        modified = max((each.stat().st_mtime for each in file.paths), default=time.time())
        main_type = max(nbytes, key=nbytes.__getitem__, default="")
        return cls(scalars, parameters, nbytes.total(), main_type, modified, file.mmproj)


@dataclass(eq=False)
class ServedModel:
    """A model that requests may name. One that has no `load` is given loaded, and stays so."""

    name: str
    open: Callable[[], ModelFile]
    load: Callable[[], Model] | None = None
    model: Model | None = None
    aliases: tuple[str, ...] = ()
    context: int | None = None  # that it is to be loaded with, at most
    users: int = 0  # requests that hold it, or wait for it
    used: float = 0  # when one last let go
    keep_alive: float | None = None  # the latest request's seconds until it is unloaded; None is until room is needed
    failure: bool = False  # a request has had a 5xx, and the model has not passed a trial since
    loading: asyncio.Task[None] | None = None
    expiry: asyncio.TimerHandle | None = None

    @cached_property
    def header(self) -> Header:
        """It blocks at first."""
        return Header.of(self.open())


class ModelPool:
    """Only the event loop's thread changes it. Models load and unload one at a time, on another thread."""

    def __init__(self, models: Sequence[ServedModel], parallel: int = SchedulerConfig.parallel, most: int = 0) -> None:
        self.models, self.parallel, self._most = models, parallel, most or len(models)
        self.only = models[0].model if len(models) == 1 else None
        self._names = {_loose(name): each for each in models for name in (*each.aliases, each.name)}
        self._names |= {name: each for each in models for name in each.aliases} | {each.name: each for each in models}
        self._worker = DaemonExecutor("ggjit-loader", "load a model")
        self._turn, self._released = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: list[Model] = []  # unloaded, for the worker to free
        self._unloaded = Stats()  # the totals of models that are gone, so that counters never fall
        self._memory = machine.free_memory() or math.inf

    def find(self, name: str | None) -> ServedModel:
        """A lone model answers to any name, and the first answers a request that names none."""
        if len(self.models) == 1 or not name:
            return self.models[0]
        if found := self._names.get(name) or self._names.get(_loose(name)):
            return found
        raise self.unknown(name)

    def unknown(self, name: str) -> ApiError:
        names = ", ".join(repr(each.name) for each in self.models)
        return ApiError(404, f"there is no model {name!r:.100}; this server has {names}", "model", "model_not_found")

    def hold(self, served: ServedModel, keep_alive: float | None = None) -> None:
        """Keeps a model from being unloaded, until `release`."""
        served.users, served.keep_alive = served.users + 1, keep_alive
        if served.expiry:
            served.expiry.cancel()
        if served.model:
            self.relieve()

    def release(self, served: ServedModel) -> None:
        served.users, served.used = served.users - 1, time.time()
        self._released.set()
        self._expire(served)

    async def loaded(self, served: ServedModel) -> Model:
        """The model, which the caller holds. A load goes on if its client leaves, since clients try again."""
        while not served.model:
            if not served.loading or served.loading.done():
                served.loading = self._spawn(self._load(served))
            await asyncio.shield(served.loading)
        return served.model

    def relieve(self, at_least_one: bool = False) -> None:
        """Unloads idle models while memory is short, as it becomes when caches grow."""

        async def relieve() -> None:
            async with self._turn:
                forced = at_least_one
                while (forced or await self._run(self._room) < HEADROOM) and (idle := self._idle()):
                    self._unload(idle[0])
                    forced = False

        if self._idle() and not self._turn.locked():
            self._spawn(relieve())

    def stats(self) -> Stats:
        return _total(self._unloaded, *(model.stats() for each in self.models if (model := each.model)))

    def close(self) -> None:
        for each in self.models:
            if each.model:
                each.model.close()

    async def _load(self, served: ServedModel) -> None:
        assert served.load
        try:
            need, refused = (await self._run(lambda: served.header)).nbytes, False
            while served.users:
                async with self._turn:
                    room, idle = await self._run(self._room), self._idle()
                    others = sum(bool(each.model) for each in self.models)
                    full = others and (refused or others >= self._most or need > room)
                    if idle and (full or need + HEADROOM > room):
                        self._unload(idle[0])
                        refused = False
                        continue
                    if not full:
                        try:
                            served.model = await self._run(served.load)
                            self._expire(served)  # its clients may have left meanwhile
                            return
                        except MemoryError:  # the size of the weights is only an estimate
                            if not others:
                                raise
                            refused = True
                            continue
                await self._wait_for_idle(others)
                refused = False
        except Exception as error:
            vars(served).pop("header", None)  # the file may be mended by the next request
            cause = explain(error, generating=True)
            message = f"the model {served.name!r} could not be loaded: {cause}"
            raise ApiError(max(cause.status, 500), message, "model", "model_not_loaded", cause.headers) from None

    async def _wait_for_idle(self, loaded: int) -> None:
        """Waits until one of the `loaded` models is idle, or gone."""
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while sum(bool(each.model and each.users) for each in self.models) >= loaded:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            message = "there is no room for it beside the models that are in use"
            raise ApiError(503, message, headers={"Retry-After": "5"}) from None

    def _idle(self) -> list[ServedModel]:
        """The models that may be unloaded, the least recently used first."""
        return sorted(
            (each for each in self.models if each.load and each.model and not each.users), key=lambda x: x.used
        )

    def _room(self) -> float:
        """Free bytes where models run: on their GPUs if they use any, or else in the host's memory."""
        self._free()
        loaded = [(each.header.nbytes, model) for each in self.models if (model := each.model)]
        devices = {get_device(name) for _, model in loaded for name in model.device.split(",")}
        if gpus := [each for each in devices if not each.maps_files]:
            return sum(math.inf if (free := each.free_bytes()) is None else free for each in gpus)
        # Weights that are read from a mapped file count as free memory, and on macOS all memory does.
        free = machine.free_memory()
        return min(math.inf if free is None else free, self._memory - sum(nbytes for nbytes, _ in loaded))

    def _expire(self, served: ServedModel) -> None:
        if served in self._idle() and served.keep_alive is not None:
            if served.keep_alive:
                served.expiry = asyncio.get_running_loop().call_later(served.keep_alive, self._unload, served)
            else:
                self._unload(served)

    def _unload(self, served: ServedModel) -> None:
        if served.expiry:
            served.expiry.cancel()
        if served.model:
            last = replace(served.model.stats(), running=0, waiting=0, cache_bytes=0)
            self._unloaded = _total(self._unloaded, last)
            self._closing.append(served.model)
            served.model, served.failure = None, False
            self._spawn(self._run(self._free))

    def _free(self) -> None:
        if self._closing:
            while self._closing:
                self._closing.pop().close()
            gc.collect()

    async def _run(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._worker.submit(function))

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            with contextlib.suppress(asyncio.CancelledError):
                task.exception()  # it has been logged, and whoever waited for it may have left

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task


def _loose(name: str) -> str:
    """A name as Ollama compares it."""
    return name.lower().removesuffix(":latest")


def _total(*stats: Stats) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, stats), strict=True)))
