"""`gg.compile`: trace a function once for each signature, then replay it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeAlias

from ggjit.backends import Buffer
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Dim, Executable, Node, Ref, Shape, Storage, View, placeholder, realize, trace_program
from ggjit.graph.dims import Symbol, resolve
from ggjit.graph.evaluate import GRAPH_LOCK
from ggjit.ops.copies import cont
from ggjit.ops.core import inspection
from ggjit.ops.core.autograd_history import NEVER, Origin, note_read
from ggjit.ops.core.checks import as_axis
from ggjit.ops.core.scalar_arguments import Tape, TracedNumber, is_number
from ggjit.ops.core.tensor import Tensor, of_node
from ggjit.ops.core.trees import flatten, map_leaves
from ggjit.ops.matmul import repacked

Slot: TypeAlias = int | str  # an argument's position if it has one, else its name

THROUGH_COMPILED = "the result of a compiled function; call gg.grad inside the function"

MAX_SIGNATURES = 256  # signatures for which a function keeps programs
MAX_VARIANTS = 16  # programs of one signature, each for different Python numbers, that were used only once
MAX_REUSED_VARIANTS = 128
FIXED_VARIANTS = 2  # a signature's first programs take its numbers as constants

_tracing = ContextVar("tracing", default=False)


def is_tracing() -> bool:
    return _tracing.get()


@dataclass(eq=False)
class _Trace:
    inputs: list[Node]
    outputs: list[Node]
    program: Executable | None  # None if it computes nothing
    result: Any  # what the function returned, with its traced tensors
    origin: Origin  # leads to the tensors that the function closes over
    tape: Tape
    reused: bool = False


@dataclass(frozen=True)
class _Call:
    trace: _Trace
    tensors: list[Tensor]
    nodes: list[Node]
    storages: list[Storage]
    sizes: dict[Symbol, int]  # and the kernels' arguments that are Python numbers
    numbers: list[Any]  # the values of the trace's tape


class Compiled:
    """A function of tensors that runs as one recorded program, or as several where it passes between devices."""

    def __init__(
        self, function: Callable[..., Any], donate: Iterable[Slot], dynamic: Mapping[Slot, Mapping[int, Dim]]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        try:
            self._function, self._signature = function, inspect.signature(function)
        except ValueError:
            raise DTypeError(f"compile cannot tell what arguments {function!r} takes; wrap it in a lambda") from None
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        positional = [name for name, kind in kinds.items() if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        self._positions = {name: position for position, name in enumerate(positional)}
        self._donate = set(map(self._slot, donate))
        self._dynamic = {self._slot(argument): dict(axes) for argument, axes in dynamic.items()}
        self._traces: dict[Hashable, list[_Trace]] = {}  # by signature, the least recently used first

    def _slot(self, argument: Slot) -> Slot:
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        if isinstance(argument, int):
            open_ended = inspect.Parameter.VAR_POSITIONAL in kinds.values()
            if argument >= 0 and (argument < len(self._positions) or open_ended):
                return argument
        elif isinstance(argument, str):
            if argument in self._positions:
                return self._positions[argument]
            if kinds.get(argument) is inspect.Parameter.KEYWORD_ONLY or inspect.Parameter.VAR_KEYWORD in kinds.values():
                return argument
        raise ArgumentError(f"the function has no argument {argument!r}")

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _tracing.get():  # it becomes part of the compiled function that calls it
            return self._function(*args, **kwargs)
        call = self._prepare(args, kwargs)
        origins = (call.trace.origin, *(x._origin for x in call.tensors))
        origin = Origin(THROUGH_COMPILED, [(each, None) for each in origins])
        with GRAPH_LOCK:
            note_read(origin)
        return _replay(call, origin)

    def program(self, *args: Any, **kwargs: Any) -> inspection.Program:
        """What a call with these arguments would run. Nothing is run, and nothing donated."""
        program = self._prepare(args, kwargs).trace.program
        return inspection.Program._of(program.programs if program else [])

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        try:
            call = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"the arguments do not fit the compiled function: {error}") from None
        tensors: list[Tensor] = []
        slots: list[Slot] = []  # of each tensor
        structure, numbers = [], list[Any]()
        named = [(self._positions.get(name, name), argument) for name, argument in call.kwargs.items()]
        for slot, argument in [*enumerate(call.args), *named]:
            structure.append((slot, flatten(argument, tensors, numbers)))
            slots += [slot] * (len(tensors) - len(slots))
        sizes: dict[Symbol, int] = {}
        shapes = [self._shape(slot, x, sizes) for slot, x in zip(slots, tensors, strict=True)]
        nodes = [_contiguous_node(x) for x in tensors]
        storages = [realize(node) for node in nodes]
        kinds = [(n.device, n.dtype, shape, s.layout) for n, shape, s in zip(nodes, shapes, storages, strict=True)]
        variants = self._variants((*structure, *kinds))
        for trace in variants[::-1]:
            if replayed := trace.tape.replay(numbers):
                trace.reused = True
                break
        else:
            varying = [any(repr(each.tape.values[at]) != repr(x) for each in variants) for at, x in enumerate(numbers)]
            made = None
            if len(variants) >= FIXED_VARIANTS:
                with contextlib.suppress(Exception):  # something needs plain numbers; an error of its own comes again
                    made = self._trace(call, kinds, slots, Tape(numbers), varying)
            trace = made or self._trace(call, kinds, slots, Tape(numbers), [False] * len(numbers))
            _cache_trace(variants, trace)
            if (repacking := [(n.device, n.dtype, n.shape, n.layout) for n in trace.inputs]) != kinds:
                _cache_trace(self._variants((*structure, *repacking)), trace)
            replayed = trace.tape.replay(numbers)
        assert replayed
        values, arguments = replayed
        for number, wanted in enumerate(trace.inputs):
            if wanted.layout != storages[number].layout:  # a matmul in the program needs it repacked
                nodes[number] = repacked(tensors[number])._ref.node
                storages[number] = realize(nodes[number])
        return _Call(trace, tensors, nodes, storages, sizes | arguments, values)

    def _variants(self, signature: Hashable) -> list[_Trace]:
        with GRAPH_LOCK:
            variants = self._traces[signature] = self._traces.pop(signature, [])
            if len(self._traces) > MAX_SIGNATURES:
                del self._traces[next(iter(self._traces))]
        return variants

    def _shape(self, slot: Slot, x: Tensor, sizes: dict[Symbol, int]) -> Shape:
        shape: list[int | Dim] = list(x.shape)
        for axis, dim in self._dynamic.get(slot, {}).items():
            size, (symbol,) = x.shape[as_axis(axis, x)], dim.symbols
            if size > symbol[1]:
                raise ShapeError(f"axis {axis} of shape {x.shape} is over the bound of {symbol[1]} for {dim}")
            if sizes.setdefault(symbol, size) != size:
                raise ShapeError(f"{dim} is {sizes[symbol]} in one place and {size} in another")
            shape[axis] = dim
        return tuple(shape)

    def _trace(
        self, call: inspect.BoundArguments, kinds: list[Any], slots: list[Slot], tape: Tape, varying: list[bool]
    ) -> _Trace:
        """`varying` says for each number whether the program should serve its other values too."""
        inputs = [placeholder(Node(device, dtype, shape, layout=layout)) for device, dtype, shape, layout in kinds]
        donated = [node for node, slot in zip(inputs, slots, strict=True) if slot in self._donate]
        traced = [TracedNumber(tape, place) for place in range(len(varying))]
        numbers = iter([each if varies else each.read() for each, varies in zip(traced, varying, strict=True)])
        tensors = map(of_node, inputs)
        args, kwargs = map_leaves(
            (call.args, call.kwargs),
            lambda x: next(tensors) if isinstance(x, Tensor) else next(numbers) if is_number(x) else x,
        )
        token = _tracing.set(True)
        try:
            result = self._function(*args, **kwargs)
        finally:
            _tracing.reset(token)
        returned: dict[Node, None] = {}
        origins: list[Origin] = []

        def note(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                returned[leaf._ref.node] = None
                origins.append(leaf._origin)
            return leaf

        result = map_leaves(result, note)  # a copy, which the function cannot change later
        for node in returned:
            if not node.traced:
                realize(node).frozen = True  # every call returns this same tensor
        outputs = [node for node in returned if node.traced and node not in inputs]
        reusable = [node for node in donated if node not in returned]
        program = trace_program(inputs, outputs, reusable) if outputs else None
        origin = Origin(THROUGH_COMPILED, [(each, None) for each in origins])
        origin.read = NEVER
        tape.recording = False
        return _Trace(inputs, outputs, program, result, origin, tape)


def _cache_trace(variants: list[_Trace], trace: _Trace) -> None:
    """Adds a program to a signature's cache. Eviction is random, so that a cycle of calls cannot miss every time."""
    with GRAPH_LOCK:
        for reused, most in ((False, MAX_VARIANTS), (True, MAX_REUSED_VARIANTS)):
            if len(kind := [each for each in variants if each.reused == reused]) >= most:
                variants.remove(random.Random().choice(kind))
        variants.append(trace)


