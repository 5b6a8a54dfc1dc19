"""Kernels, variables, loops and branches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from ggjit.lang.builder import ACTIVE, Builder, current
from ggjit.lang.ir import BOOL, Capabilities, Kernel, Op, Type
from ggjit.lang.passes import prune, verify
from ggjit.lang.values import Index, Number, Value, any_lane, const, index, minimum, ramp, same_type, splat


def build(name: str, caps: Capabilities, body: Callable[[], None]) -> Kernel:
    """Runs `body`, which calls `tasks` once, and returns what it emitted."""
    builder = Builder(caps)
    token = ACTIVE.set(builder)
    try:
        body()
    finally:
        ACTIVE.reset(token)
    if builder.tasks is None:
        raise TypeError(f"kernel {name} must call lang.tasks to say how many tasks it has")
    nodes = prune(builder.blocks[0])
    kernel = Kernel(name, nodes, builder.tasks, builder.workgroup, caps.index, builder.params, caps.features)
    verify(kernel, caps)
    return kernel


def capabilities() -> Capabilities:
    return current().caps


@contextmanager
def without_cooperation() -> Iterator[None]:
    """Hides shared memory, for a kernel whose threads work independently, so that helpers use no barriers."""
    builder = current()
    caps, builder.caps = builder.caps, replace(builder.caps, shared_bytes=0)
    yield
    builder.caps = caps


@contextmanager
def with_lanes(lanes: int) -> Iterator[None]:
    """Makes a CPU's vector registers seem to have only this many lanes."""
    builder = current()
    caps, builder.caps = builder.caps, replace(builder.caps, lanes=lanes)
    yield
    builder.caps = caps


def param(position: int, type: Type, multiple: int = 1) -> Value:
    """A scalar argument. The caller promises that `multiple` divides it."""
    current().params[position] = type
    return Value(current().pure(Op.PARAM, type, (), position), multiple)


def tasks(count: Index, workgroup: int = 1) -> Value:
    """Declares that the kernel runs as `count` tasks of `workgroup` threads each. Returns this task's index."""
    builder = current()
    builder.tasks, builder.workgroup = index(count).node, workgroup
    return Value(builder.pure(Op.TASK, builder.caps.index))


def workgroup() -> int:
    return current().workgroup


def thread() -> Value:
    builder = current()
    return index(0) if builder.workgroup == 1 else Value(builder.pure(Op.THREAD, builder.caps.index))


def barrier() -> None:
    """Waits for the whole workgroup, whose writes to shared memory can then be read."""
    if workgroup() > 1:
        current().emit(Op.BARRIER, None)


def in_order(vector: Value) -> Value:
    """A scheduling hint: finish computing this vector before the loads that follow it."""
    if Op.IN_ORDER in current().caps.features:
        current().emit(Op.IN_ORDER, None, (vector.node,))
    return vector


class Var:
    """A mutable register. Read and assign its `value`."""

    def __init__(self, first: Value) -> None:
        self.type = first.type
        self.node = current().emit(Op.VAR, first.type, (first.node,))

    @property
    def value(self) -> Value:
        return Value(current().emit(Op.GET, self.type, (self.node,)))

    @value.setter
    def value(self, new: Value) -> None:
        current().emit(Op.SET, None, (self.node, splat(new, self.type.lanes).node))


@contextmanager
def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Like `for counter in range(...)`, with a positive step."""
    first, last, stride = (index(each) for each in ((0, start, step) if stop is None else (start, stop, step)))
    if first.known == 0 and last.known == stride.known is not None:  # it runs once, with a counter that is known
        yield first
        return
    node = current().emit(Op.LOOP, first.type, (first.node, last.node, stride.node))
    with current().inside(node):
        yield Value(node, math.gcd(first.multiple, stride.multiple))


def rolled(start: int, stop: int | None = None, step: int = 1) -> AbstractContextManager[Value]:
    """A `loop` that a GPU's driver cannot unroll, which for nested loops would take it seconds.

    WGSL has no pragma for that, so the bound is hidden behind the sign of the task's number.
    """
    builder = current()
    start, stop = (0, start) if stop is None else (start, stop)
    if builder.caps.lanes > 1 or stop - start <= step:
        return loop(start, stop, step)
    return loop(start, (Value(builder.pure(Op.TASK, builder.caps.index)) >> builder.caps.index.bits - 1) + stop, step)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with current().inside(current().emit(Op.IF, None, (condition.node,))):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """The else branch of the `when` that has just closed."""
    node = current().blocks[-1][-1]
    if node.op is not Op.IF or len(node.blocks) != 1:
        raise TypeError("`otherwise` must directly follow a `when`")
    with current().inside(node):
        yield


def choose(condition: Value, chosen: Callable[[], Number], other: Callable[[], Number]) -> Value:
    """A conditional expression that evaluates only the chosen side, so a side may contain a load that needs the guard.

    A vector condition is allowed inside `strips`, which does the strip again lane by lane if the lanes disagree.
    """
    if condition.known is not None:
        return same_type((chosen if condition.known else other)())[0]
    builder = current()
    result = builder.emit(Op.VAR, None)  # typed below, once both sides have been traced
    first = builder.emit(Op.IF, None, ((~any_lane(~condition)).node,))
    with builder.inside(first):
        a = chosen()
    with builder.inside(first):
        none = ~any_lane(condition) if condition.lanes > 1 else const(True, BOOL)
        second = builder.emit(Op.IF, None, (none.node,))
        with builder.inside(second):
            b = other()
        if condition.lanes > 1:
            if builder.retry is None:
                raise TypeError("`choose` takes a vector condition only inside `strips`")
            with builder.inside(second):
                builder.emit(Op.SET, None, (builder.retry, const(True, BOOL).node))
    sides = same_type(a, b)
    result.type = sides[0].type.vector(max(side.lanes for side in sides))
    result.args = (const(0, result.type).node,)
    for branch, side in zip((first, second), sides, strict=True):
        with builder.appending(branch.blocks[0]):
            builder.emit(Op.SET, None, (result, splat(side, result.type.lanes).node))
    return Value(builder.emit(Op.GET, result.type, (result,)))


def strips(
    start: Index, stop: Index, lanes: int, compute: Callable[[Value], Value], consume: Callable[[Value, Value], None]
) -> None:
    """A strip-mined loop: calls `consume(i, compute(i))` with `i` a vector of `lanes` adjacent indices where possible.

    The tail, and any strip whose lanes disagree at a `choose`, run one index at a time: nothing needs a masked load.
    """
    builder, start, stop = current(), index(start), index(stop)
    if lanes == 1:
        with loop(start, stop) as at:
            consume(at, compute(at))
        return
    with loop(start, stop, lanes) as first:
        whole = const(True, BOOL) if (stop - start).multiple % lanes == 0 else first + lanes <= stop
        retry = Var(~whole)
        with when(whole):
            outer, builder.retry = builder.retry, retry.node
            at = ramp(first, lanes)
            result = splat(compute(at), lanes)
            builder.retry = outer
            with when(~retry.value):
                consume(at, result)
        with when(retry.value), loop(first, minimum(first + lanes, stop)) as at:
            consume(at, compute(at))
