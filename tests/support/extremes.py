"""Calls of each of ggml's ops with one thing made extreme or wrong, run in a child that is started again if it dies.

The sound calls that they start from are those that the conformance cases make. To try them all, some minutes' work:
`python -m support.extremes [op ...]` in tests/.
"""

import faulthandler
import inspect
import math
import random
import resource
import subprocess
import sys
import traceback
import warnings
from collections import defaultdict
from functools import partial

import numpy as np

import ggjit as gg
from ggjit import conformance, ops
from ggjit.backends import registry
from ggjit.backends.device_spec import DeviceSpec
from ggjit.graph.nodes import ancestry
from ggjit.ops.core.define import MAX_VISITED
from support.fence import Fenced

_NAMES = {"tensor", "from_bytes", *(case.op.lower() for case in conformance.select())}
OPS = {name: getattr(gg, name) for name in sorted(_NAMES.intersection(ops.__all__))}
INTEGERS = [0, -1, 1, 2, 7, 70_001, 2**31 - 2, 2**31, -(2**31), 2**32 + 1, 2**62, 2**63, -(2**63), 10**400]
FLOATS = [0.0, -1.0, 0.5, 1e-320, 1e39, -1e308, math.nan, math.inf, -math.inf]
WRONG = [None, "x", b"x", 1j, True, object(), [], [[]], [None], {}, {1: 2}, np.zeros(2), np.zeros((2, 2), int), len]
LONG = [range(10**12), [1] * 100]
SIZES = [0, 1, 70_001, 2**31 + 1, 2**45]
TYPES = ["i8", "f64"]
CONTENTS = {  # for tensors of floats, and of integers
    True: [(math.nan, "f32"), (-math.inf, "f32"), (3e38, "f32")],
    False: [(-1, "i32"), (-(2**31), "i32"), (2**31 - 1, "i32"), (2**32, "i64"), (-(2**63), "i64"), (0.5, "f32")],
}
SECONDS = 60  # for one call
ROOM = 3 << 30  # of address space, beyond what the child starts with
AFFORDABLE = 1 << 22  # elements. More would be sound, only slow.


def sound_calls(names):
    """For each op, the arguments of a few small calls that between them give each parameter."""
    codes, found = {inspect.unwrap(OPS[name]).__code__: name for name in names}, defaultdict(list)

    def spy(frame, event, _):
        if event == "call" and (name := codes.get(frame.f_code)):
            found[name].append({each: frame.f_locals[each] for each in inspect.signature(OPS[name]).parameters})

    for case in conformance.select():
        if case.op.lower() in names and not case.raises and all(0 < math.prod(x.shape) < 20_000 for x in case.inputs):
            tensors = [each.make(np.random.default_rng(0), None, False)[0] for each in case.inputs]
            sys.setprofile(spy)
            try:
                case.run(*tensors, **case.options)
            finally:
                sys.setprofile(None)
    x = gg.tensor(np.ones((2, 32), np.float32))
    found["argmax"] = [{"x": x, "axis": axis, "keepdims": False} for axis in (..., 0)]
    found["tensor"] = [{"array": [[1.0] * 32], "dtype": "q8_0", "device": None}]
    found["from_bytes"] = [{"raw": x.tobytes(), "dtype": "f32", "shape": (2, 32), "device": None}]
    return {name: _few(found[name]) for name in names}


def _few(calls):
    def traits(call):
        return {(name, value if isinstance(value, str | bool) else type(value)) for name, value in call.items()}

    def cost(call):
        tensors = [x for x in call.values() if isinstance(x, gg.Tensor)]
        return any(x._ref.node.traced for x in tensors), sum((x.dtype != "f32") + x.shape.count(1) for x in tensors)

    kept, seen = [], set()
    for call in sorted(calls, key=cost):
        if not cost(call)[0] and traits(call) - seen:
            kept.append((call, {name for name, _ in traits(call) - seen}))
            seen |= traits(call)
    return kept[:3]


def axes_of(x, size):
    return [axis for axis in range(x.ndim) if x.shape[axis] == size]


def resized(x, axes, size):
    strides = [0 if axis in axes else stride for axis, stride in enumerate(x._ref.view.of(x.shape).strides)]
    return gg.view(x, [size if axis in axes else own for axis, own in enumerate(x.shape)], strides)


def changes(call, fresh):
    """A description of each change, and what makes the changed arguments."""
    tensors = {name: x for name, x in call.items() if isinstance(x, gg.Tensor)}

    def put(name, make, *args):
        return lambda: {name: make(*args)}

    for name, own in call.items():
        if name not in fresh or (name in ("tensors", "shape") and "fn" in call):  # the function would be what fails
            continue
        values = [*WRONG, 3, 0.5] if name in tensors else [*INTEGERS, *FLOATS, *WRONG, *LONG, gg.tensor([1, 2])]
        for n, value in enumerate(values):
            yield f"{name}={_shown(value)}", put(name, values.__getitem__, n)
            if isinstance(own, list | tuple) and own:
                yield f"{name}[-1]={_shown(value)}", put(name, list, [*own[:-1], value])
                yield f"{name}[0]={_shown(value)}", put(name, list, [value, *own[1:]])
        if name not in tensors:
            continue
        yield f"{name} of no axes", put(name, own.__getitem__, (0,) * own.ndim)
        yield f"{name} of six axes", put(name, own.reshape, (1,) * (6 - own.ndim) + own.shape)
        for dtype in TYPES:
            yield f"{name} in {dtype}", put(name, _like, own, 1, dtype)
        for number, dtype in CONTENTS[ops.core.define.element_type(own).is_float]:
            yield f"{name} all {number}", put(name, _like, own, number, dtype)
        for axis in range(own.ndim):
            yield f"{name} one fewer", put(name, resized, own, [axis], own.shape[axis] - 1)
            for size in SIZES:
                yield f"{name}.shape[{axis}]={size}", put(name, resized, own, [axis], size)

    def everywhere(old, size):
        return {name: resized(x, axes_of(x, old), size) for name, x in tensors.items()}

    if len(tensors) > 1:
        for old in sorted({size for x in tensors.values() for size in x.shape}):
            for size in SIZES:
                yield f"each size {old} made {size}", partial(everywhere, old, size)