def _contiguous_node(x: Tensor) -> Node:
    """A node with the elements of `x` in row-major order. Where there is one already, a write can reuse its memory."""
    ref, block = x._ref, x.dtype.block
    if ref.is_reshaped_whole and not ref.node.layout and (block == 1 or ref.view.keeps_blocks(block)):
        return ref.node
    return cont(x)._ref.node


def _writable(node: Node, storage: Storage, arguments: list[Node]) -> Buffer:
    """A donated argument's memory, or a copy if something else still reads it."""
    with GRAPH_LOCK:
        if not storage.frozen and arguments.count(node) == 1 and node.storage is storage:
            node.storage = None
            return storage.buffer
    copy = node.device.allocate(storage.buffer.nbytes)
    node.device.copy(copy, storage.buffer, copy.nbytes)
    return copy


def _replay(prepared: _Call, call: Origin) -> Any:
    trace, nodes, storages, sizes = prepared.trace, prepared.nodes, prepared.storages, prepared.sizes

    def fixed(shape: Shape) -> tuple[int, ...]:
        return tuple(resolve(size, sizes) for size in shape)

    actual = dict(zip(trace.inputs, nodes, strict=True))
    if program := trace.program:
        buffers = [storage.buffer for storage in storages]
        for number in program.overwritten:
            buffers[number] = _writable(nodes[number], storages[number], nodes)
        for node, buffer in zip(trace.outputs, program.run(buffers, sizes), strict=True):
            actual[node] = Node(node.device, node.dtype, fixed(node.shape)).settle(Storage(buffer, node.layout))

    def result(leaf: Any) -> Any:
        if type(leaf) is TracedNumber:
            return prepared.numbers[leaf.place] if leaf.tape is trace.tape else leaf.value
        if not isinstance(leaf, Tensor):
            return resolve(leaf, sizes) if isinstance(leaf, Dim) else leaf
        node, view = leaf._ref.node, leaf._ref.view
        view = View(fixed(view.shape), fixed(view.strides), resolve(view.offset, sizes))
        origin = Origin(THROUGH_COMPILED, [(call, None)], leaf._origin.is_real)
        origin.read, origin.unswept = call.read, call.unswept
        return Tensor(Ref(actual.get(node, node), view), origin)

    return map_leaves(trace.result, result)


