"""Pipeline parallelism: an executor whose layers are spread over Ray actors.

This process allocates the cache's pages and samples. Activations go from each stage straight to the next.
"""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Device, get_device
from ggjit.backends.device import Bytes
from ggjit.distributed import cluster
from ggjit.distributed.actors import Ref, StageActors
from ggjit.distributed.stage_actor import StageSpec, Variant, fingerprint
from ggjit.engine.request import RETRIES
from ggjit.errors import ArgumentError, Error, OutOfMemoryError, UnsupportedError, check_number
from ggjit.gguf.files import as_path
from ggjit.graph.dims import bound
from ggjit.runtime.block_manager import BlockManager
from ggjit.runtime.executor import BatchEntry, CacheLostError, Executor, PassReport, Ranker, Rows, dry_run, is_narrow
from ggjit.runtime.kv_cache import CacheSpec, Pool
from ggjit.runtime.memory_estimate import MemoryEstimate
from ggjit.runtime.model_loader import layer_count
from ggjit.runtime.network import STREAM
from ggjit.runtime.placement import LoadOptions, Placement
from ggjit.weights.checkpoint import ModelFile


@dataclass(frozen=True)
class PipelinePlacement:
    """Stands in for a `Placement`. Each stage makes its own, so this machine need not have their devices."""

    stages: int
    address: str | None
    source: str | os.PathLike[str]
    quant: str | None
    placing: Mapping[str, Any]  # for `Placement.parse`
    overrides: Mapping[str, Any]

    def __post_init__(self) -> None:
        check_number("stages", self.stages, 1, whole=True)
        Placement.parse("auto", self.placing["gpu_layers"], self.placing["cpu_moe"])
        cluster.require()

    def load(self, file: ModelFile, loading: LoadOptions) -> Pipeline:
        if self.stages > (count := layer_count(file)):
            raise ArgumentError(f"the model has {count} layers, too few for {self.stages} stages")
        network = dry_run(file, loading.context, loading.cache_type)
        if network.audio:
            raise UnsupportedError("a speech model does not run in stages")
        source = os.path.abspath(path) if os.path.exists(path := as_path(self.source)) else str(self.source)
        placing = {**self.placing, "device": _names(self.placing["device"])}
        how = loading.threads, loading.context, loading.repack, loading.cache_type.name
        spec = StageSpec(source, fingerprint(source), self.quant, file.adapters, self.overrides, placing, *how)
        estimate = MemoryEstimate.of(file, loading.context or 0, loading.cache_type, network)
        layers = partition_layers([estimate.of_layer(number) for number in range(count)], int(self.stages))
        cluster.connect(self.address)
        actors = StageActors(spec, layers, placing["device"] not in ("cpu", ["cpu"]) and placing["gpu_layers"] != 0)
        try:
            contexts = network.encoder_context, network.short_context
            summary = NetworkSummary(network.vocab, count, *contexts, list(network.declared), network.adapters)
            return Pipeline(actors, summary, Variant(None))
        except BaseException:
            actors.close()
            raise


def _names(device: Any) -> Any:
    if isinstance(device, list | tuple):
        return [_names(each) for each in device]
    return str(device) if isinstance(device, Device) else device


def partition_layers(sizes: Sequence[int], stages: int) -> list[range]:
    """Splits the layers into non-empty ranges, such that the largest has as few bytes as possible."""
    totals = [0, *itertools.accumulate(sizes)]

    def cuts(most: int) -> list[int]:
        ends = [0]
        for after in reversed(range(stages)):
            ends.append(min(bisect.bisect_right(totals, totals[ends[-1]] + most) - 1, len(sizes) - after))
        return ends

    least = bisect.bisect_left(range(totals[-1] + 1), len(sizes), lo=max(sizes), key=lambda most: cuts(most)[-1])
    return [range(*each) for each in itertools.pairwise(cuts(least))]


@dataclass(frozen=True)
class NetworkSummary:
    """What the driver needs of a `Network`, without keeping the model's file open."""

    vocab: int
    layers: int
    encoder_context: int
    short_context: int
    states: Sequence[CacheSpec]
    adapters: tuple[float, ...] = ()


