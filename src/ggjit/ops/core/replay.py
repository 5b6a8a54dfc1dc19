"""Replaying ops on small tensors, where checking the arguments and building the nodes costs more than the kernel.

What an op builds depends on its operands' types, views and devices, and never on their values. So from the second call
with the same of those, its nodes are copied from a recording. The op's own Python runs again only for a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, ParamSpec

from ggjit.dtypes import Scalar
from ggjit.errors import Error
from ggjit.graph import Node, Ref, View
from ggjit.graph.dims import bound
from ggjit.graph.nodes import ancestry
from ggjit.graph.plan_cache import is_small, token_of
from ggjit.ops.core.autograd import backwards
from ggjit.ops.core.autograd_history import Origin
from ggjit.ops.core.define import full_like
from ggjit.ops.core.tensor import Tensor, detached

P = ParamSpec("P")

MAX_RECORDINGS = 4096
PLAIN = frozenset({int, bool, str, NoneType, EllipsisType, Scalar})

_new_tuple = tuple.__new__  # a named tuple's own constructor takes twice as long


class _Float(float):
    """A number that a recording can recognize, by its identity, among its nodes' scalars."""


class _Int(int):
    """The same for an integer."""


@dataclass(frozen=True, slots=True)
class _Recording:
    # Each node, with the position of each input among the operands and earlier nodes, and of each scalar that varies.
    steps: list[tuple[Node, list[tuple[int, View]], list[tuple[int, int]]]]
    result: int
    view: View
    name: str
    is_real: bool
    nbytes: int


_recordings: dict[Hashable, _Recording | bool] = {}  # True for a call that was seen once, False if it has no recording


def replayed(op: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Marks an op that reads no values, has no side effects, and takes its tensors as separate arguments."""

    @functools.wraps(op)
    def call(*args: P.args, **named: P.kwargs) -> Tensor:
        if named:
            return replay((op, *named), functools.partial(_with_names, op, tuple(named)), (*args, *named.values()))
        return replay(op, op, args)

    return call


def _with_names(op: Callable[..., Tensor], names: tuple[str, ...], *args: Any) -> Tensor:
    return op(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


def replay(identity: Hashable, op: Callable[..., Tensor], args: Sequence[Any], varying: bool = False) -> Tensor:
    """`op(*args)`. With `varying`, the op only passes its numbers on to kernels, so a recording serves all values."""
    key: list[Any] = [identity]
    nodes, parents = [], []
    for position, arg in enumerate(args):
        if (kind := type(arg)) is Tensor:
            node, view = arg._ref
            if node.traced or node.dtype.block > 1:
                return op(*args)
            key += view, node.shape, node.dtype.name, node.device
            nodes.append(node)
            parents.append((arg._origin, functools.partial(_gradient, op, args, position)))
        elif varying and (kind is float or kind is int):
            key.append(kind)
        elif constant := _constant(arg):
            key.append(constant)
        else:
            return op(*args)
    recording = _recordings.get(signature := tuple(key))
    if recording is True:
        recording = _recordings[signature] = _record(op, args, varying) or False
    if recording is None or isinstance(recording, bool):
        result = op(*args)
        if len(_recordings) >= MAX_RECORDINGS:
            _recordings.clear()
        _recordings.setdefault(signature, True)
        return result
    for model, inputs, numbers in recording.steps:
        refs = []
        for at, view in inputs:
            refs.append(_new_tuple(Ref, (nodes[at], view)))
        nodes.append(node := model.clone(tuple(refs)))
        for at, position in numbers:
            node.scalars = (*node.scalars[:at], args[position], *node.scalars[at + 1 :])
    origin = Origin(recording.name, parents, recording.is_real, recording.nbytes)
    return Tensor(_new_tuple(Ref, (nodes[recording.result], recording.view)), origin)


def _constant(arg: Any, nested: bool = False) -> Any:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. None for what is mutable, or not plain data."""
    if (kind := type(arg)) in PLAIN:
        return kind, arg
    if kind is float:
        return kind, arg.hex()
    if kind is slice or (kind is tuple and not nested):
        parts = [_constant(each, True) for each in (arg if kind is tuple else (arg.start, arg.stop, arg.step))]
        return (kind, *parts) if all(parts) else None
    return None


def _record(op: Callable[..., Tensor], args: Sequence[Any], varying: bool) -> _Recording | None:
    def stand_in(arg: Any) -> Any:
        if type(arg) is Tensor:
            node, view = arg._ref
            return Tensor(Ref(Node(node.device, node.dtype, node.shape), view))
        return _Float(arg) if varying and type(arg) is float else _Int(arg) if varying and type(arg) is int else arg

    if not all(is_small(arg._ref.node) for arg in args if type(arg) is Tensor):
        return None
    try:
        result = op(*(given := list(map(stand_in, args))))
    except Error:  # it reads a value, such as an axis that is given as a tensor
        return None
    nodes = [each._ref.node for each in given if type(each) is Tensor]
    made = [node for node in ancestry([result._ref.node]) if node not in nodes]
    places = {node: at for at, node in enumerate(nodes + made)}
    numbers = {id(each): position for position, each in enumerate(given) if type(each) in (_Float, _Int)}
    if (
        any(result is each for each in given)
        or not all(is_small(node) and token_of(node) for node in made)
        or numbers.keys() - {id(number) for node in made for number in node.scalars}
    ):
        return None
    steps = [
        (
            node,
            [(places[ref.node], ref.view) for ref in node.inputs],
            [(at, numbers[id(number)]) for at, number in enumerate(node.scalars) if id(number) in numbers],
        )
        for node in made
    ]
    origin, nbytes = result._origin, sum(node.nbytes(bound) for node in made)
    return _Recording(steps, places[result._ref.node], result._ref.view, origin.name, origin.is_real, nbytes)


def _gradient(op: Callable[..., Tensor], args: Sequence[Any], position: int, g: Tensor) -> Tensor:
    given = [detached(arg) if type(arg) is Tensor else arg for arg in args]
    x = given[position]
    found = backwards(op(*given), g, {x._origin})
    return found[x._origin] if x._origin in found else full_like(x, 0.0)
