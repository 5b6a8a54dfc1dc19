"""ggml's types in plain NumPy. This shares no code with the kernels' decoders, which it is the reference for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SCALARS: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f64": np.dtype(np.float64),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
}


@dataclass(frozen=True)
class Format:
    block: int
    record: np.dtype[Any]
    values: Callable[[Array], Array]  # (n,) records to (n, block) in float64
    reach: int  # the largest multiple of its f16 scale that an element can be

    def decode(self, raw: bytes, shape: tuple[int, ...]) -> Array:
        return self.values(np.frombuffer(raw, self.record)).astype(np.float32).reshape(shape)

    def random(self, rng: np.random.Generator, count: int) -> bytes:
        """`count` elements with any codes at all, under scales of either sign that keep them near 1."""
        records = np.frombuffer(rng.bytes(count // self.block * self.record.itemsize), self.record).copy()
        for name in self.record.names or ():
            if self.record[name].base == np.float16:
                size = rng.uniform(0.5, 2, records[name].shape) * rng.choice([-1, 1], records[name].shape)
                records[name] = size / self.reach if name == "d" else size
        return records.tobytes()


def _nibbles(packed: Array) -> Array:
    return np.concatenate([packed & 15, packed >> 4], -1).astype(np.float64)


def _q6_k(records: Array) -> Array:
    low = _nibbles(records["low"])  # (n, 2, 128)
    high = np.concatenate([records["high"] >> shift & 3 for shift in (0, 2, 4, 6)], -1)
    codes = (low + 16 * high - 32).reshape(-1, 16, 16)
    steps = records["d"].astype(np.float64) * records["scales"]
    values: Array = (steps[..., None] * codes).reshape(-1, 256)
    return values


_D, _NIBBLES = ("d", "<f2", (1,)), ("qs", "u1", (16,))
_Q6_K = [("low", "u1", (2, 64)), ("high", "u1", (2, 32)), ("scales", "i1", (16,)), _D]

BLOCKS = {
    "q4_0": Format(32, np.dtype([_D, _NIBBLES]), lambda r: r["d"] * (_nibbles(r["qs"]) - 8), 8),
    "q4_1": Format(32, np.dtype([_D, ("m", "<f2", (1,)), _NIBBLES]), lambda r: r["d"] * _nibbles(r["qs"]) + r["m"], 15),
    "q8_0": Format(32, np.dtype([_D, ("qs", "i1", (32,))]), lambda r: r["d"] * r["qs"].astype(np.float64), 128),
    "q6_k": Format(256, np.dtype(_Q6_K), _q6_k, 32 * 128),
}


def block_of(dtype: str) -> int:
    return BLOCKS[dtype].block if dtype in BLOCKS else 1


def is_float(dtype: str) -> bool:
    return not dtype.startswith(("i8", "i16", "i32", "i64"))


def rounded(values: Array, dtype: str) -> Array:
    """The nearest numbers of a scalar float type, in float64."""
    return values.astype(SCALARS[dtype]).astype(np.float64)
