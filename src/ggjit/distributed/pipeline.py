"""A model whose layers are spread over Ray actors.

This process keeps the account of the cache's pages, and samples. Activations go from each stage straight to the next.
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
from ggjit.distributed import cluster
from ggjit.distributed.actors import Ref, StageActors
from ggjit.distributed.stage_actor import Kind, Order, fingerprint
from ggjit.engine.engine import RETRIES
from ggjit.errors import ArgumentError, Error, OutOfMemoryError, check_number
from ggjit.gguf.files import as_path
from ggjit.graph.dims import bound
from ggjit.runtime.executor import CacheLostError, Executor, Part, PassReport, Rows, build_network, is_narrow
from ggjit.runtime.kv_cache import Cache, Pool, State
from ggjit.runtime.layer_split import Split
from ggjit.runtime.memory_estimate import MemoryEstimate
from ggjit.runtime.model_loader import Weights, layer_count
from ggjit.runtime.network import STREAM
from ggjit.runtime.placement import Loading, Placement
from ggjit.weights.checkpoint import ModelFile


@dataclass(frozen=True)
class Staging:
    """In place of a `Placement`, which each stage makes for itself: this machine need not have their devices."""

    stages: int
    address: str | None
    source: str | os.PathLike[str]
    quant: str | None
    placing: Mapping[str, Any]  # for `Placement.parse`

    def __post_init__(self) -> None:
        check_number("stages", self.stages, 1, whole=True)
        Placement.parse("auto", self.placing["gpu_layers"], self.placing["cpu_moe"])
        cluster.require()

    def load(self, file: ModelFile, loading: Loading) -> Pipeline:
        if self.stages > (count := layer_count(file)):
            raise ArgumentError(f"the model has {count} layers, too few for {self.stages} stages")
        weights = Weights(file, Split((None,) * count), loading.repack, loading.context, loading.cache_type)
        network = build_network(file, weights)  # which checks the file, and loads nothing
        source = os.path.abspath(path) if os.path.exists(path := as_path(self.source)) else str(self.source)
        placing = {**self.placing, "device": _names(self.placing["device"])}
        how = loading.threads, loading.context, loading.repack, loading.cache_type.name
        order = Order(source, fingerprint(source), self.quant, file.adapters, placing, *how)
        needs = MemoryEstimate.of(file, loading.context or 0, loading.cache_type)
        layers = divide([needs.of_layer(number) for number in range(count)], int(self.stages))
        cluster.connect(self.address)
        actors = StageActors(order, layers, placing["device"] not in ("cpu", ["cpu"]) and placing["gpu_layers"] != 0)
        try:
            outline = NetworkSummary(network.vocab, count, network.whole, network.short_context, weights.declared)
            return Pipeline(actors, outline, Kind(None))
        except BaseException:
            actors.close()
            raise


def _names(device: Any) -> Any:
    if isinstance(device, list | tuple):
        return [_names(each) for each in device]
    return str(device) if isinstance(device, Device) else device


def divide(sizes: Sequence[int], stages: int) -> list[range]:
    """Runs of layers, none empty, of which the largest has as few bytes as it can."""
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
    vocab: int
    layers: int
    whole: int
    short_context: int
    states: Sequence[State]


class Stages:
    """One kind of pass on every stage, and the `Store` of its cache."""

    def __init__(self, actors: StageActors, kind: Kind) -> None:
        self.group, self.kind, self._turn = actors, kind, 0
        self.results = actors.restore(kind, self._turn)
        self.lost, self.epoch = False, 0  # the second counts the times that the first was set

    def turn(self) -> int:
        """The number of the next change. After a loss, it first waits for the stages to be back."""
        self.group.check_open()
        if self.lost:
            self.group.restore(self.kind, self._turn)
            self.lost = False
        self._turn += 1
        return self._turn - 1

    def grow(self, pool: Pool, size: int) -> None:
        turn = self.turn()
        try:
            self.group.gather_in_time([each.grow.remote(self.kind, turn, pool, size) for each in self.group.actors])
        except OutOfMemoryError:
            raise
        except Error:  # the cache is amid a change, so the next pass is made to fail in its place
            self._turn += 1

    def copy(self, pool: Pool, source: int, target: int) -> None:
        """It needs no waiting: a stage that fails in it refuses the next pass."""
        turn = self.turn()
        for actor in self.group.actors:
            actor.copy.remote(self.kind, turn, pool, source, target)


class Pipeline(Executor):
    def __init__(self, actors: StageActors, outline: NetworkSummary, kind: Kind) -> None:
        self._group, self._outline, self._stages = actors, outline, Stages(actors, kind)
        self.vocab, self.layers, self.whole = outline.vocab, outline.layers, outline.whole
        self.short_context = outline.short_context
        self.cache, self.columns = Cache(outline.states, self._stages), bound(self._stages.results[STREAM][1])
        self.device, self.threads, self.depth = get_device(), 1, len(actors.actors)  # the cores are the stages'
        self.placement = "; ".join(f"{a.placement} at {b}" for a, b in zip(actors.loaded, actors.hosts, strict=True))
        self.device_names = ",".join(dict.fromkeys(name for each in actors.loaded for name in each.devices))

    @property
    def narrow(self) -> bool:
        return not self._stages.kind.wide and is_narrow(self._outline.states)

    def widen(self) -> None:
        stages = self._stages
        self.cache.clear()
        stages.lost, stages.epoch, stages.kind = True, stages.epoch + 1, stages.kind._replace(wide=True)
        self.cache.measure([state.widened() for state in self._outline.states])

    def of_states(self, every_layer: bool) -> Pipeline:
        return Pipeline(self._group, self._outline, Kind(every_layer))

    def close(self) -> None:
        self._group.close()

    def report(self) -> PassReport:
        self._group.check_open()
        asked = [each.report.remote(self._stages.kind) for each in self._group.actors]
        reports: list[PassReport] = self._group.gather_in_time(asked)
        most = max(reports, key=lambda each: each.launches_per_layer)
        return replace(
            most,
            launches=sum(each.launches for each in reports),
            host_seconds=sum(each.host_seconds for each in reports),
        )

    def __call__(self, parts: Sequence[Part]) -> NDArray[np.float32]:
        for _ in range(0 if any(part.history.tokens for part in parts) else RETRIES):
            try:
                return self.start(parts)().numpy()
            except CacheLostError:  # these parts had nothing to lose
                pass
        return self.start(parts)().numpy()

    def start(self, parts: Sequence[Part]) -> Callable[[], Rows]:
        stages, (indices, counts) = self._stages, self._indices(parts)
        turn, epoch = stages.turn(), stages.epoch
        handed: Ref = []
        for actor in self._group.actors:
            handed = actor.run.remote(stages.kind, turn, indices, counts, handed)
        for part in parts:
            part.history.advance(part.tokens)

        def rows() -> Rows:
            try:
                ((results,),) = self._group.gather_in_time([handed])
            except Error:
                if stages.epoch == epoch:  # else another pass has seen to this loss
                    self.cache.clear()
                    stages.lost, stages.epoch = True, epoch + 1
                raise
            buffer = self.device.upload(results) if results.size else self.device.allocate(4)
            return Rows(self.device, buffer, counts[1], self.columns)

        return rows
