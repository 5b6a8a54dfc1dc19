"""What each kernel of a forward pass is called, how many bytes it must read and write, and its int8 products.

A byte that a kernel needs counts once, however often it is read. One that it passes over does not count: an expert that
no token chose, a row that no id names, a page or a slot of the cache that is not this sequence's.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from ggjit import lang
from ggjit.graph import Node, Program, Shape, Size
from ggjit.graph.dims import Symbol, bound, resolve
from ggjit.graph.fusion import Step
from ggjit.kernels.attention.paged_cache import PAGE, KeyRange
from ggjit.kernels.core.sources import Carried, Computed, Source, Stored, parts
from ggjit.lang.fold import evaluate
from ggjit.ops.matmul import COUNT_PAIRS, PACKED, ROUTE
from ggjit.ops.paged_attention import QUANTIZED
from ggjit.runtime.kv_cache import CacheSpec

GATHERS = ("get_rows", "gather_scores")  # formulas that read one element of their first operand for each of their own


@dataclass(frozen=True)
class Label:
    name: str  # the ops that are fused into the kernel
    type: str  # of its weights or its cache, or else of its input
    shape: str  # of its weights, or else of its input


@dataclass(frozen=True)
class Pass:
    """A forward pass over one sequence."""

    positions: range
    sizes: Mapping[Symbol, int]
    experts: Mapping[Node, float]  # for each node that counts the experts' tokens, the share of them that have any

    def size(self, size: Size) -> int:
        return resolve(size, self.sizes)

    def count(self, shape: Shape) -> int:
        return math.prod(map(self.size, shape))


class KernelBytes:
    def __init__(self, program: Program, states: Collection[CacheSpec]) -> None:
        self._states = dict(zip(program.inputs[len(program.inputs) - len(states) :], states, strict=True))
        self._counts: dict[Node, Node] = {}  # for each routing plan, the node that counted its experts' tokens
        self._partials: dict[Node, CacheSpec] = {}  # attention's results for each split, and the cache that it reads
        for step in program.steps:
            if step.overwrites and step.overwrites in self._states:
                self._states[step.node] = self._states[step.overwrites]
            elif step.node.op is ROUTE:
                self._counts[step.node] = next(node for node in step.reads if node.op is COUNT_PAIRS)
            elif (state := self._state_of(step)) and state.pool != "slots" and len(step.node.shape) == 4:
                self._partials[step.node] = state

    def label(self, step: Step) -> Label:
        views = [part for source in step.inputs for part in parts(source) if isinstance(part, Stored)]
        if matrices := [view for view in views if view.buffer.storage and len(view.shape) - view.strides.count(0) > 1]:
            largest = max(matrices, key=lambda view: view.buffer.nbytes(bound))
            dtype, shape = largest.dtype, largest.shape
        else:
            first = next((each for each in step.inputs if not _is_epilogue(each)), step.output)
            dtype, shape = first.dtype, first.shape
        if state := self._state_of(step):
            dtype = QUANTIZED.get(state.dtype, state.dtype)
        return Label(step.name, dtype.name, " x ".join(map(str, shape)))

    def nbytes(self, step: Step, done: Pass) -> int:
        reads = [view for source in step.inputs for view in self._views(source, 1.0, done)]
        for counts in {self._counts[node] for node in step.reads if node in self._counts}:
            experts = next(each for each in step.inputs if not _is_epilogue(each))
            reads = [(view, done.experts[counts] if view is experts else share) for view, share in reads]
        total = 0.0
        for node in {view.buffer for view, _ in reads}:
            views = {view: share for view, share in reads if view.buffer is node}
            if state := self._states.get(node):
                total += state.nbytes * (1 if state.pool == "slots" else _pages(state, done.positions))
            else:
                total += min(sum(self._size(*each, done) for each in views.items()), node.nbytes(done.size))
        if state := self._states.get(step.node):  # a recurrence reads one slot and writes another
            return round(total + state.nbytes * (2 if state.pool == "slots" else len(done.positions) / PAGE))
        return round(total + self._size(step.output, 1.0, done))

    def _state_of(self, step: Step) -> CacheSpec | None:
        return next((self._states[node] for node in (step.node, *step.reads) if node in self._states), None)

    def _views(self, source: Source, share: float, done: Pass) -> Iterator[tuple[Stored, float]]:
        """The stored views under a source, each with the share of its elements that is read."""
        if isinstance(source, Stored):
            yield source, share
        elif isinstance(source, Computed):
            for number, operand in enumerate(source.operands):
                picks = number == 0 and source.formula.name in GATHERS
                part = done.count(source.shape) / max(done.count(operand.shape), 1) if picks else 1.0
                yield from self._views(operand, min(share * part, 1.0), done)

    def _size(self, view: Stored, share: float, done: Pass) -> float:
        if state := self._partials.get(view.buffer):
            caps, most, tokens = view.buffer.device.caps, *map(done.size, view.buffer.shape[:2])
            seen = (_pages(state, range(position, position + 1)) for position in done.positions)
            share *= float(np.mean([_splits(caps, pages, most, tokens) for pages in seen])) / most
        elements = done.count(tuple(size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0))
        return share * elements * view.dtype.size / view.dtype.block


def int8_products(step: Step, done: Pass) -> int:
    if step.template is not PACKED.template:
        return 0
    weights = next(each for each in step.inputs if not _is_epilogue(each))
    return done.count(step.output.shape) * done.size(weights.shape[-1])


def _is_epilogue(source: Source) -> bool:
    return any(isinstance(part, Carried) for part in parts(source))


@cache
def _splits(caps: lang.Capabilities, pages: int, most: int, tokens: int) -> int:
    """How many splits attention makes of a token's pages, by the kernels' own rule."""

    def declare() -> None:
        last = lang.index(pages * PAGE - 1)
        lang.tasks(KeyRange(last, last, last + 1).splits(most, lang.index(tokens)))

    return evaluate(lang.build("splits", caps, declare).tasks, [])


def _pages(state: CacheSpec, positions: range) -> int:
    """How many pages the tokens at these positions see."""
    first = max(positions.start - state.window + 1, 0) if state.window else 0
    return positions[-1] // PAGE - first // PAGE + 1