def varying(op, call, picked, size):
    """Compiles the op for a varying size on the picked axes, and runs it with that size."""
    names = list(picked)
    dynamic = {n: dict.fromkeys(picked[name], gg.dim("n", 64)) for n, name in enumerate(names)}
    compiled = gg.compile(lambda *xs: called(op, call | dict(zip(names, xs, strict=True))), dynamic=dynamic)
    return compiled(*(resized(call[name], picked[name], size) for name in names))


def variations(op, call):
    """A size that is fixed is checked when the op is called, and one that varies only by its kernel."""
    tensors = {name: x for name, x in call.items() if isinstance(x, gg.Tensor)}
    choices = [{name: [axis]} for name, x in tensors.items() for axis in range(x.ndim)]
    for old in sorted({size for x in tensors.values() for size in x.shape}):
        picked = {name: axes_of(x, old) for name, x in tensors.items() if old in x.shape}
        choices += [picked] * (picked not in choices)
    for picked in choices:
        for size in (0, 1, 64):
            yield f"{picked} varying, and {size}", partial(varying, op, call, picked, size)


def _like(x, number, dtype):
    return gg.tensor(np.full(x.shape, number), dtype)


def _shown(value):
    return f"~2**{value.bit_length()}" if type(value) is int and value > 2**64 else repr(value)[:30].replace("\n", "")


def called(op, arguments):
    if op not in (gg.custom, gg.map_custom):
        return op(**arguments)
    fixed, rest = [arguments[name] for name in ("fn", "shape") if name in arguments], arguments["tensors"]
    options = {name: each for name, each in arguments.items() if name not in ("fn", "shape", "tensors")}
    return op(*fixed, *rest, **options)


def changed(op, call, change, with_gradient):
    arguments = call | change()
    results = called(op, arguments)
    yield from results if isinstance(results, tuple) else [results]
    if with_gradient and isinstance(results, gg.Tensor):
        floats = [x for x in arguments.values() if isinstance(x, gg.Tensor) and x.dtype == "f32"]
        yield from gg.grad(gg.sum(results), floats)


def attempts(op, call, fresh):
    for description, change in changes(call, fresh):
        yield description, partial(changed, op, call, change, "shape[" in description)
    yield from variations(op, call)


def attempt(make):
    try:
        results = make()
        for result in [results] if isinstance(results, gg.Tensor) else results:
            _read(result)
    except gg.Error:
        pass


def _read(x):
    nodes = ancestry([x._ref.node])
    largest = max(x.size, *(math.prod(each.shape) for node in nodes for each in (node, *(r.view for r in node.inputs))))
    if largest < AFFORDABLE or largest > MAX_VISITED or x.size > ROOM:
        x.tobytes()


def child(names, share, first):
    """Prints each call before it makes it, so that the parent knows which one was the last."""
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", r"gg\.\w+ with no axis works on each row")
    registry._opened[DeviceSpec("cpu")] = Fenced()
    gg.neg(gg.tensor([1.0])).numpy()
    with open("/proc/self/statm") as sizes:
        resource.setrlimit(resource.RLIMIT_AS, (int(sizes.read().split()[0]) * resource.getpagesize() + ROOM,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    number = 0
    for name, calls in sound_calls(names).items():
        assert calls, f"no conformance case calls {name}"
        rng = random.Random(name)
        for call, fresh in calls:
            shapes = " ".join(f"{key}{list(x.shape)}" for key, x in call.items() if isinstance(x, gg.Tensor))
            for description, make in attempts(OPS[name], call, fresh):
                number += 1
                if rng.random() < share and number > first:
                    print("CALL", number, f"{name}({shapes}) with {description}", flush=True)
                    faulthandler.dump_traceback_later(SECONDS, exit=True)
                    try:
                        attempt(make)
                    except Exception as error:
                        place = [each for each in traceback.extract_tb(error.__traceback__) if "ggjit" in each.filename]
                        where = f"{place[-1].filename.rpartition('ggjit/')[2]}:{place[-1].lineno}" if place else ""
                        print("FAULT", where, type(error).__name__, str(error)[:80].replace("\n", " "), flush=True)


def faults(names, share=1.0, report=lambda fault: None):
    """How many calls were made, and what went wrong in them."""
    found, count, first = [], 0, 0
    while True:
        code = f"from support.extremes import child; child({list(names)!r}, {share}, {first})"
        command, call = [sys.executable, "-c", code], None
        with subprocess.Popen(command, cwd=__file__.rpartition("support")[0], stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                if line.startswith("CALL"):
                    count, (_, first, call) = count + 1, line.strip().split(" ", 2)
                else:
                    found.append(f"{line.strip()} <- {call}")
                    report(found[-1])
        if not run.returncode:
            return count, found
        assert call, "the child died before its first call"
        found.append(f"DIED {run.returncode} <- {call}")
        report(found[-1])


if __name__ == "__main__":
    count, found = faults(sys.argv[1:] or OPS, report=partial(print, flush=True))
    print(count, "calls,", len(found), "faults")
    sys.exit(bool(found))
