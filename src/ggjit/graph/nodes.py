"""The lazy graph. A node is a row-major tensor that is either stored, or an op on views of other nodes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ggjit.backends import Buffer, Device
from ggjit.dtypes import DType, Interleaved
from ggjit.graph.dims import Dim, Size, product
from ggjit.graph.views import Shape, View
from ggjit.kernels.core.sources import Formula

T = TypeVar("T")
Variants = Callable[..., Sequence[Callable[..., None]]]


class Read(enum.IntEnum):
    """How an op reads an input, which decides what may be fused into it. Each allows all that those before it do."""

    STORED = 0  # from memory: the op reads it many times, or by address
    ROW = 1  # a row at a time, so that a reduction over the row can come along
    SAME = 2  # each element once, for the output element in the same place


@dataclass(frozen=True)
class Race:
    """Alternatives to `Tuned.variants`, among which autotune.py chooses by timing them on the device."""

    candidates: Callable[..., Mapping[str, Variants]]  # by name, from the capabilities and the template's arguments
    # Makes large inputs on a device. Its result compiles so many repetitions of the op, as a call that waits for them.
    workload: Callable[[Device], Callable[[int], Callable[[], object]]]


@dataclass(frozen=True)
class Tuned:
    """A schedule's faster kernels, and the problem on which self_test.py checks a GPU's."""

    subject: str  # what it computes, for the warning and as the key of the cached verdict
    problem: Callable[[Device], Any] = field(compare=False)  # runs it on small inputs, and returns a NumPy array
    # From the capabilities and the template's arguments to other templates, of which one has work at any size.
    variants: Variants | None = None
    race: Race | None = field(default=None, compare=False)
    # From the capabilities and a variant to templates that give the same bits, itself first, and the least size at
    # which to time them. See live_race.py.
    rivals: Callable[..., tuple[Mapping[str, Callable[..., None]], int]] | None = None


@dataclass(frozen=True)
class Schedule:
    """An op with a kernel of its own: `template(output, [epilogue,] *inputs, *scalars, **options)`."""

    name: str
    template: Callable[..., None] | None  # None leaves the memory as it is found
    options: tuple[tuple[str, Any], ...] = ()
    in_place: bool = False  # the result is the first input's node with that view overwritten; the view is `output`
    has_epilogue: bool = False  # it can apply elementwise ops to its result before storing it
    moves: bool = False  # it does no arithmetic on elements
    tuned: Tuned | None = None


EMPTY = Schedule("empty", None)


@dataclass(eq=False, slots=True)
class Storage:
    buffer: Buffer
    layout: Interleaved | None = None
    frozen: bool = False  # a mapped file or a program's constant: a donation must not write to it


class Node:
    """A tensor with a value in `storage`, or an `op` on `inputs`, or neither: an argument of a traced function."""

    def __init__(
        self,
        device: Device,
        dtype: DType,
        shape: Shape,
        op: Formula | Schedule | None = None,
        inputs: tuple[Ref, ...] = (),
        reads: tuple[Read, ...] = (),
        scalars: tuple[float | Size, ...] = (),
        layout: Interleaved | None = None,
    ) -> None:
        self.device, self.dtype, self.shape, self.planned_layout = device, dtype, shape, layout
        self.op, self.inputs, self.reads, self.scalars = op, inputs, reads, scalars
        self.runs_on = device  # the CPU, if `device` cannot run the op
        self.storage: Storage | None = None
        self.token: object = None  # see plan_cache.py
        self.evaluated = False  # it has been computed on the way to some result, and not kept
        # Whether it depends on a compiled function's arguments, and so has no value of its own.
        self.traced: bool = False
        for ref in inputs:
            self.traced |= ref.node.traced
        for size in (*shape, *scalars):
            self.traced |= isinstance(size, Dim)

    @property
    def layout(self) -> Interleaved | None:
        node = self  # a write has the layout of what it overwrites, which a matmul may have repacked since
        while node.dtype.block > 1 and isinstance(node.op, Schedule) and node.op.in_place:
            node = node.inputs[0].node
        return node.storage.layout if node.storage else node.planned_layout

    def nbytes(self, resolve: Callable[[Size], int]) -> int:
        count = resolve(product(self.shape))
        return self.layout.nbytes(self.dtype, count) if self.layout else self.dtype.nbytes(count)

    def settle(self, storage: Storage) -> Node:
        """Gives the node its value, and lets go of the graph that made it."""
        self.storage, self.op, self.inputs, self.reads, self.runs_on = storage, None, (), (), self.device
        return self

    def copy(self, device: Device, inputs: tuple[Ref, ...]) -> Node:
        """The same op on other inputs."""
        return Node(device, self.dtype, self.shape, self.op, inputs, self.reads, self.scalars, self.layout)

    def clone(self, inputs: tuple[Ref, ...]) -> Node:
        """`copy`, for inputs that are just like its own."""
        node = object.__new__(Node)
        node.__dict__ = self.__dict__.copy()
        node.inputs = inputs
        return node

    def whole(self) -> Ref:
        return Ref(self, View.of(self.shape))


class Ref(NamedTuple):
    node: Node
    view: View

    @property
    def is_whole(self) -> bool:
        return self.view.covers(self.node.shape)

    @property
    def is_reshaped_whole(self) -> bool:
        """Whether it is all of the node in the node's own order, in whatever shape."""
        view = self.view
        return view.offset == 0 and view.is_contiguous and product(view.shape) == product(self.node.shape)


def topological_order(roots: Iterable[T], before: Callable[[T], Sequence[T]]) -> list[T]:
    """Everything that `roots` reach, each after what is `before` it. No recursion: a lazy chain may be long."""
    order: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, ready = stack.pop()
        if ready:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            for earlier in reversed(before(item)):
                if earlier not in seen:
                    stack.append((earlier, False))
    return order


def ancestry(roots: Iterable[Node]) -> list[Node]:
    return topological_order(roots, lambda node: [ref.node for ref in node.inputs])
