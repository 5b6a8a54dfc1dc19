"""Groups a graph's nodes into kernels.

A formula that has one user is computed inside that user's kernel. A schedule whose one user is elementwise applies that
user as its epilogue. These choices affect speed only: fused values are rounded to their types as if they were stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggjit.dtypes import BlockFormat
from ggjit.graph.dims import bound
from ggjit.graph.nodes import EMPTY, Node, Read, Ref, Schedule, Tuned, ancestry
from ggjit.graph.views import View
from ggjit.kernels.core import maps, transpose
from ggjit.kernels.core.sources import Carried, Computed, Formula, Source, Stored, parts, reduces

BUDGET = 32  # formulas in a kernel, counting each time that one is computed
ROW_PASSES = 3  # about how often a row formula reads its operands


@dataclass(frozen=True)
class Step:
    """One kernel, which gives `node` its value. Its `Stored` sources name nodes as their buffers."""

    name: str
    node: Node
    template: Callable[..., None] | None
    output: Stored
    inputs: tuple[Source, ...]
    scalars: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    overwrites: Node | None = None  # the node whose content the output starts from
    tuned: Tuned | None = None

    @property
    def sources(self) -> list[Source]:
        """The output, the inputs, and all that is fused into them."""
        return [part for source in (self.output, *self.inputs) for part in parts(source)]

    @property
    def reads(self) -> list[Node]:
        return [part.buffer for source in self.inputs for part in parts(source) if isinstance(part, Stored)]


def stored(node: Node, view: View | None = None) -> Stored:
    view = view or View.of(node.shape)
    return Stored(node, node.dtype, node.layout, view.shape or (1,), view.strides or (1,), view.offset)


def copy_step(target: Node, source: Node) -> Step:
    if isinstance(source.dtype, BlockFormat):
        return Step("copy", target, maps.copy_blocks, stored(target), (stored(source),))
    return _fill_step("copy", target, stored(target), stored(source))


def fuse(outputs: Sequence[Node], max_buffers: int) -> dict[Node, Step]:
    """The step for each node that must be stored."""
    nodes, kept = ancestry(outputs), set(outputs)
    inputs = _merge_equal(nodes, kept)
    users: dict[Node, set[Node]] = defaultdict(set)
    for node, refs in inputs.items():
        for ref in refs:
            users[ref.node].add(node)
    viewed = {ref.node for refs in inputs.values() for ref in refs if not ref.is_whole}
    private = {node for node, its_users in users.items() if len(its_users) == 1} - viewed - kept
    steps: dict[Node, Step] = {}
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed and node.op is not None:
            steps[node] = step = _Fuser(node, inputs, private, max_buffers).step()
            needed.update(step.reads, [step.overwrites] if step.overwrites else [])
    return steps


def _merge_equal(nodes: list[Node], kept: set[Node]) -> dict[Node, tuple[Ref, ...]]:
    """Common subexpression elimination, as of the rotary angles that all layers use. Returns each node's inputs."""
    first: dict[Hashable, Node] = {}
    same: dict[Node, Node] = {}
    inputs: dict[Node, tuple[Ref, ...]] = {}
    for node in nodes:
        refs = tuple(Ref(same[ref.node], ref.view) if ref.node in same else ref for ref in node.inputs)
        if node.op is not None and node.op is not EMPTY:
            twin = first.setdefault((node.op, refs, repr(node.scalars), node.shape, node.dtype, node.layout), node)
            if twin is not node and node not in kept:
                same[node] = twin
                continue
        inputs[node] = refs
    return inputs


