"""A case's operands: the same numbers, behind the same view, as a tensor and as an array."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ggjit import ops
from ggjit.backends import Device
from ggjit.conformance.formats import BLOCKS, SCALARS, Array, block_of, is_float
from ggjit.ops import Tensor

Shape: TypeAlias = tuple[int, ...]
Fill: TypeAlias = Callable[[np.random.Generator, Shape], Array]
# "sliced" and "upside down" keep a format's blocks whole, and "cut" does not.
View: TypeAlias = Literal[
    "", "sliced", "cut", "upside down", "reversed", "stepped", "transposed", "broadcast", "reshaped"
]

ODD = (3, 37)  # a shape that fills no vector


def normal(deviation: float = 1.0) -> Fill:
    return lambda rng, shape: rng.normal(0, deviation, shape)


def uniform(lowest: float, highest: float) -> Fill:
    return lambda rng, shape: rng.uniform(lowest, highest, shape)


def integers(lowest: int, highest: int) -> Fill:
    return lambda rng, shape: rng.integers(lowest, highest, shape, endpoint=True)


def cycled(values: Any) -> Fill:
    return lambda _, shape: np.resize(np.asarray(values), shape)


def eighths(block: int) -> Fill:
    """Numbers that q8_0 holds exactly."""

    def fill(rng: np.random.Generator, shape: Shape) -> Array:
        codes = rng.integers(-127, 128, shape)
        codes[..., ::block] = 127
        return codes / 8

    return fill


@dataclass(frozen=True)
class Input:
    """`shape` is what the op sees. With no `fill` it holds small numbers, or any bits if the op only moves them."""

    shape: Shape
    dtype: str = "f32"
    view: View = ""
    fill: Fill | None = None
    is_index: bool = False

    def __str__(self) -> str:
        return f"{self.view} {self.dtype}{list(self.shape)}".strip()

    def make(self, rng: np.random.Generator, device: Device, any_bits: bool) -> tuple[Tensor, Array]:
        shape, look = self._storage()
        if self.dtype in BLOCKS:
            raw = BLOCKS[self.dtype].random(rng, math.prod(shape))
            array = BLOCKS[self.dtype].decode(raw, shape)
        else:
            kind = SCALARS[self.dtype]
            if any_bits and self.fill is None:
                array = np.frombuffer(rng.bytes(math.prod(shape) * kind.itemsize), kind).reshape(shape)
            else:
                fill = self.fill or (normal() if is_float(self.dtype) else integers(-100, 100))
                array = np.asarray(fill(rng, shape)).astype(kind)
            raw = array.tobytes()
        return look(ops.from_bytes(raw, self.dtype, shape, device)), look(array)

    def _storage(self) -> tuple[Shape, Callable[[Any], Any]]:
        """The shape to store, and the view that makes `shape` of it."""
        if not self.view:
            return self.shape, lambda x: x
        (*outer, last), block = self.shape, block_of(self.dtype)
        match self.view:
            case "sliced" | "cut":
                skip = block if self.view == "sliced" else 3
                key = (*(slice(1, 1 + size) for size in outer), slice(skip, skip + last))
                return (*(size + 2 for size in outer), ((skip + last) // block + 1) * block), lambda x: x[key]
            case "upside down":
                return self.shape, lambda x: x[::-1]
            case "reversed":
                return self.shape, lambda x: x[(slice(None, None, -1),) * x.ndim]
            case "stepped":
                return (*outer, 3 * last), lambda x: x[..., 1::3]
            case "transposed":
                return self.shape[::-1], lambda x: x.T
            case "broadcast":
                return (*outer, 1), self._broadcast
            case "reshaped":
                return (self.shape[0], math.prod(self.shape[1:])), lambda x: x.reshape(self.shape)

    def _broadcast(self, x: Any) -> Any:
        return ops.core.define.broadcast_to(x, self.shape) if isinstance(x, Tensor) else np.broadcast_to(x, self.shape)


def indices(values: Any, dtype: str = "i32", view: View = "") -> Input:
    return Input(np.shape(values), dtype, view, cycled(values), is_index=True)
