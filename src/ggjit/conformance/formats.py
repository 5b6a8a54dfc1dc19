"""Reference decoders for ggml's types: the `gguf` package's, and NumPy for the four formats that it cannot decode."""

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
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
}


@dataclass(frozen=True)
class Format:
    block: int
    record: np.dtype[Any]
    values: Callable[[Array], Array]  # (n,) records to (n, block) floats
    reach: int  # the largest multiple of its f16 scale that an element can be
    tame: Callable[[Array], None] | None = None  # brings random scales that are not plain floats near 1

    def decode(self, raw: bytes, shape: tuple[int, ...]) -> Array:
        return self.values(np.frombuffer(raw, self.record)).astype(np.float32).reshape(shape)

    def random(self, rng: np.random.Generator, count: int) -> bytes:
        """`count` elements with any codes at all, under scales of either sign that keep them near 1."""
        records = np.frombuffer(rng.bytes(count // self.block * self.record.itemsize), self.record).copy()
        for name in self.record.names or ():
            if self.record[name].base.kind == "f":
                size = rng.uniform(0.5, 2, records[name].shape) * rng.choice([-1, 1], records[name].shape)
                records[name] = size / self.reach if name == "d" else size
        if self.tame:
            self.tame(records)
        return records.tobytes()


def _from_gguf(
    name: str, block: int, fields: list[Any], reach: int, tame: Callable[[Array], None] | None = None
) -> dict[str, Format]:
    def values(records: Array) -> Array:
        import gguf  # slow to import

        raw = records.view(np.uint8).reshape(len(records), records.itemsize)
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()]) if raw.size else np.empty((0, block))

    return {name: Format(block, np.dtype(fields), values, reach, tame)}


def _rest(size: int) -> tuple[str, str, tuple[int]]:
    return "rest", "u1", (size,)


def _small_numbers(records: Array, width: int) -> Array:
    numbers = records["rest"][..., None] >> np.arange(0, 8, width) & (1 << width) - 1
    flat: Array = numbers.reshape(len(records), -1).astype(np.float64)
    return flat


def _scaled_bytes(records: Array) -> Array:
    values: Array = records["d"] * records["qs"].astype(np.float64)
    return values


def _tame_mxfp4(records: Array) -> None:
    records["exponent"] = 123 + records["exponent"] % 4


def _tame_iq1_m(records: Array) -> None:
    """The top nibble of the last word is the scale's sign and the top of its exponent."""
    records["last"] = records["last"] & 0x8FFF | 0x2000


_D = ("d", "<f2", (1,))  # the scale
_BOTH = ("d", "<f2", (2,))  # the scale of the subscales, and that of the minimums

# Every op that moves or multiplies blocks is checked on these four. The rest differ only in decoders and encoders.
COMMON = {
    **_from_gguf("q4_0", 32, [_D, _rest(16)], 8),
    **_from_gguf("q4_1", 32, [_D, ("m", "<f2", (1,)), _rest(16)], 15),
    **_from_gguf("q8_0", 32, [_D, _rest(32)], 128),
    **_from_gguf("q6_k", 256, [_rest(208), _D], 32 * 128),
}
OTHER_FORMATS = {
    "q1_0": Format(128, np.dtype([_D, _rest(16)]), lambda r: r["d"] * (2 * _small_numbers(r, 1) - 1), 1),
    "q2_0": Format(64, np.dtype([_D, _rest(16)]), lambda r: r["d"] * (_small_numbers(r, 2) - 1), 2),
    "q8_1": Format(32, np.dtype([_D, _rest(2), ("qs", "i1", (32,))]), _scaled_bytes, 128),
    "q8_k": Format(256, np.dtype([("d", "<f4", (1,)), ("qs", "i1", (256,)), _rest(32)]), _scaled_bytes, 128),
    **_from_gguf("q5_0", 32, [_D, _rest(20)], 16),
    **_from_gguf("q5_1", 32, [_D, ("m", "<f2", (1,)), _rest(20)], 31),
    **_from_gguf("q2_k", 256, [_rest(80), _BOTH], 15 * 3),
    **_from_gguf("q3_k", 256, [_rest(108), _D], 32 * 4),
    **_from_gguf("q4_k", 256, [_BOTH, _rest(140)], 63 * 15),
    **_from_gguf("q5_k", 256, [_BOTH, _rest(172)], 63 * 31),
    **_from_gguf("iq4_nl", 32, [_D, _rest(16)], 127),
    **_from_gguf("iq4_xs", 256, [_D, _rest(134)], 32 * 127),
    **_from_gguf("mxfp4", 32, [("exponent", "u1"), _rest(16)], 12, _tame_mxfp4),
    **_from_gguf("nvfp4", 64, [_rest(36)], 12),
    **_from_gguf("tq1_0", 256, [_rest(52), _D], 1),
    **_from_gguf("tq2_0", 256, [_rest(64), _D], 2),
    **_from_gguf("iq1_s", 256, [_D, _rest(48)], 17),
    **_from_gguf("iq1_m", 256, [_rest(54), ("last", "<u2")], 17, _tame_iq1_m),
    **_from_gguf("iq2_xxs", 256, [_D, _rest(64)], 167),
    **_from_gguf("iq2_xs", 256, [_D, _rest(72)], 167),
    **_from_gguf("iq2_s", 256, [_D, _rest(80)], 167),
    **_from_gguf("iq3_xxs", 256, [_D, _rest(96)], 481),
    **_from_gguf("iq3_s", 256, [_D, _rest(108)], 31 * 15),
}
BLOCKS = COMMON | OTHER_FORMATS


def block_of(dtype: str) -> int:
    return BLOCKS[dtype].block if dtype in BLOCKS else 1


def is_float(dtype: str) -> bool:
    return not dtype.startswith(("i8", "i16", "i32", "i64"))


def rounded(values: Array, dtype: str) -> Array:
    """The nearest numbers of a scalar float type, in float64."""
    return values.astype(SCALARS[dtype]).astype(np.float64)