class RemoteStore:
    """The `Store` of a cache whose buffers are in the stages' actors."""

    def __init__(self, actors: StageActors, variant: Variant) -> None:
        self.group, self.variant, self._serial = actors, variant, 0
        self.results = actors.restore(variant, self._serial)
        self.lost, self.epoch = False, 0  # `epoch` counts the losses

    def next_serial(self) -> int:
        """The serial number of the next change to the cache. After a loss, it first waits for the stages to be back."""
        self.group.check_open()
        if self.lost:
            self.group.restore(self.variant, self._serial)
            self.lost = False
        self._serial += 1
        return self._serial - 1

    def resize(self, pool: Pool, size: int, headroom: bool) -> None:
        asked = self._on_each("resize", pool, size, headroom)
        try:
            self.group.gather_in_time(asked)
        except OutOfMemoryError:
            raise
        except Error:  # the cache is half changed, so skip a serial number to make the next batch fail
            self._serial += 1

    def copy(self, pool: Pool, source: int, target: int, count: int) -> None:
        """Does not wait: a stage that fails in it refuses the next batch."""
        self._on_each("copy", pool, source, target, count)

    def read(self, pool: Pool, numbers: Sequence[int]) -> Bytes:
        return np.concatenate(self.group.gather_in_time(self._on_each("read", pool, numbers)))

    def write(self, pool: Pool, numbers: Sequence[int], data: Bytes | Ref) -> None:
        """Does not wait either. Each stage hands the next what it has left."""
        serial = self.next_serial()
        for actor in self.group.actors:
            data = actor.on_cache.remote(self.variant, serial, "write", pool, numbers, data)

    def _on_each(self, method: str, *args: object) -> list[Ref]:
        serial = self.next_serial()
        return [actor.on_cache.remote(self.variant, serial, method, *args) for actor in self.group.actors]


class Pipeline(Executor):
    def __init__(self, actors: StageActors, summary: NetworkSummary, variant: Variant) -> None:
        self._group, self._summary, self._store = actors, summary, RemoteStore(actors, variant)
        self.vocab, self.layers, self.encoder_context = summary.vocab, summary.layers, summary.encoder_context
        self.short_context, self.adapters = summary.short_context, summary.adapters
        self.cache, self.columns = BlockManager(summary.states, self._store), bound(self._store.results[STREAM][1])
        self.device, self.threads, self.depth = get_device(), 1, len(actors.actors)  # the cores are the stages'
        self.placement = "; ".join(f"{a.placement} at {b}" for a, b in zip(actors.loaded, actors.hosts, strict=True))
        self.device_names = ",".join(dict.fromkeys(name for each in actors.loaded for name in each.devices))

    @property
    def narrow(self) -> bool:
        return not self._store.variant.wide and is_narrow(self._summary.states)

    def widen(self) -> None:
        stages = self._store
        self.cache.clear()
        stages.lost, stages.epoch, stages.variant = True, stages.epoch + 1, stages.variant._replace(wide=True)
        self.cache.measure([state.widened() for state in self._summary.states])

    def of_states(self, every_layer: bool) -> Pipeline:
        return Pipeline(self._group, self._summary, Variant(every_layer))

    def close(self) -> None:
        self._group.close()

    def report(self) -> PassReport:
        self._group.check_open()
        asked = [each.report.remote(self._store.variant) for each in self._group.actors]
        reports: list[PassReport] = self._group.gather_in_time(asked)
        most = max(reports, key=lambda each: each.launches_per_layer)
        return replace(
            most,
            launches=sum(each.launches for each in reports),
            host_seconds=sum(each.host_seconds for each in reports),
        )

    def __call__(self, entries: Sequence[BatchEntry]) -> NDArray[np.float32]:
        for _ in range(0 if any(entry.sequence.tokens for entry in entries) else RETRIES):
            try:
                return self.start(entries)().numpy()
            except CacheLostError:  # these entries had nothing to lose
                pass
        return self.start(entries)().numpy()

    def start(self, entries: Sequence[BatchEntry], rank: Ranker | None = None) -> Callable[[], Rows]:
        stages, (indices, counts) = self._store, self._indices(entries)
        serial, epoch = stages.next_serial(), stages.epoch
        activations: Ref = []
        for actor in self._group.actors:
            activations = actor.run.remote(stages.variant, serial, indices, counts, activations)
        for entry in entries:
            entry.sequence.advance(entry.tokens)

        def rows() -> Rows:
            try:
                ((results,),) = self._group.gather_in_time([activations])
            except Error:
                if stages.epoch == epoch:  # else another pass has seen to this loss
                    self.cache.clear()
                    stages.lost, stages.epoch = True, epoch + 1
                raise
            buffer = self.device.upload(results) if results.size else self.device.allocate(4)
            return Rows(self.device, buffer, counts[1], self.columns)

        return rows
