"""Reads LoRA adapters from GGUF files, and matches their tensors to the matrices of a model."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.dtypes import BlockFormat
from ggjit.errors import DTypeError, FormatError, RangeError, ShapeError, UnsupportedError, quoted
from ggjit.gguf import GGUF
from ggjit.ops import Tensor
from ggjit.weights.mapping import OUTPUT, TABLE

Location = str | os.PathLike[str]

MAX_RANK = 1 << 13
_HALVES = (".lora_a", ".lora_b")
_LARGEST = float(np.finfo(np.float32).max)
_ADVICE = "it may have been made for another model"


@dataclass(frozen=True)
class LoraPair:
    """Adds `gain * b @ a` at its adapter's scale. A stack has an axis before these two, on which either may be 1."""

    a: NDArray[Any]  # (rank, columns)
    b: NDArray[Any]  # (rows, rank)
    gain: float
    origin: Path
    adapter: int = 0  # its adapter's number among the model's, which `LoraSet` fills in

    def transposed(self) -> LoraPair:
        return replace(self, a=self.b.swapaxes(-1, -2), b=self.a.swapaxes(-1, -2))

    def rows(self, start: int, count: int) -> LoraPair:
        return replace(self, b=self.b[..., start : start + count, :])

    def padded(self, start: int, total: int) -> LoraPair:
        """The pair padded to a matrix of `total` rows, in which its own rows begin at `start`."""
        b = np.zeros((*self.b.shape[:-2], total, self.b.shape[-1]), self.b.dtype)
        b[..., start : start + self.b.shape[-2], :] = self.b
        return replace(self, b=b)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter or a control vector. A request gives each a scale."""

    path: Path
    source: str  # the path as it was given
    name: str
    architecture: object  # None for a control vector, whose file does not say
    scale: float  # for requests that choose none
    pairs: Mapping[str, LoraPair] = field(default_factory=dict)  # by the name of the model's tensor
    norms: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # whole weights, in place of the model's
    directions: Mapping[int, NDArray[Any]] = field(default_factory=dict)  # added to the output of these layers
    follows_tie: bool = True  # whether a pair for a tied token table changes the output too; in peft it does not
    changes_tower: bool = False  # whether it has pairs for the image encoder too, which are left out


def is_finite(value: Any) -> bool:
    number = value.item() if isinstance(value, np.generic) else value
    return isinstance(number, int | float) and not isinstance(number, bool) and abs(number) <= _LARGEST


def read_lora(path: Path, source: str, name: str, scale: float) -> Adapter:
    file = GGUF(path)
    alpha = _alpha(file)
    pairs, norms = {}, {}
    for key in file.tensors:
        if key.endswith("_norm.weight"):
            norms[key] = finite_values(file.tensors[key], key, path)
        elif not key.endswith(_HALVES):
            raise UnsupportedError(f"{quoted(path)} has the tensor {quoted(key)}, which is no lora_a, lora_b or norm")
        elif (target := key.rpartition(".")[0]) not in pairs:
            a, b = _a_and_b(file, target)
            gain = alpha / b.shape[-1] if alpha else 1.0
            if not is_finite(scale * gain):
                raise RangeError(f"the scale of {quoted(path)} times its alpha, {alpha:g}, is too large for f32")
            pairs[target] = LoraPair(a, b, gain, path)
    if not pairs and not norms:
        raise FormatError(f"the adapter {quoted(path)} has no tensors")
    return Adapter(path, source, name, file.metadata.get("general.architecture"), scale, pairs, norms)


def _alpha(file: GGUF) -> float:
    """Checks that the file is a plain LoRA, and returns its alpha. 0 means that the scale is not divided by rank."""
    metadata, path = file.metadata, quoted(file.path)
    if (role := metadata.get("general.type", "model")) != "adapter":
        raise FormatError(f"{path} is not a LoRA adapter: its general.type is {role!r:.40}, not 'adapter'")
    if (kind := metadata.get("adapter.type", "lora")) != "lora":
        raise UnsupportedError(f"{path} is an adapter of type {kind!r:.40}, and ggjit applies only 'lora'")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise UnsupportedError(f"{path} is an activated LoRA, which applies only after certain tokens; ggjit lacks it")
    if not is_finite(alpha := metadata.get("adapter.lora.alpha", 0.0)):
        raise FormatError(f"adapter.lora.alpha in {path} is {alpha!r:.40}, but must be a finite number")
    return float(alpha)


def _a_and_b(file: GGUF, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if missing := [name + half for half in _HALVES if name + half not in file.tensors]:
        raise FormatError(f"the adapter {quoted(file.path)} has half a pair: it lacks the tensor {quoted(missing[0])}")
    a, b = (finite_values(file.tensors[name + half], name + half, file.path) for half in _HALVES)
    if name == TABLE:  # stored as (vocab, rank) and (width, rank), so that a token's row can be looked up
        a, b = b.T, a
    if not (2 <= a.ndim <= 3 and 2 <= b.ndim <= 3 and a.size and b.size and a.shape[-2] == b.shape[-1]):
        shapes = " and ".join(str(file.tensors[name + half].shape) for half in _HALVES)
        raise ShapeError(f"the halves of {quoted(name)} in {quoted(file.path)} have shapes {shapes}, of no one rank")
    if (rank := b.shape[-1]) > MAX_RANK:
        raise UnsupportedError(f"{quoted(name)} in {quoted(file.path)} has rank {rank:,}; the limit is {MAX_RANK:,}")
    return a, b


def finite_values(stored: Tensor, name: str, path: Path) -> NDArray[Any]:
    """A tensor as an array: in 16 bits if the file has it so, and else in f32."""
    if not isinstance(stored.dtype, BlockFormat) and stored.dtype.name not in ("f16", "bf16", "f32", "f64"):
        raise DTypeError(f"the tensor {quoted(name)} in {quoted(path)} holds {stored.dtype}, which are not weights")
    values = (stored.astype("f32") if stored.dtype.name == "f64" else stored).numpy()
    if not np.isfinite(values).all():
        raise RangeError(f"the tensor {quoted(name)} in {quoted(path)} holds a NaN or an infinity")
    return values


class LoraSet:
    """All the adapters of one model. Each block takes its pairs as it loads, and any left over are an error."""

    def __init__(self, adapters: Iterable[Adapter], architecture: str, tied: bool) -> None:
        self._pairs: dict[str, list[LoraPair]] = defaultdict(list)
        self._norms: dict[str, dict[int, Adapter]] = defaultdict(dict)
        self._tied_pairs: list[LoraPair] = []
        for number, adapter in enumerate(adapters):
            if adapter.architecture != architecture and not adapter.directions:
                raise FormatError(
                    f"the adapter {quoted(adapter.path)} is for the architecture {adapter.architecture!r:.80}, "
                    f"but the model's is {architecture!r}"
                )
            for name, pair in adapter.pairs.items():
                self._pairs[name].append(replace(pair, adapter=number))
            for name in adapter.norms:
                self._norms[name][number] = adapter
            if tied and adapter.follows_tie and TABLE in adapter.pairs and OUTPUT not in adapter.pairs:
                self._tied_pairs.append(self._pairs[TABLE][-1])

    def take(self, name: str, *shape: int) -> list[LoraPair]:
        """The pairs for the matrix, or stack of matrices, whose weight has this name and shape."""
        pairs = self._pairs.pop(f"{name}.weight", [])
        for pair in pairs:
            stacks = {pair.a.shape[:-2], pair.b.shape[:-2]}
            if (pair.b.shape[-2], pair.a.shape[-1]) != shape[-2:] or not stacks <= {shape[:-2], (1,) * len(shape[:-2])}:
                raise ShapeError(
                    f"the adapter {quoted(pair.origin)} changes '{name}.weight' by a product of {pair.b.shape} and "
                    f"{pair.a.shape}, but the model's tensor has shape {shape}; {_ADVICE}"
                )
        return pairs

    def take_stacked(self, rows: Mapping[str, int], columns: int, *stack: int) -> list[LoraPair]:
        """`take` for matrices whose rows follow one another in one tensor."""
        pairs, start, total = list[LoraPair](), 0, sum(rows.values())
        for name, count in rows.items():
            pairs += [pair.padded(start, total) for pair in self.take(name, *stack, count, columns)]
            start += count
        return pairs

    def take_output(self, vocab: int, width: int) -> list[LoraPair]:
        """A tied table is the output matrix too, unless its adapter has a pair for that. Take the table's first."""
        return self.take("output", vocab, width) + self._tied_pairs

    def regroup(self, whole: str, rows: Mapping[str, int], columns: int, *stack: int, fused: bool) -> None:
        """Joins or splits pairs to match the model, since only one of model and adapter may have fused matrices."""
        if fused:
            moved = {whole: self.take_stacked(rows, columns, *stack)}
        else:
            pairs, moved, start = self.take(whole, *stack, sum(rows.values()), columns), {}, 0
            for name, count in rows.items():
                moved[name], start = [pair.rows(start, count) for pair in pairs], start + count
        for name, pairs in moved.items():
            if pairs:
                self._pairs[f"{name}.weight"] += pairs

    def take_norm(self, name: str, weight: Tensor) -> dict[int, NDArray[Any]]:
        """What takes a norm's weight to each adapter's own, by the adapter's number."""
        changes = {}
        for number, adapter in self._norms.pop(name, {}).items():
            if (own := adapter.norms[name]).shape != weight.shape:
                raise ShapeError(
                    f"the adapter {quoted(adapter.path)} has {name!r} in shape {own.shape}, "
                    f"but the model's tensor has shape {weight.shape}; {_ADVICE}"
                )
            changes[number] = own.astype(np.float64) - weight.numpy().astype(np.float64)
        return changes

    def check_all_taken(self, tensors: Mapping[str, Tensor]) -> None:
        left = [(name, pairs[0].origin) for name, pairs in self._pairs.items()]
        for name, path in left + [(name, each.path) for name, own in self._norms.items() for each in own.values()]:
            if name in tensors:
                raise UnsupportedError(f"the adapter {quoted(path)} changes {quoted(name)}, which ggjit cannot adapt")
            raise FormatError(f"the adapter {quoted(path)} changes {quoted(name)}, which the model lacks; {_ADVICE}")
