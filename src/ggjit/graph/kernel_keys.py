"""Cache keys for kernels, so that a warm start finds a compiled kernel without tracing it.

A kernel is determined by ggjit's source and its *spec*: the template, its arguments and the device's capabilities. The
cache maps those to the few facts that a launch needs, among them the digest under which the compiled code is stored.
A spec that holds anything but plain data and ggjit's own functions has no key, and is always traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import importlib.util
import json
import sys
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from ggjit import dtypes
from ggjit.kernels.core.sources import Formula
from ggjit.lang import Kernel
from ggjit.lang.ir import Node, Op
from ggjit.system import kernel_cache as disk
from ggjit.system import source_version

MAX_PARTS = 20_000  # values in a spec: serializing more would take as long as tracing the kernel


class CachedKernel(Kernel):
    """A kernel that is traced only if its IR is asked for: to show it, or because its compiled code is gone."""

    def __init__(self, facts: dict[str, Any], trace: Callable[[], Kernel]) -> None:
        self.__dict__.update(facts, tasks=_from_json(facts["tasks"]), _trace=trace)

    @cached_property
    def traced(self) -> Kernel:
        kernel: Kernel = self.__dict__["_trace"]()
        return kernel

    def __getattr__(self, name: str) -> Any:
        """A field that is not among the facts comes from the traced kernel."""
        if name not in self.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.traced, name)


def cached_kernel(spec: tuple[Any, ...], trace: Callable[[], Kernel]) -> Kernel:
    """What `trace` returns. `spec` must hold everything that it depends on."""
    key = key_of(spec)
    if key and (stored := disk.fetch(key)):
        return CachedKernel(json.loads(stored), trace)
    kernel = trace()
    if key and _is_as_imported(len(sys.modules)):
        facts = {name: getattr(kernel, name) for name in ("name", "workgroup", "digest", "buffer_count")}
        disk.store(key, json.dumps(facts | {"tasks": _to_json(kernel.tasks)}).encode())
    return kernel


@lru_cache(1)
def _is_as_imported(modules: int) -> bool:
    """Asked again after any import, which may have read a file that has changed. It takes milliseconds."""
    return source_version.is_as_imported()


def key_of(spec: tuple[Any, ...]) -> str | None:
    if source := _source():
        with contextlib.suppress(_NoKeyError, RecursionError):
            words: list[str] = []
            _serialize(spec, words)
            return f"spec {source} {' '.join(words)}"
    return None


@cache
def _source() -> str | None:
    """Identifies all the code that tracing runs. NumPy works out some constants, and `gguf` has the codebooks."""
    try:
        codebooks = importlib.util.find_spec("gguf")
        tables = Path(codebooks.origin).with_name("quants.py").read_bytes() if codebooks and codebooks.origin else b""
        parts = [
            source_version.digest(source_version.PACKAGE),
            hashlib.sha256(tables).hexdigest(),
            np.__version__,
            sys.version,
        ]
    except (OSError, ValueError):
        return None
    return " ".join(parts) if source_version.is_as_imported() else None


class _NoKeyError(Exception):
    """A value, such as a user's function, whose effect on a kernel no key can describe."""


def _serialize(thing: Any, words: list[str]) -> None:
    """Appends words that identify `thing` unambiguously. Types are matched exactly, as a subclass may be a user's."""
    kind = type(thing)
    if thing is None or thing is ... or kind in (int, bool, str, bytes, range):
        words.append(repr(thing))
    elif kind is float:
        words.append(f"float:{np.float64(thing).tobytes().hex()}")  # repr would lose the sign of a NaN
    elif isinstance(thing, dtypes.DType) and any(thing is each for each in (*dtypes.ALL, dtypes.BOOL)):
        words.append(f"dtype:{thing.name}")
    elif kind is frozenset and all(type(each) in (int, str) or type(each) is Op for each in thing):
        words.append(repr(sorted(map(repr, thing))))
    elif kind is BuiltinFunctionType and thing.__module__ == "_operator":
        words.append(f"operator:{thing.__name__}")
    elif len(words) > MAX_PARTS:
        raise _NoKeyError
    else:
        members = _members(thing)
        words.append(f"{kind.__module__}.{kind.__qualname__}:{len(members)}")
        for member in members:
            _serialize(member, words)


def _members(thing: Any) -> tuple[Any, ...]:
    kind = type(thing)
    if kind in (tuple, list):
        return tuple(thing)
    if kind is slice:  # a constant in code since Python 3.14
        return thing.start, thing.stop, thing.step
    if kind is dict:
        return tuple(thing.items())
    if kind is FunctionType and _is_ours(thing.__globals__.get("__name__")):
        try:
            captured = [cell.cell_contents for cell in thing.__closure__ or ()]
        except ValueError:  # a variable that has no value
            raise _NoKeyError from None
        return thing.__globals__["__name__"], thing.__code__, thing.__defaults__, thing.__kwdefaults__, *captured
    if kind is CodeType:  # two lambdas can share a name and a line
        return thing.co_qualname, thing.co_firstlineno, thing.co_code, thing.co_names, thing.co_consts
    if kind is partial:
        return thing.func, thing.args, thing.keywords
    if kind is MethodType:
        return thing.__func__, thing.__self__
    if _is_ours(kind.__module__) and "<locals>" not in kind.__qualname__:
        if isinstance(thing, enum.Enum):
            return (thing.value,)
        if isinstance(thing, tuple):
            return tuple(thing)
        if "__dataclass_params__" in vars(kind) and kind.__dataclass_params__.frozen:
            derived = "key" if kind is Formula else None
            return tuple(getattr(thing, field.name) for field in dataclasses.fields(thing) if field.name != derived)
    raise _NoKeyError


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.startswith("ggjit.")


def _to_json(node: Node) -> list[Any]:
    """A count of tasks as JSON. `fold.evaluate` needs no types."""
    return [node.op.value, node.attr, *map(_to_json, node.args)]


def _from_json(listed: list[Any]) -> Node:
    op, attr, *args = listed
    return Node(Op(op), None, tuple(map(_from_json, args)), attr)
