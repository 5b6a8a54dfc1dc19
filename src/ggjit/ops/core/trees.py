"""Finding and replacing the tensors inside the lists, tuples, dicts and dataclasses that a compiled function takes."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, DTypeError
from ggjit.graph import Dim
from ggjit.ops.core.scalar_arguments import is_number
from ggjit.ops.core.tensor import Tensor

MAX_DEPTH = 64


def map_leaves(tree: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A tree of the same containers, with `change` applied to everything else."""
    _check_depth(depth)
    if isinstance(tree, list | tuple):
        items = [map_leaves(item, change, depth + 1) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    members = _members(tree)
    if members is None:
        return change(tree)
    # A copy keeps the class, and runs no constructor that would expect real values.
    rebuilt, assign = copy.copy(tree), type(tree).__setitem__ if isinstance(tree, dict) else object.__setattr__
    for key, item in members.items():
        assign(rebuilt, key, map_leaves(item, change, depth + 1))
    return rebuilt


def flatten(tree: Any, tensors: list[Tensor], numbers: list[Any], depth: int = 0) -> Hashable:
    """Appends a tree's tensors and numbers, in the order of `map_leaves`, and returns a key for all the rest of it."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return ()
    _check_depth(depth)
    kind: Any = type(tree)
    if is_number(tree):
        numbers.append(tree)
        return (kind,)
    if isinstance(tree, list | tuple):
        return kind, *(flatten(item, tensors, numbers, depth + 1) for item in tree)
    if (members := _members(tree)) is not None:
        items = [flatten(item, tensors, numbers, depth + 1) for item in members.values()]
        keys: list[Any] = [(type(key), key) for key in members]
        return kind, *keys, *items
    if not isinstance(tree, Hashable):
        raise DTypeError(f"a compiled function takes tensors and constants, not {kind.__name__}; use gg.tensor")
    return kind, tree


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ArgumentError(f"a compiled function's arguments and results may be nested {MAX_DEPTH} deep; flatten them")


def _members(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, dict):
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | DType | Dim):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None
