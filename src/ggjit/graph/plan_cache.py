"""A cache of programs by graph structure, so that a loop of lazy ops, or a model's similar layers, is planned once."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from ggjit.backends import Buffer
from ggjit.graph.dims import Argument, FloatArgument, Symbol, float_bits
from ggjit.graph.nodes import Node, Ref, ancestry
from ggjit.graph.program import Program, Repeater
from ggjit.kernels.core.sources import Formula

KEPT_BYTES = 4 << 20  # the most temporaries in a cached plan; larger work takes far longer than planning it
TOTAL_BYTES, TOTAL_PLANS = 32 << 20, 512
SMALL = 1 << 14  # elements in a tensor whose kernels end before another thread could be woken


class _Plan:
    """The program for a copy of a graph, in which stored nodes and formulas' numbers are arguments."""

    def __init__(self, nodes: list[Node], outputs: Sequence[Node], places: list[int], lasting: bool) -> None:
        self.symbols: list[Symbol] = [(f"argument {place}", 1) for place in range(len(set(places)))]
        symbols = (self.symbols[place] for place in places)
        scalars = {
            node: tuple((FloatArgument if isinstance(n, float) else Argument)((next(symbols),)) for n in node.scalars)
            for node in nodes
            if isinstance(node.op, Formula)
        }
        copies: dict[Node, Node] = {}
        for node in ancestry(outputs):
            copies[node] = node.copy(node.device, tuple(Ref(copies[ref.node], ref.view) for ref in node.inputs))
            copies[node].scalars = scalars.get(node, node.scalars)
        arguments = [copies[node] for node in nodes if node.storage]
        self.program = Program(nodes[0].device, arguments, [copies[node] for node in outputs], lasting=lasting)
        self.nbytes = sum(arena.nbytes for arena in self.program.arenas)
        self.is_small = not lasting and all(map(is_small, nodes))
        self.repeat: Repeater | None = None


class PlanCache:
    """Programs by the structure of the graph that they evaluate. They hold none of its tensors."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Plan] = {}  # the least recently used first

    def run(self, nodes: list[Node], outputs: Sequence[Node], key: list[Any], lasting: bool) -> list[Buffer] | None:
        """The outputs' buffers, or None for a graph that spans devices or lacks a value. Hold the graph's lock.

        `nodes` is the whole graph. `key` starts as the position in it of each input of each node, and of each output.
        """
        inputs: list[Buffer] = []
        places: list[int] = []  # of each scalar, among the `numbers`
        numbers: dict[int, int] = {}
        for node in nodes:
            if storage := node.storage:
                inputs.append(storage.buffer)
                key.append(storage.layout)
            elif token := node.token or token_of(node):
                key.append(token)
                if node.scalars and type(node.op) is Formula:
                    for number in node.scalars:  # equal numbers share an argument, so that equal nodes still merge
                        bits: Any = float_bits(number) if isinstance(number, float) else number
                        places.append(numbers.setdefault(bits, len(numbers)))
            else:
                return None
        # A plan leaves the cache while it runs, so that no signal handler or forked child finds it in use.
        plan = self._plans.pop(structure := (lasting, *key, *places), None)
        if not (plan and plan.repeat and (buffers := plan.repeat(inputs, [*numbers]))):
            if not plan:
                plan = _Plan(nodes, outputs, places, lasting)
                self._make_room()
            buffers = plan.program.run(inputs, dict(zip(plan.symbols, numbers, strict=True)))
            plan.repeat = plan.repeat or (plan.program.repeater(plan.symbols) if plan.is_small else None)
        if plan.nbytes <= KEPT_BYTES:
            self._plans[structure] = plan
        return buffers

    def _make_room(self) -> None:
        while len(self._plans) >= TOTAL_PLANS or sum(plan.nbytes for plan in self._plans.values()) > TOTAL_BYTES:
            del self._plans[next(iter(self._plans))]


def is_small(node: Node) -> bool:
    return not node.traced and math.prod(node.shape) <= SMALL  # type: ignore[operator]


def token_of(node: Node) -> object:
    """An object that stands for all that a lazy node's kernel depends on, and is quicker to hash."""
    if node.op and node.runs_on is node.device and all(ref.node.device is node.device for ref in node.inputs):
        inputs = tuple((ref.view, ref.node.dtype, ref.node.shape) for ref in node.inputs)
        scalars = (
            tuple(isinstance(n, float) for n in node.scalars) if isinstance(node.op, Formula) else repr(node.scalars)
        )
        node.token = _token(
            node.device, node.dtype, node.shape, node.planned_layout, node.op, node.reads, scalars, inputs
        )
    return node.token


@lru_cache(maxsize=1 << 13)
def _token(*structure: Hashable) -> object:
    return object()
