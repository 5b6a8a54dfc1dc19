"""A graph made ready to run: fused, ordered, planned in memory, compiled and recorded, all once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Buffer, Device, Launch
from ggjit.errors import ArgumentError, RangeError
from ggjit.graph import dims, memory_plan
from ggjit.graph.dims import Argument, Dim, Size, Symbol
from ggjit.graph.fusion import Step, fuse
from ggjit.graph.live_race import LiveRace
from ggjit.graph.lowering import LARGEST_32, Lowered, Rivals, lower
from ggjit.graph.nodes import Node
from ggjit.graph.ordering import order_steps
from ggjit.graph.splitting import split
from ggjit.lang import Kernel
from ggjit.lang.fold import evaluate
from ggjit.system import process

REMEMBERED_SIZES = 64

Repeater = Callable[[list[Buffer], Sequence[int]], list[Buffer] | None]  # None if it declines these inputs


class Executable(ABC):
    """What `Program` and `MultiDeviceProgram` share: a graph that is ready to run."""

    inputs: Sequence[Node]
    fresh: list[Node]  # the outputs that need a buffer of their own; the others take over an input's
    overwritten: list[int]  # the positions of the inputs that a run writes to
    _lasting: bool

    @property
    @abstractmethod
    def programs(self) -> list[Program]:
        """Its single-device parts, in the order in which they run."""

    @abstractmethod
    def given(self, program: Program) -> Sequence[Node]:
        """The values that one of `programs` has as its inputs."""

    @abstractmethod
    def _run(self, buffers: list[Buffer], sizes: Mapping[Symbol, int], threads: int | None) -> list[Buffer]:
        """`buffers` are those of `inputs` and then of `fresh`."""

    def allocate_outputs(self, sizes: Mapping[Symbol, int]) -> list[Buffer]:
        resolve = partial(dims.resolve, values=sizes)
        return [node.device.allocate(node.nbytes(resolve), self._lasting) for node in self.fresh]

    def run(
        self,
        inputs: Sequence[Buffer],
        sizes: Mapping[Symbol, int],
        threads: int | None = None,
        into: Sequence[Buffer] | None = None,
    ) -> list[Buffer]:
        """Returns each output's buffer. Pass `allocate_outputs` as `into` to reuse the same buffers in every run."""
        return self._run([*inputs, *(self.allocate_outputs(sizes) if into is None else into)], sizes, threads)


