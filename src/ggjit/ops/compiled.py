"""`gg.compile`: trace a function once for each signature, then replay it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Dim, Node, Program, Ref, Storage, View, placeholder, realize, trace_program
from ggjit.graph.dims import Symbol, resolve
from ggjit.ops.core import Tensor, of_node
from ggjit.ops.define import as_axis
from ggjit.ops.moves import cont


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    """Rebuilds lists, tuples, dicts and dataclasses with each tensor changed."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, list | tuple):
        items = [map_tensors(item, change) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, dict):
        return {key: map_tensors(item, change) for key, item in tree.items()}
    if _is_record(tree):
        return dataclasses.replace(tree, **map_tensors(_members(tree), change))
    return tree


def _is_record(tree: Any) -> bool:
    return (
        dataclasses.is_dataclass(tree)
        and not isinstance(tree, type)
        and not isinstance(tree, Dim)
        and tree.__dataclass_params__.eq
    )  # type: ignore[attr-defined]


def _members(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def _outline(tree: Any) -> Hashable:
    """All of a tree but its tensors."""
    if isinstance(tree, Tensor):
        return Tensor
    if isinstance(tree, list | tuple):
        return type(tree), *map(_outline, tree)
    if isinstance(tree, dict) or _is_record(tree):
        return type(tree), _outline(list((tree if isinstance(tree, dict) else _members(tree)).items()))
    if not isinstance(tree, Hashable):
        raise DTypeError(f"a compiled function takes tensors and constants, not {type(tree).__name__}; use gg.tensor")
    return type(tree), repr(tree) if isinstance(tree, float) else tree


@dataclass(frozen=True)
class _Trace:
    inputs: list[Node]
    outputs: list[Node]
    program: Program | None
    result: Any  # what the function returned, with its traced tensors


class Compiled:
    """A function of tensors that runs as one recorded program."""

    def __init__(
        self, function: Callable[..., Any], donate: Iterable[int | str], dynamic: Mapping[Any, Mapping[int, Dim]]
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._donate = set(map(self._slot, donate))
        self._dynamic = {self._slot(argument): axes for argument, axes in dynamic.items()}
        self._traces: dict[Hashable, _Trace] = {}

    def _slot(self, argument: int | str) -> int | str:
        """An argument's position if it has one, else its name."""
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        positional = [name for name, kind in kinds.items() if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        if argument in positional:
            return positional.index(argument)
        spare = inspect.Parameter.VAR_POSITIONAL if isinstance(argument, int) else inspect.Parameter.VAR_KEYWORD
        if argument not in kinds and argument not in range(len(positional)) and spare not in kinds.values():
            raise ArgumentError(f"the function has no argument {argument!r}")
        return argument

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._signature.bind(*args, **kwargs)
        arguments: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
        given: list[tuple[int | str, Tensor]] = []
        for slot, argument in arguments.items():
            map_tensors(argument, lambda x, slot=slot: given.append((slot, x)))  # type: ignore[misc]
        if any(x._ref.node.traced for _, x in given):  # called inside another compiled function
            return self._function(*args, **kwargs)
        nodes = [cont(x)._ref.node for _, x in given]
        sizes: dict[Symbol, int] = {}
        shapes = [self._shape(slot, x, sizes) for slot, x in given]
        storages = [realize(node) for node in nodes]
        key = (
            _outline(arguments),
            *((n.device, n.dtype, n.layout, shape) for n, shape in zip(nodes, shapes, strict=True)),
        )
        donated = [number for number, (slot, _) in enumerate(given) if slot in self._donate]
        if key not in self._traces:
            inputs = [
                placeholder(Node(n.device, n.dtype, shape, layout=n.layout))
                for n, shape in zip(nodes, shapes, strict=True)
            ]
            self._traces[key] = self._trace(arguments, inputs, [inputs[number] for number in donated])
        return self._replay(self._traces[key], nodes, storages, sizes)

    def _shape(self, slot: int | str, x: Tensor, sizes: dict[Symbol, int]) -> tuple[int | Dim, ...]:
        shape: list[int | Dim] = list(x.shape)
        for axis, dim in self._dynamic.get(slot, {}).items():
            size, (symbol,) = x.shape[as_axis(axis, x)], dim.symbols
            if size > symbol[1]:
                raise ShapeError(f"axis {axis} of shape {x.shape} is over the bound of {symbol[1]} for {dim}")
            if sizes.setdefault(symbol, size) != size:
                raise ShapeError(f"{dim} is {sizes[symbol]} in one argument and {size} in another")
            shape[axis] = dim
        return tuple(shape)

    def _trace(self, arguments: dict[Any, Any], inputs: list[Node], donated: list[Node]) -> _Trace:
        stand_ins = iter(inputs)
        traced = map_tensors(arguments, lambda _: of_node(next(stand_ins)))
        positional = [traced.pop(slot) for slot in list(traced) if isinstance(slot, int)]
        result = self._function(*positional, **traced)
        returned: list[Node] = []
        map_tensors(result, lambda x: returned.append(x._ref.node))
        outputs = [node for node in dict.fromkeys(returned) if node.traced and node not in inputs]
        reusable = [node for node in donated if node not in returned]
        return _Trace(inputs, outputs, trace_program(inputs, outputs, reusable) if outputs else None, result)

    def _replay(self, trace: _Trace, nodes: list[Node], storages: list[Storage], sizes: dict[Symbol, int]) -> Any:
        def fixed(shape: Sequence[int | Dim]) -> tuple[int, ...]:
            return tuple(resolve(size, sizes) for size in shape)

        actual = dict(zip(trace.inputs, nodes, strict=True))
        if trace.program:
            buffers = [storage.buffer for storage in storages]
            for number in trace.program.overwritten:
                node = nodes[number]
                if storages[number].frozen or nodes.count(node) > 1:  # someone else still reads this memory
                    buffers[number] = node.device.allocate(buffers[number].nbytes)
                    node.device.copy(buffers[number], storages[number].buffer, buffers[number].nbytes)
                else:
                    node.storage = None
            for node, buffer in zip(trace.outputs, trace.program.run(buffers, sizes), strict=True):
                actual[node] = Node(node.device, node.dtype, fixed(node.shape)).settle(Storage(buffer, node.layout))

        def result(x: Tensor) -> Tensor:
            node, view = x._ref.node, x._ref.view
            if not node.traced:
                realize(node).frozen = True  # every call returns this same tensor
            return Tensor(
                Ref(actual.get(node, node), View(fixed(view.shape), fixed(view.strides), resolve(view.offset, sizes)))
            )

        return map_tensors(trace.result, result)


def compile(
    fn: Callable[..., Any],
    donate: Iterable[int | str] | int | str = (),
    dynamic: Mapping[int | str, Mapping[int, Dim]] | None = None,
) -> Compiled:
    """`fn` as a recorded program, traced once for each signature of its arguments.

    Arguments and results are tensors, alone or in lists, tuples, dicts and dataclasses; other arguments are constants.
    `donate` names arguments, by position or name, whose memory a write may reuse: they must not be used after the call.
    `dynamic` maps arguments to their axes that vary, such as `{0: {0: gg.dim("tokens", 512)}}`.
    """
    return Compiled(fn, [donate] if isinstance(donate, int | str) else donate, dynamic or {})
