"""Puts a PEFT adapter's matrices under GGUF's names and layouts, by the rules that map its model's checkpoint.

A rule's transform is written for whole matrices. Run on row and column numbers instead, it tells where each row and
column goes, and that is all that a low-rank pair needs.
"""

from __future__ import annotations

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import ops
from ggjit.dtypes import BlockFormat
from ggjit.errors import Error, FormatError, RangeError, ShapeError, UnsupportedError, quoted
from ggjit.ops import Tensor
from ggjit.ops.core.define import broadcast_to
from ggjit.weights.checkpoint import CONFIG, ModelFile
from ggjit.weights.lora import MAX_RANK, Adapter, LoraPair, is_finite
from ggjit.weights.mapping import OUTPUT, TABLE, CheckpointMapping, TensorRule, stacked
from ggjit.weights.mmproj import towers
from ggjit.weights.peft import PeftAdapter
from ggjit.weights.peft_base import base_mappings, is_checkpoint

Factors = tuple[NDArray[Any], NDArray[Any]]  # whose product is the change to a checkpoint's tensor, as that is stored
Shapes = tuple[tuple[int, ...], ...]
COMPARED_ROWS = 1 << 12  # at a time


def map_peft(peft: PeftAdapter, file: ModelFile) -> Adapter:
    errors = []
    for mapping in base_mappings(peft, file):
        try:
            pairs, kind = _pairs(peft, mapping(), file), file.metadata["general.architecture"]
            adapter = Adapter(peft.path, peft.source, peft.name, kind, peft.scale, pairs, follows_tie=False)
            roots = {root for tower in towers() for root in tower.roots}
            return replace(adapter, changes_tower=any(roots.intersection(each.split(".")) for each in peft.halves))
        except Error as error:
            errors.append(error)
    if is_checkpoint(file):
        raise errors[0]
    remedy = f"If it is for this model, put the {CONFIG} of the model's checkpoint in the adapter's folder"
    raise type(errors[0])(f"{errors[0]}. {remedy}") from None


def _pairs(peft: PeftAdapter, mapping: CheckpointMapping, file: ModelFile) -> dict[str, LoraPair]:
    matrices = [each for each in mapping.weights if len(each.shape) > 1 and not each.mxfp4]
    rules = {(each.name, each.sources): each for each in reversed(matrices)}  # of alternatives, the first
    by_source = {source: rule for rule in rules.values() for source in rule.sources}
    tensors: dict[str, list[str]] = defaultdict(list)  # of each module
    for source in by_source:
        tensors[source.rpartition(".")[0].removeprefix("model.")].append(source)

    def sources(module: str) -> list[str]:
        """Each class that the model was wrapped in adds a prefix."""
        parts = module.replace(".base_layer", "").split(".")
        if found := next(filter(None, (tensors.get(".".join(parts[at:])) for at in range(len(parts)))), None):
            return found
        raise FormatError(
            f"the adapter {quoted(peft.path)} changes {quoted(module)}, which the model lacks; "
            "it may have been made for another model"
        )

    layouts, factors = functools.cache(_layout), dict[str, Factors]()
    for module in peft.halves:
        # Such as a vision tower, which changes nothing for text.
        if not any(fnmatch.fnmatchcase(f"{module}.weight", f"*{pattern}") for pattern in mapping.ignored):
            source, both = _factors(peft, module, {each: by_source[each] for each in sources(module)}, layouts)
            if factors.setdefault(source, both) is not both:
                raise FormatError(f"the adapter {quoted(peft.path)} has two pairs for {quoted(source)}")
    if not factors:
        raise UnsupportedError(f"the adapter {quoted(peft.path)} changes only parts of the model that ggjit never runs")
    for module, copy in peft.copies.items():
        _check_copy(peft, module, copy, by_source[sources(module)[0]].name, file.tensors)
    parts: dict[str, list[Factors]] = defaultdict(list)
    for rule in rules.values():
        if not factors.keys().isdisjoint(rule.sources):
            parts[rule.name] += _moved(rule, [factors.get(source) for source in rule.sources], layouts)
    return {
        name: LoraPair(np.concatenate([a for _, a in own], -2), np.concatenate([b for b, _ in own], -1), 1.0, peft.path)
        for name, own in parts.items()
    }


