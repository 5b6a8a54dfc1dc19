"""The state of the kernel that is being built: its open blocks, and the nodes that they can reuse."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from ggjit.errors import UnsupportedError
from ggjit.lang.ir import Capabilities, Memory, Node, Op, Type

MOST_METERED = 40_000  # nodes, each of which takes about a third of a millisecond to compile


class Builder:
    def __init__(self, caps: Capabilities) -> None:
        self.caps = caps
        self.blocks: list[list[Node]] = [[]]
        self.params: dict[int, Type] = {}
        self.arrays: list[Memory] = []
        self.tasks: Node | None = None
        self.workgroup = 1
        self.retry: Node | None = None  # the variable that lanes which disagree must set; see control.strips
        self._metering, self._metered = False, 0
        self._known: list[dict[Hashable, Node]] = [{}]
        self._constants: dict[Hashable, Node] = {}

    def constant(self, type: Type, numbers: tuple[float, ...]) -> Node:
        key = (type, repr(numbers))  # repr tells 0.0 from -0.0
        if key not in self._constants:
            self._constants[key] = Node(Op.CONST, type, (), numbers)
        return self._constants[key]

    def emit(self, op: Op, type: Type | None, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
        self._metered += self._metering
        if self._metered > MOST_METERED:
            raise UnsupportedError(
                f"custom ops come to over {MOST_METERED:,} instructions in one kernel, too many to compile; "
                "split them, and keep what lies between with gg.tensor(x)"
            )
        node = Node(op, type, args, attr)
        self.blocks[-1].append(node)
        return node

    def pure(self, op: Op, type: Type, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
        """Like `emit`, but reuses an equal node of this block or of one around it."""
        key = (op, type, args, attr)
        for known in self._known:
            if key in known:
                return known[key]
        node = self._known[-1][key] = self.emit(op, type, args, attr)
        return node

    def inside(self, node: Node) -> AbstractContextManager[None]:
        """Adds a block to `node`, and sends what is emitted there."""
        node.blocks += ([],)
        return self.appending(node.blocks[-1])

    @contextmanager
    def appending(self, block: list[Node]) -> Iterator[None]:
        self.blocks.append(block)
        self._known.append({})
        try:
            yield
        finally:
            self.blocks.pop()
            self._known.pop()


ACTIVE: ContextVar[Builder] = ContextVar("builder")
current = ACTIVE.get


@contextmanager
def metered() -> Iterator[None]:
    """Around code whose length a user decides. A kernel may hold only so much of it."""
    builder = current()
    before, builder._metering = builder._metering, True
    try:
        yield
    finally:
        builder._metering = before
