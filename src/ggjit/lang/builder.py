"""The state of the kernel that is being built: its open blocks, and the nodes that can be reused."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from ggjit.errors import UnsupportedError
from ggjit.lang.ir import Capabilities, Memory, Node, Op, Type

MAX_CUSTOM_NODES = 40_000  # in one kernel; each takes about a third of a millisecond to compile


class Builder:
    def __init__(self, caps: Capabilities) -> None:
        self.caps = caps
        self.blocks: list[list[Node]] = [[]]
        self.params: dict[int, Type] = {}
        self.arrays: list[Memory] = []
        self.tasks: Node | None = None
        self.workgroup = 1
        self.retry: Node | None = None  # the variable that lanes which disagree must set; see control.strips
        self._in_custom_code, self._custom_nodes = False, 0
        self._known: list[dict[Hashable, Node]] = [{}]
        self._constants: dict[Hashable, Node] = {}

    def constant(self, type: Type, numbers: tuple[float, ...]) -> Node:
        key = (type, repr(numbers))  # repr tells 0.0 from -0.0
        if key not in self._constants:
            self._constants[key] = Node(Op.CONST, type, (), numbers)
        return self._constants[key]

    def emit(self, op: Op, type: Type | None, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
        self._custom_nodes += self._in_custom_code
        if self._custom_nodes > MAX_CUSTOM_NODES:
            raise UnsupportedError(
                f"custom ops come to over {MAX_CUSTOM_NODES:,} instructions in one kernel, too many to compile; "
                "split them, and keep what lies between with gg.tensor(x)"
            )
        node = Node(op, type, args, attr)
        self.blocks[-1].append(node)
        return node

    def pure(self, op: Op, type: Type, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
        """`emit` with common-subexpression elimination: reuses an equal node of this or an enclosing block."""
        key = (op, type, args, attr)
        for known in self._known:
            if key in known:
                return known[key]
        node = self._known[-1][key] = self.emit(op, type, args, attr)
        return node

    def inside(self, node: Node) -> AbstractContextManager[None]:
        """Adds a block to `node`, and makes it the block that `emit` appends to."""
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
def custom_code() -> Iterator[None]:
    """Marks code from a user's custom op, whose nodes count towards MAX_CUSTOM_NODES."""
    builder = current()
    before, builder._in_custom_code = builder._in_custom_code, True
    try:
        yield
    finally:
        builder._in_custom_code = before