@dataclass(frozen=True)
class _Layout:
    """Where a GGUF tensor's rows and columns come from. The rows of all the sources are numbered in one run."""

    rows: NDArray[Any]  # (*stack, rows)
    columns: NDArray[Any]  # (*stack, columns)
    swapped: bool  # the sources' rows are the tensor's columns
    gains: NDArray[Any]  # that multiply the tensor's rows


Layouts = Callable[[Callable[..., Tensor] | None, Shapes], _Layout | None]


def _shapes(rule: TensorRule) -> Shapes:
    return tuple(map(rule.shape_of, rule.sources))


def _layout(transform: Callable[..., Tensor] | None, shapes: Shapes) -> _Layout | None:
    """None if the transform does more than move rows and columns, and scale rows."""
    starts = np.cumsum([0, *(np.prod(shape[:-1]) for shape in shapes)])
    rows = [np.arange(*starts[at : at + 2]).reshape(*shape[:-1], 1) for at, shape in enumerate(shapes)]
    if transform is None:
        return _Layout(rows[0][..., 0], np.indices((*shapes[0][:-2], shapes[0][-1]))[-1], False, np.ones(1, np.float32))

    def edges(numbers: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """The result's first and last columns, and its first and last rows. The whole is never computed."""
        x = transform(*(broadcast_to(ops.tensor(n + 1.0, "f32"), s) for n, s in zip(numbers, shapes, strict=True)))
        x = x[None] if x.ndim < 2 else x
        return [np.stack([each[..., 0].numpy(), each[..., -1].numpy()]) for each in (x, ops.transpose(x))]

    def numbers(probed: NDArray[Any], gains: NDArray[Any]) -> NDArray[Any] | None:
        whole = np.rint(exact := probed / gains)
        return whole[0].astype(int) - 1 if np.allclose(exact, whole[::-1], rtol=3e-7, atol=0) else None

    gains = edges([np.zeros(1)] * len(shapes))
    if not (np.array_equal(*gains[0]) and gains[0].all()):
        return None
    probes = rows, [np.arange(shape[-1]) for shape in shapes]
    of_rows, of_columns = (list(map(numbers, edges(each), gains)) for each in probes)
    for swapped, (row, column) in enumerate(zip(of_rows, of_columns[::-1], strict=True)):
        if row is not None and column is not None:
            return _Layout(row, column, bool(swapped), gains[0][0])
    return None


def _factors(peft: PeftAdapter, module: str, rules: Mapping[str, TensorRule], layouts: Layouts) -> tuple[str, Factors]:
    """Which of a module's tensors its pair changes, and how. A module of experts has several, told apart by shape."""
    (a, b), found = peft.halves[module], []
    for source, rule in rules.items():
        *stack, rows, columns = rule.shape_of(source)
        # A table is stored as (inputs, outputs), and so is a matrix that its rule only transposes.
        layout = None if rule.transform is stacked else layouts(rule.transform, _shapes(rule))
        flipped = module in peft.tables or bool(layout and layout.swapped and layout.rows.ndim == len(stack) + 1)
        count, sides = int(np.prod(stack)), (columns, rows) if flipped else (rows, columns)
        if (len(b), a.shape[1]) == sides and len(a) == b.shape[1] and not len(a) % count:
            found.append((source, stack, len(a) // count, flipped))
    if len(found) != 1:
        shapes = " or ".join(str(rule.shape_of(source)) for source, rule in rules.items())
        raise ShapeError(
            f"the adapter {quoted(peft.path)} changes {quoted(module)} by a product of {b.shape} and {a.shape}, "
            f"but the model has {shapes} there; it may have been made for another model"
        )
    ((source, stack, rank, flipped),) = found
    if rank > MAX_RANK:
        raise UnsupportedError(f"{quoted(module)} in {quoted(peft.path)} has rank {rank:,}; the limit is {MAX_RANK:,}")
    target = module.replace(".base_layer", "")
    parameter, listed = f"{target}.{source.rpartition('.')[2]}", peft.config.texts("target_parameters", 1 << 16)
    gain = peft.gain(parameter if stack or f".{parameter}".endswith(tuple(f".{x}" for x in listed)) else target, rank)
    if not is_finite(peft.scale * gain * float(np.abs(b).max())):
        raise RangeError(f"the scale of {quoted(peft.path)} times its alpha is too large for f32")
    b = b.astype(np.float32) * np.float32(gain)
    if stack:  # peft keeps the experts' halves in one matrix each: A by expert and then rank, and B the other way
        a, b = a.reshape(*stack, rank, -1), np.moveaxis(b.reshape(len(b), rank, *stack), (0, 1), (-2, -1))
    return source, (a.swapaxes(-1, -2), b.swapaxes(-1, -2)) if flipped else (b, a)


def _moved(rule: TensorRule, factors: Sequence[Factors | None], layouts: Layouts) -> list[Factors]:
    """The factors of the GGUF tensor's change, given those of each source that has one."""
    if rule.transform is stacked:  # whose probe would be as large as all the experts
        rank, (rows, columns) = max(len(each[1]) for each in factors if each), rule.shape
        left, right = (np.zeros((len(factors), *shape), np.float32) for shape in ((rows, rank), (rank, columns)))
        for number, each in enumerate(factors):
            if each:
                left[number, :, : len(each[1])], right[number, : len(each[1])] = each
        return [(left, right)]
    if (layout := layouts(rule.transform, _shapes(rule))) is None:
        raise UnsupportedError(f"the adapter changes {quoted(rule.sources[0])}, which ggjit cannot adapt")
    moved, start = [], 0
    for shape, each in zip(_shapes(rule), factors, strict=True):
        count, own = int(np.prod(shape[:-1])), layout.rows - start
        start += count
        if each:
            inside, own = (own >= 0) & (own < count), own.clip(0, count - 1)
            left = np.where(inside[..., None], each[0].reshape(count, -1)[own], each[0].dtype.type(0))
            right = each[1].reshape(-1, *each[1].shape[-2:])[own[..., 0] // shape[-2]]
            right = np.take_along_axis(right, layout.columns[..., None, :], -1)
            left, right = (right.swapaxes(-1, -2), left.swapaxes(-1, -2)) if layout.swapped else (left, right)
            moved.append((left * layout.gains[..., None], right))
    return moved


def _check_copy(peft: PeftAdapter, module: str, copy: Tensor, name: str, tensors: Mapping[str, Tensor]) -> None:
    """peft would put this in place of the model's matrix, so it must be the model's, but for rounding."""
    own = tensors.get(name, tensors.get(TABLE)) if name in (TABLE, OUTPUT) else None

    def is_near(own: Tensor, first: int) -> bool:
        ours, theirs = (each[first : first + COMPARED_ROWS].astype("f32").numpy() for each in (own, copy))
        share = 0.5 if isinstance(own.dtype, BlockFormat) else 0.01  # two bits a weight err by a third
        return bool((np.linalg.norm(ours - theirs, axis=1) <= share * np.linalg.norm(theirs, axis=1) + 1e-5).all())

    if own is None or own.shape != copy.shape or not all(is_near(own, at) for at in range(0, len(own), COMPARED_ROWS)):
        raise UnsupportedError(
            f"the adapter {quoted(peft.path)} replaces the whole of {quoted(module)}, which ggjit does not do; "
            "merge the adapter into its model with peft, and load that"
        )
