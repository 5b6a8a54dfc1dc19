"""A cache of programs by graph structure, so that loading a model's many similar layers plans each structure once."""

from collections.abc import Hashable

from ggjit.graph.evaluate import GRAPH_LOCK, realize
from ggjit.graph.nodes import Node, Ref, Storage, ancestry
from ggjit.graph.program import Program

KEPT_BYTES = 4 << 20  # the most temporaries in a cached plan; larger work takes far longer than planning it


class PlanCache:
    """Programs by the structure of the graph that they evaluate. They hold none of its tensors."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}

    def realize(self, root: Node, lasting: bool = False) -> Storage:
        """`evaluate.realize`, with a cached program if a graph of the same structure was seen before."""
        with GRAPH_LOCK:
            nodes = ancestry([root])
            unusual = any(not (node.op or node.storage) or node.runs_on is not root.device for node in nodes)
            if root.op is None or root.traced or unusual:
                return realize(root, lasting)
            numbers = {node: number for number, node in enumerate(nodes)}
            structure = (lasting, *(_structure(node, numbers) for node in nodes))
            program = self._programs.get(structure) or _plan(nodes, lasting)
            if sum(arena.nbytes for arena in program.arenas) <= KEPT_BYTES:
                self._programs[structure] = program
            (buffer,) = program.run([node.storage.buffer for node in nodes if node.storage], {})
            root.settle(storage := Storage(buffer, root.layout))
            return storage


def _structure(node: Node, numbers: dict[Node, int]) -> Hashable:
    inputs = tuple((numbers[ref.node], ref.view) for ref in node.inputs)
    return node.device, node.dtype, node.shape, node.layout, node.op, inputs, node.reads, repr(node.scalars)


def _plan(nodes: list[Node], lasting: bool) -> Program:
    """The program for a copy of the graph whose stored nodes are its arguments."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = node.copy(node.device, tuple(Ref(copies[ref.node], ref.view) for ref in node.inputs))
    arguments = [copies[node] for node in nodes if node.storage]
    return Program(nodes[-1].device, arguments, [copies[nodes[-1]]], lasting=lasting)