class _Fuser:
    """Grows one kernel backwards from the node that it stores."""

    def __init__(self, root: Node, inputs: dict[Node, tuple[Ref, ...]], private: set[Node], max_buffers: int) -> None:
        self.root, self.inputs, self.private, self.max_buffers = root, inputs, private, max_buffers
        self.budget = BUDGET
        self.buffers = {root, *(ref.node for ref in inputs[root])}
        self.names: list[str] = []
        self.carrier: Node | None = None

    def step(self) -> Step:
        root = self.root
        if isinstance(root.op, Schedule):
            return self._scheduled(root, Carried(root.dtype, root.shape))
        source = self._computed(root, Read.SAME, 1)
        if self.carrier and reduces(source):  # an epilogue sees only part of a row
            return _Fuser(root, self.inputs, self.private - {self.carrier}, self.max_buffers).step()
        if self.carrier:
            return self._scheduled(self.carrier, source)
        return _fill_step(self._name(), root, stored(root), source)

    def _name(self) -> str:
        return "_".join(list(dict.fromkeys(self.names))[-4:])

    def _scheduled(self, node: Node, epilogue: Source) -> Step:
        op, after, self.names = node.op, self.names, []
        assert isinstance(op, Schedule)
        refs, sources = self.inputs[node], self._operands(node, Read.ROW, 1)
        self.names += [op.name, *after]
        output, overwrites = stored(self.root), None
        if op.in_place:
            output, overwrites, sources = stored(node, refs[0].view), refs[0].node, sources[1:]
        if op.template is maps.fill:
            return replace(_fill_step(self._name(), self.root, output, sources[0]), overwrites=overwrites)
        if op.has_epilogue:
            sources = (epilogue, *sources)
        return Step(
            self._name(), self.root, op.template, output, sources, node.scalars, op.options, overwrites, op.tuned
        )

    def _computed(self, node: Node, read: Read, passes: int) -> Computed:
        formula = node.op
        assert isinstance(formula, Formula)
        self.budget -= passes
        operands = self._operands(node, read, passes * (ROW_PASSES if formula.kind == "row" else 1))
        self.names.append(formula.name)
        return Computed(formula, node.dtype, node.shape or (1,), operands, node.scalars)

    def _operands(self, user: Node, most: Read, passes: int) -> tuple[Source, ...]:
        """A node that is an operand twice is fused both times or neither, so that it is never also stored."""
        reads: dict[Node, list[Read]] = defaultdict(list)
        for ref, read in zip(self.inputs[user], user.reads, strict=True):
            reads[ref.node].append(read)
        fused = {node: self._fused(node, min(most, *its), passes * len(its)) for node, its in reads.items()}
        return tuple(fused[ref.node] or stored(ref.node, ref.view) for ref in self.inputs[user])

    def _fused(self, node: Node, read: Read, passes: int) -> Source | None:
        op = node.op
        if read is Read.STORED or node not in self.private or passes > self.budget:
            return None
        carries = isinstance(op, Schedule) and op.has_epilogue and read is Read.SAME and self.carrier is None
        buffers = self.buffers - {node} | {ref.node for ref in self.inputs[node]}
        if not (isinstance(op, Formula) or carries) or sum(map(_bindings, buffers)) > self.max_buffers:
            return None
        self.buffers = buffers
        if isinstance(op, Formula):
            return self._computed(node, read, passes)
        self.carrier = node
        return Carried(node.dtype, node.shape or (1,))


def _bindings(node: Node) -> int:
    """A varying size counts as one binding: its bound says little about what it will be."""
    return node.device.bindings_for(node.nbytes(lambda size: size if isinstance(size, int) else 0))


def _fill_step(name: str, node: Node, output: Stored, source: Source) -> Step:
    """A step of the `fill` template. If it is all elementwise, axes that are contiguous in every operand merge."""
    everything = [output, *parts(source)]
    if all(part.formula.kind == "element" for part in everything if isinstance(part, Computed)):
        views = [part for part in everything if isinstance(part, Stored)]
        shape, kept = [output.shape[-1]], [len(output.shape) - 1]
        for axis in reversed(range(len(output.shape) - 1)):
            if all(view.strides[axis] == view.strides[kept[0]] * shape[0] for view in views):
                shape[0] *= output.shape[axis]
            else:
                shape, kept = [output.shape[axis], *shape], [axis, *kept]

        output, source = (_on_axes(each, kept, shape) for each in (output, source))
        if order := _transpose_order(output, source):
            output, source = (_on_axes(each, order, [shape[axis] for axis in order]) for each in (output, source))
            return Step(name, node, transpose.copy_transposed, output, (source,))
    return Step(name, node, maps.fill, output, (source,))


def _on_axes(part: Any, axes: Sequence[int], shape: Sequence[Any]) -> Any:
    if isinstance(part, Stored):
        return replace(part, shape=tuple(shape), strides=tuple(part.strides[axis] for axis in axes))
    return replace(part, shape=tuple(shape), operands=tuple(_on_axes(each, axes, shape) for each in part.operands))


def _transpose_order(output: Stored, source: Source) -> list[int]:
    """If output and source are contiguous along different axes, an order that ends with those two."""
    views = [part for part in parts(source) if isinstance(part, Stored)]
    long = [axis for axis, size in enumerate(output.shape) if bound(size) >= transpose.MIN_SIDE]
    written = [axis for axis in long if output.strides[axis] == 1]
    read = [axis for axis in long if {view.strides[axis] for view in views} - {0} == {1}]
    if not written or not read or written[-1] in read or any(view.dtype.block > 1 for view in views):
        return []
    if written[-1] == len(output.shape) - 1 and all(view.strides[-1] in (0, 1) for view in views):
        return []
    last = [written[-1], read[-1]]
    return [axis for axis in range(len(output.shape)) if axis not in last] + last
