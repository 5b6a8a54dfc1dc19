"""Computing lazy nodes: at once (`realize`), or as a program to run many times (`trace_program`)."""

from collections.abc import Sequence

from ggjit.backends import Buffer
from ggjit.errors import ArgumentError
from ggjit.graph.multi_device import plan
from ggjit.graph.nodes import EMPTY, Node, Storage, ancestry
from ggjit.graph.program import Executable
from ggjit.system import process

# Giving a node its value changes it, and another thread may be planning a graph that holds it.
GRAPH_LOCK = process.rlock()


def realize(node: Node, lasting: bool = False) -> Storage:
    """Computes and keeps a node's value."""
    realize_all([node], lasting)
    if node.storage is None:
        raise ArgumentError("this tensor was donated to a compiled function; use the tensor that the function returned")
    return node.storage


def realize_all(nodes: Sequence[Node], lasting: bool = False) -> None:
    if any(node.traced for node in nodes):
        raise ArgumentError("a tensor that depends on a compiled function's arguments has no value while it is traced")
    with GRAPH_LOCK, process.needing_memory("compute a tensor"):
        wanted = [node for node in nodes if node.op is not None]
        if not wanted:
            return
        graph = ancestry(wanted)
        # A node that is needed a second time is stored, or a loop that updates a tensor would redo all earlier steps.
        again = [ref.node for node in graph if not node.evaluated for ref in node.inputs if ref.node.evaluated]
        outputs = list(dict.fromkeys(wanted + [node for node in again if node.op not in (None, EMPTY)]))
        buffers = plan([], outputs, lasting=lasting).run([], {})
        for node in graph:
            node.evaluated = True
        for node, buffer in zip(outputs, buffers, strict=True):
            node.settle(Storage(buffer, node.layout))


def trace_program(
    inputs: Sequence[Node], outputs: Sequence[Node], donated: Sequence[Node], shared: list[Buffer] | None = None
) -> Executable:
    """The program for a traced function. Whatever does not depend on its inputs is computed now, once."""
    with GRAPH_LOCK, process.needing_memory("compile a function"):
        used = [ref.node for node in ancestry(outputs) if node.traced for ref in node.inputs]
        constants = [node for node in used if not node.traced and node.op is not EMPTY]
        realize_all(constants)
        for node in constants:
            realize(node).frozen = True
        program = plan(inputs, outputs, donated, shared=shared)
        for device in {each.device for each in program.programs}:
            device.done_compiling()
        return program


def placeholder(like: Node) -> Node:
    """Marks a node with no op as an argument of a function that is about to be traced."""
    like.traced = True
    return like
