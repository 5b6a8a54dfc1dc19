"""Finding and replacing the tensors inside the lists, tuples, dicts and dataclasses that `compile` and `grad` take."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, DTypeError
from ggjit.graph import Dim
from ggjit.ops.core.scalar_arguments import is_number
from ggjit.ops.core.tensor import Tensor

MAX_DEPTH = 64


def map_leaves(tree: Any, change: Callable[..., Any], depth: int = 0, others: Sequence[Any] = ()) -> Any:
    """A tree of the same containers, with `change` applied to everything else and to its counterparts in `others`."""
    _check_depth(depth)
    members = _children(tree)
    if members is None:
        return change(tree, *others)
    theirs = [_children(other) or {} for other in others]
    if any(each.keys() != members.keys() for each in theirs):
        raise ArgumentError(f"the trees differ: one has the keys {list(members)!r:.200}, and another does not")
    items = [map_leaves(item, change, depth + 1, [each[key] for each in theirs]) for key, item in members.items()]
    if isinstance(tree, list | tuple):
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    # A copy keeps the class, and runs no constructor that would expect real values.
    rebuilt, assign = copy.copy(tree), type(tree).__setitem__ if isinstance(tree, dict) else object.__setattr__
    for key, item in zip(members, items, strict=True):
        assign(rebuilt, key, item)
    return rebuilt


def tree_map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Nested lists, tuples, dicts and dataclasses like `tree`, of `fn(leaf, *its counterparts)`. None stays None."""
    if not callable(fn):
        raise DTypeError(f"tree_map takes a function first, not {type(fn).__name__}")
    return map_leaves(tree, lambda leaf, *rest: None if leaf is None else fn(leaf, *rest), others=others)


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
        raise ArgumentError(f"lists and dicts of tensors may be nested {MAX_DEPTH} deep; flatten them")


def _children(tree: Any) -> dict[Any, Any] | None:
    return dict(enumerate(tree)) if isinstance(tree, list | tuple) else _members(tree)


def _members(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, dict):
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | DType | Dim):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None