class Program(Executable):
    """Computes `outputs`, distinct nodes that each have an op, from `inputs` and from nodes that are already stored.

    If any input has a symbolic size, the other sizes are taken as fixed for good, and kernels are specialized on them.
    Programs that never run at once may be given one list of `shared` buffers, which they use for their temporaries.
    """

    # Called after each run, with the buffers and the values that the recording was given, and the sizes.
    watcher: Callable[[Sequence[Buffer], NDArray[np.int64], Mapping[Symbol, int]], None] | None = None

    def __init__(
        self,
        device: Device,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        donated: Collection[Node] = (),
        lasting: bool = False,
        shared: list[Buffer] | None = None,
    ) -> None:
        self.device, self._lasting, self._lock = device, lasting, process.lock()
        steps = order_steps(fuse(outputs, device.bindings - 1), outputs, set(donated))  # one is for the status record
        self.inputs, self.outputs, self.steps = inputs, outputs, steps
        homes: dict[Node, Node] = {}  # the node whose buffer each overwriting node takes
        for step in steps:
            if step.overwrites:
                homes[step.node] = homes.get(step.overwrites, step.overwrites)
        # A run is given the inputs' buffers, then one for each output that does not take over an input's.
        output_homes = [homes.get(node, node) for node in outputs]
        self.fresh = [node for node, home in zip(outputs, output_homes, strict=True) if home not in inputs]
        positions = {homes.get(node, node): position for position, node in enumerate([*inputs, *self.fresh])}
        self._results = [positions[home] for home in output_homes]
        self.overwritten = sorted({positions[home] for home in homes.values() if home in inputs})
        places: dict[Node, tuple[Buffer | int, int]] = {node: (position, 0) for node, position in positions.items()}
        places |= self._place_temporaries(steps, homes, places, [] if shared is None else shared)

        specialize = any(isinstance(size, Dim) for node in inputs for size in node.shape)
        working = [step for step in steps if step.template and 0 not in step.output.shape]
        running = [piece for step in working for piece in split(step, device)]
        self.launched = [step for step, _ in running]  # the step of each launch
        self._values: dict[Hashable, int] = {}
        self._evaluated: dict[Hashable, NDArray[np.int64]] = {}  # by the sizes, which drafts change at each pass
        self.launches, rivals = list[Launch](), dict[Kernel, Rivals]()
        for step, spans in running:
            self.launches.append(self._launch(step, lowered := lower(step, device, specialize), spans, homes, places))
            rivals |= lowered.rivals
        self.recording = device.record(self.launches)
        self.race = (
            LiveRace(device, self.launches, self.recording, rivals, partial(_tasks_of, self._values))
            if rivals
            else None
        )

    @property
    def programs(self) -> list[Program]:
        return [self]

    def given(self, program: Program) -> Sequence[Node]:
        return self.inputs

    def _place_temporaries(
        self, steps: list[Step], homes: dict[Node, Node], placed: Collection[Node], shared: list[Buffer]
    ) -> dict[Node, tuple[Buffer | int, int]]:
        spans: dict[Node, list[int]] = {}
        for number, step in enumerate(steps):
            if step.node not in homes and step.node not in placed:
                spans[step.node] = [number, number]
            for node in (step.node, *step.reads):
                if (home := homes.get(node, node)) in spans:
                    spans[home][1] = number
        lifetimes = [memory_plan.Lifetime(node.nbytes(dims.bound), *span) for node, span in spans.items()]
        places, sizes = memory_plan.plan(lifetimes, self.device.arena_bytes)
        # Most of what is planned at a symbol's bound is never touched.
        if self.device.maps_files and not any(isinstance(n, Dim) for step in steps for n in step.node.shape):
            memory_plan.check_room(sum(sizes) + sum(node.nbytes(dims.bound) for node in self.fresh), "this computation")
        self.arenas: list[Buffer] = []
        spare, bindings = sorted(shared, key=lambda each: each.nbytes), self.device.bindings_for
        for size in sizes:
            if found := next((b for b in spare if b.nbytes >= size and bindings(b.nbytes) == bindings(size)), None):
                spare.remove(found)
            else:
                shared.append(found := self.device.allocate(size))
            self.arenas.append(found)
        return {node: (self.arenas[arena], offset) for node, (arena, offset) in zip(spans, places, strict=True)}

    def _launch(
        self,
        step: Step,
        lowered: Lowered,
        spans: dict[Node, range],
        homes: dict[Node, Node],
        places: dict[Node, tuple[Buffer | int, int]],
    ) -> Launch:
        def place(node: Node) -> tuple[Buffer | int, int]:
            if (home := homes.get(node, node)) in places:
                return places[home]
            if home.storage is None:
                raise no_value()
            return home.storage.buffer, 0

        def position(value: Hashable) -> int:
            return self._values.setdefault(value, len(self._values))

        scalars = tuple(dims.float_bits(each) if isinstance(each, float) else each for each in lowered.scalars)
        elements = dims.product(step.output.shape)
        first, *others = ((each, position((each, scalars, elements, lowered.extents))) for each in lowered.kernels)
        buffers, touched = tuple(map(place, lowered.buffers)), tuple(spans[node] for node in lowered.buffers if spans)
        lengths = tuple(map(position, lowered.buffers)) if self.device.wants_lengths else ()
        return Launch(first[0], buffers, tuple(map(position, scalars)), first[1], touched, tuple(others), lengths)

    def _evaluate(self, sizes: Mapping[Symbol, int]) -> NDArray[np.int64]:
        """The numbers that launches name: scalar arguments, and counts of tasks."""
        found = self._evaluated.get(key := tuple(sizes.items()))
        if found is None or len(found) < len(self._values):
            size, index = partial(dims.resolve, values=sizes), self.device.caps.index

            def number(value: Size | Node | tuple[Kernel, tuple[Size, ...], Size, tuple[Size, ...]]) -> int:
                if not isinstance(value, tuple):
                    return value.nbytes(size) if isinstance(value, Node) else size(value)
                kernel, scalars, elements, extents = value
                if extents and (max(map(size, extents)) < LARGEST_32) != (kernel.index == index):
                    return 0
                return evaluate(kernel.tasks, [size(each) for each in scalars]) if size(elements) else 0

            try:
                found = np.array([number(value) for value in self._values], np.int64)  # type: ignore[arg-type]
            except OverflowError:
                raise RangeError("a number that is worked out from a varying size does not fit 64 bits") from None
            if len(self._evaluated) >= REMEMBERED_SIZES:
                self._evaluated.clear()
            self._evaluated[key] = found
        return found

    def repeater(self, symbols: Sequence[Symbol]) -> Repeater | None:
        """A cheaper `run` on the calling thread, for a program of fixed sizes that has run and that nothing else uses.

        It takes the inputs, and the values of `symbols` in order. None if the device has no such shortcut.
        """
        arguments = [(at, each) for each, at in self._values.items() if isinstance(each, Argument)]
        repeat = self.recording.repeater({at: symbols.index(each.symbols[0]) for at, each in arguments})
        if repeat is None:
            return None
        sizes, allocate = [node.nbytes(dims.bound) for node in self.fresh], self.device.allocate
        assert len(self.fresh) == len(self.outputs), "nothing is donated"

        def run(inputs: list[Buffer], numbers: Sequence[int]) -> list[Buffer] | None:
            outputs = list(map(allocate, sizes))
            return outputs if repeat(inputs + outputs, numbers) else None

        return run

    def _run(self, buffers: list[Buffer], sizes: Mapping[Symbol, int], threads: int | None) -> list[Buffer]:
        if self.launches:
            with self._lock:  # the arenas serve one run at a time
                if self.race and self.watcher:  # a profile is of the chosen kernels
                    self.race.withdraw()
                if self.race and not self.watcher:
                    self.race.run(buffers, partial(self._evaluate, sizes), threads)
                else:
                    self.recording.run(buffers, self._evaluate(sizes), threads)
                if self.watcher:
                    self.watcher(buffers, self._evaluate(sizes), sizes)
        return [buffers[position] for position in self._results]


def _tasks_of(values: dict[Any, int], position: int, kernel: Kernel) -> int:
    """Where `values` has the tasks of `kernel`, when it replaces the kernel whose tasks are at `position`."""
    return values.setdefault((kernel, *list(values)[position][1:]), len(values))


def no_value() -> ArgumentError:
    return ArgumentError(
        "a tensor has no value: it was donated to a compiled function, or belongs to the tracing of one"
    )
