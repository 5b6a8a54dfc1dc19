"""Computing lazy nodes: at once (`realize`), or as a program to run many times (`trace_program`)."""

from collections.abc import Sequence

from ggjit.backends import Buffer
from ggjit.errors import ArgumentError, Error
from ggjit.graph.multi_device import plan
from ggjit.graph.nodes import EMPTY, Node, Storage, ancestry
from ggjit.graph.plan_cache import PlanCache, is_small
from ggjit.graph.program import Executable
from ggjit.system import process

# Giving a node its value changes it, and another thread may be planning a graph that holds it.
GRAPH_LOCK = process.rlock()
_plans = PlanCache()

LONG_CHAIN = 64  # nodes. In a longer graph of small tensors, planning costs more than fusing saves.


def realize(node: Node, lasting: bool = False, plans: PlanCache | None = None) -> Storage:
    """Computes and keeps a node's value."""
    if node.storage is None:
        realize_all([node], lasting, plans)
    if (storage := node.storage) is None:
        raise ArgumentError("this tensor was donated to a compiled function; use the tensor that the function returned")
    return storage


def realize_all(nodes: Sequence[Node], lasting: bool = False, plans: PlanCache | None = None) -> None:
    """`plans` replaces the process's own cache, which serves only devices that ask for it."""
    with GRAPH_LOCK:
        places: dict[Node, int] = {}
        for node in nodes:
            if node.traced:
                raise ArgumentError(
                    "a tensor that depends on a compiled function's arguments has no value while it is traced"
                )
            if node.op is not None:
                places.setdefault(node, len(places))
        try:
            if places:
                _compute(places, lasting, plans or (_plans if nodes[0].device.keeps_plans else None))
        except MemoryError as error:
            raise error if isinstance(error, Error) else process.no_memory("compute a tensor") from None


def _compute(places: dict[Node, int], lasting: bool, plans: PlanCache | None, by_steps: bool = True) -> None:
    """`places` numbers the nodes that are wanted, and comes to number the whole graph."""
    outputs, graph, wanted = [*places], [*places], len(places)
    wiring, again = [wanted], []
    for node in graph:
        for source, _ in node.inputs:
            wiring.append(at := places.setdefault(source, len(graph)))
            if at == len(graph):
                graph.append(source)
            # A node that is needed a second time is stored, or a loop that updates a tensor would redo earlier steps.
            if source.evaluated and source.op and not node.evaluated and source.op is not EMPTY and at >= wanted:
                again.append(source)
    if len(graph) > LONG_CHAIN and by_steps and plans is _plans and not lasting and all(map(is_small, graph)):
        for node in ancestry(outputs):
            if node.op and (node.op is not EMPTY or places[node] < wanted):
                _compute({node: 0}, lasting, plans, by_steps=False)
        return
    for node in dict.fromkeys(again) if again else ():
        outputs.append(node)
        wiring.append(places[node])
    buffers = plans.run(graph, outputs, wiring, lasting) if plans else None
    if buffers is None:
        buffers = plan([], outputs, lasting=lasting).run([], {})
    for node in graph:
        node.evaluated = True
    for at, node in enumerate(outputs):
        node.settle(Storage(buffers[at], node.layout))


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
