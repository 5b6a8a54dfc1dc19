"""Puts steps in order, and decides which writes may reuse the buffer that they overwrite."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ggjit.graph.fusion import Step, copy_step
from ggjit.graph.nodes import Node, topological_order


def order_steps(steps: dict[Node, Step], outputs: Sequence[Node], donated: set[Node]) -> list[Step]:
    """In the result, a step that `overwrites` a node is the last to use that node, and may take its buffer.

    Other readers of the old value are moved before the write. Where that cannot be, the write goes to a copy.
    """
    steps = dict(steps)
    needs = {node: [*step.reads, *filter(None, [step.overwrites])] for node, step in steps.items()}
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node, earlier in needs.items():
        for each in earlier:
            readers[each].append(node)

    def before(node: Node) -> list[Node]:
        return needs.get(node, [])

    for node, step in list(steps.items()):
        old = step.overwrites
        if old is None:
            continue
        others = [reader for reader in readers[old] if reader is not node]
        ours = (old in donated or old in steps) and old not in outputs
        if ours and old not in step.reads and node not in topological_order(others, before):
            needs[node] += others
        else:
            copy = Node(old.device, old.dtype, old.shape, layout=old.layout)
            steps[copy], steps[node] = copy_step(copy, old), replace(step, overwrites=copy)
            needs[copy], needs[node] = [old], [*step.reads, copy]
            readers[old] = [*others, copy, *([node] if old in step.reads else [])]
    return [steps[node] for node in topological_order(outputs, before) if node in steps]
