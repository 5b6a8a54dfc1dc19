"""A program's steps as text, and as a graph in Graphviz's DOT."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit.graph.fusion import Step
from ggjit.graph.nodes import Node
from ggjit.graph.program import Program
from ggjit.graph.views import View
from ggjit.kernels.core.sources import Carried, Computed, Source


def _names(programs: Sequence[Program]) -> dict[Node, str]:
    steps = [step for program in programs for step in program.steps]
    groups = {
        "in": [node for program in programs for node in program.inputs],
        "out": [node for program in programs for node in program.outputs],
        "t": [step.node for step in steps],
        "stored": [node for step in steps for node in _used(step)],
    }
    names: dict[Node, str] = {}
    for prefix, nodes in groups.items():
        new = [node for node in dict.fromkeys(nodes) if node not in names]
        names |= {node: f"{prefix}{number}" for number, node in enumerate(new)}
    return names


def _used(step: Step) -> list[Node]:
    return list(dict.fromkeys([*filter(None, [step.overwrites]), *step.reads]))


def _typed(node: Node, names: dict[Node, str]) -> str:
    return f"{names[node]}: {node.dtype}{list(node.shape)}"


def _expression(source: Source, names: dict[Node, str]) -> str:
    if isinstance(source, Carried):
        return "result"
    if isinstance(source, Computed):
        operands = [*(_expression(each, names) for each in source.operands), *map(repr, source.scalars)]
        return f"{source.formula.name}({', '.join(operands)})"
    plain = View(source.shape, source.strides, source.offset).is_contiguous and source.offset == 0
    return names[source.buffer] if plain else f"view({names[source.buffer]})"


def _work(step: Step, names: dict[Node, str]) -> str:
    return ", ".join(_expression(source, names) for source in step.inputs)


def as_text(programs: Sequence[Program]) -> str:
    """A line for each kernel: what it stores, its name, and what it reads, with the fused ops as nested calls."""
    names = _names(programs)
    steps = [step for program in programs for step in program.steps]
    made = {step.node for step in steps}
    lines = [_typed(node, names) for node in names if node not in made]
    for step in steps:
        over = f" over {names[step.overwrites]}" if step.overwrites else ""
        work = f"{step.name}{over} <- {_work(step, names)}" if step.template else "no kernel: only memory"
        lines.append(f"{_typed(step.node, names)} = {work}")
    return "\n".join(lines)


def as_dot(programs: Sequence[Program]) -> str:
    """A box for each kernel, and an ellipse for each tensor that is given."""
    names = _names(programs)
    steps = {step.node: step for program in programs for step in program.steps}
    lines = ["digraph program {"]
    for node, name in names.items():
        step = steps.get(node)
        label = [step.name, _work(step, names), _typed(node, names)] if step else [_typed(node, names)]
        text = "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in label if line)
        lines.append(f'  {name} [shape={"box" if step else "ellipse"}, label="{text}"];')
        lines += [f"  {names[used]} -> {name};" for used in (_used(step) if step else ())]
    return "\n".join([*lines, "}", ""])
