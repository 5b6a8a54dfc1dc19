"""One stage of a pipeline, as its Ray actor runs it: some of a model's layers, with their part of the cache."""

from __future__ import annotations

import functools
import hashlib
import math
import socket
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.errors import Error, FileError, NotFoundError, OutOfMemoryError, quoted
from ggjit.gguf.reader import shard_names
from ggjit.graph import Shape, dims
from ggjit.runtime.cache_buffers import CacheBuffers
from ggjit.runtime.executor import CacheLostError, PassReport, is_narrow
from ggjit.runtime.model_runner import Indices, ModelRunner
from ggjit.runtime.network import Network
from ggjit.runtime.placement import LoadOptions, Placement
from ggjit.system import machine
from ggjit.weights.convert import open_model
from ggjit.weights.lora import Adapter
from ggjit.weights.overrides import overridden
from ggjit.weights.sources import resolve

SAMPLES, SAMPLE_BYTES = 256, 4096  # of each file, by which nodes tell that they have the same one

P = ParamSpec("P")
T = TypeVar("T")
Activations = list[NDArray[np.uint8]]  # from one stage to the next


class Variant(NamedTuple):
    """Which program a stage runs: for logits or hidden states, and with its usual cache or an f32 one."""

    states: bool | None  # None gives logits, and the others are the argument of `Network.of_states`
    wide: bool = False  # as in `ModelRunner`


@dataclass(frozen=True)
class StageSpec:
    """All that a stage needs to load its layers."""

    source: str  # an absolute path, or a hub name
    fingerprint: str
    quant: str | None
    adapters: tuple[Adapter, ...]
    overrides: Mapping[str, Any]
    placing: Mapping[str, Any]  # for `Placement.parse`, on the stage's own machine
    threads: int | None
    context: int | None
    repack: bool
    cache_type: str


@dataclass(frozen=True)
class StageInfo:
    placement: str
    devices: list[str]
    warnings: list[str]


def fingerprint(source: str) -> str:
    """Hashes the files' sizes and samples of their bytes. Reading them whole would take longer than loading."""
    path, digest = resolve(source), hashlib.sha256()
    shards = [path.with_name(name) for name in shard_names(path.name)] if path.is_file() else None
    try:
        for each in shards or [path / "config.json", *sorted(path.glob("*.safetensors"))]:
            digest.update((size := each.stat().st_size).to_bytes(8))
            with each.open("rb", buffering=0) as file:
                for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(SAMPLE_BYTES))
    except OSError as error:
        raise FileError(f"cannot read {quoted(error.filename or path)}: {error.strerror}") from None
    return digest.hexdigest()


def _returning_errors(method: Callable[P, T]) -> Callable[P, T | Error]:
    """Ray would wrap an error that is raised in a class of its own, and print those that nobody fetches."""

    @functools.wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | Error:
        try:
            return method(*args, **kwargs)
        except Error as error:
            return type(error)(str(error))
        except MemoryError:
            return OutOfMemoryError("the machine of a stage ran out of memory")

    return guarded


class StageActor:
    """Ray restarts it empty. Changes to a cache have serial numbers, so a stage that missed one refuses the rest."""

    def __init__(self) -> None:
        self._network: Network | None = None
        self._threads: int | None = None
        self._stages: dict[bool | None, ModelRunner] = {}  # by `Kind.states`
        self._serials: dict[Variant, int] = {}  # the next one that is expected

    def host(self) -> str:
        return socket.gethostname()

    @_returning_errors
    def load(self, spec: StageSpec, layers: range, sharing: int) -> StageInfo:
        """Loads the layers, unless they are loaded. `sharing` is the number of stages on this machine."""
        self._threads = spec.threads or max(machine.usable_cores() // sharing, 1)
        caught: list[warnings.WarningMessage] = []
        if self._network is None:
            self._check_source(spec)
            with warnings.catch_warnings(action="ignore"):  # the driver has given those about the file
                file = replace(overridden(open_model(spec.source, spec.quant), spec.overrides), adapters=spec.adapters)
            loading = LoadOptions(self._threads, spec.context, spec.repack, dtypes.dtype(spec.cache_type))
            with warnings.catch_warnings(record=True) as caught:
                self._network = Placement.parse(**spec.placing).build(file, loading, lambda network: network, layers)
        split = self._network.split
        return StageInfo(str(split), list(map(str, split.devices)), [str(each.message) for each in caught])

    @_returning_errors
    def reset(self, variant: Variant, serial: int, given: Mapping[str, Shape] | Error) -> dict[str, Shape]:
        """Empties the cache. Takes the shapes of the previous stage's outputs, and returns those of its own."""
        self._serials.pop(variant, None)
        if isinstance(given, Error):
            raise given
        if self._network is None:
            raise CacheLostError("a stage was restarted")
        if stage := self._stages.get(variant.states):
            stage.memory.buffers.clear()  # first, or both caches would need room
        if stage and not (variant.wide and is_narrow(stage.memory.states)):
            stage.memory, stage.threads = CacheBuffers(stage.memory.states), self._threads
        else:
            network = self._network if variant.states is None else self._network.of_states(variant.states)
            stage = self._stages[variant.states] = ModelRunner(network, self._threads, given, variant.wide)
        self._serials[variant] = serial
        return stage.results

    @_returning_errors
    def run(
        self, variant: Variant, serial: int, indices: Indices, counts: Sequence[int], given: Activations | Error
    ) -> Activations:
        if isinstance(given, Error):
            raise given
        stage = self._take(variant, serial)
        sizes = stage.sizes(counts)
        lengths = [4 * math.prod(dims.resolve(n, sizes) for n in shape) for shape in stage.results.values()]
        inputs = [stage.first.upload(each) if each.size else stage.first.allocate(4) for each in given]
        outputs = [stage.last.allocate(max(nbytes, 4)) for nbytes in lengths]
        stage.run(indices, counts, inputs, outputs)
        activations = [stage.last.read(each, nbytes) for each, nbytes in zip(outputs, lengths, strict=True)]
        self._serials[variant] = serial + 1
        return activations

    @_returning_errors
    def on_cache(self, variant: Variant, serial: int, method: str, *args: Any) -> Any:
        """Calls a method of `CacheBuffers`. A lack of memory leaves the cache intact, and so spoils no later call."""
        memory = self._take(variant, serial).memory
        if error := next((each for each in args if isinstance(each, Error)), None):  # from the stage before
            raise error
        try:
            result = getattr(memory, method)(*args)
        except MemoryError:
            self._serials[variant] = serial + 1 if method in ("resize", "read") else -1
            raise
        self._serials[variant] = serial + 1
        return result

    def report(self, variant: Variant) -> PassReport:
        return PassReport.of(stage) if (stage := self._stages.get(variant.states)) else PassReport(0, 0, 0.0)

    def _take(self, variant: Variant, serial: int) -> ModelRunner:
        """Checks the serial number and clears it. The caller sets the next one once its change is complete."""
        if self._serials.pop(variant, None) != serial:
            raise CacheLostError("a stage was restarted, or missed a pass, and so the model lost its cache; try again")
        return self._stages[variant.states]

    def _check_source(self, spec: StageSpec) -> None:
        remedy = "every node needs the same model at the same path, or else name it on the hub"
        try:
            own = fingerprint(spec.source)
        except NotFoundError as error:
            cause = str(error).partition(";")[0]
            raise NotFoundError(f"the node {self.host()} lacks the model: {cause}; {remedy}") from None
        if own != spec.fingerprint:
            raise FileError(f"{quoted(spec.source)} is a different model on the node {self.host()}; {remedy}")