def compile(
    fn: Callable[..., Any],
    donate: Iterable[int | str] | int | str = (),
    dynamic: Mapping[int | str, Mapping[int, Dim]] | None = None,
) -> Compiled:
    """`fn` as a recorded program, traced once for each signature of its arguments.

    Arguments and results are tensors, alone or in lists, tuples, dicts and dataclasses; other arguments are constants.
    A number that keeps changing, such as a learning rate, is traced again only if it decides what the function does.
    `donate` names arguments, by position or name, whose memory a write may reuse: they must not be used after the call.
    `dynamic` maps arguments to their axes that vary, such as `{0: {0: gg.dim("tokens", 512)}}`.
    """
    if not callable(fn):
        raise DTypeError(f"compile takes a function, not {type(fn).__name__}")
    dynamic = {} if dynamic is None else dynamic
    if not isinstance(dynamic, Mapping) or not all(map(_are_axes, dynamic.values())):
        raise ArgumentError(f"dynamic must look like {{argument: {{axis: gg.dim(name, bound)}}}}, not {dynamic!r}")
    return Compiled(fn, donate if isinstance(donate, Iterable) and not isinstance(donate, str) else [donate], dynamic)


def _are_axes(axes: object) -> bool:
    return isinstance(axes, Mapping) and all(
        isinstance(size, Dim) and size == Dim(size.symbols[:1]) for size in axes.values()
    )
