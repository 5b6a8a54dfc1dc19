"""Scalar types: how the bits in memory become a number in a register, and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggjit import lang
from ggjit.dtypes.base import DType
from ggjit.lang import U32, U64, Type, Value


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(DType):
    register: Type  # what arithmetic on it is done in
    numpy_name: str

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.numpy_name)

    @property
    def is_float(self) -> bool:
        return self.register.kind == "float"

    @property
    def bits(self) -> Type:
        """The register that holds its bits, with zeros above them."""
        return U64 if self.size == 8 else U32

    def decode(self, bits: Value) -> Value:
        spare = self.register.bits - 8 * self.size
        return (bits << spare).bitcast(self.register) >> spare if spare else bits.bitcast(self.register)

    def encode(self, value: Value) -> Value:
        bits = value.cast(self.register).bitcast(self.bits)
        return bits & (1 << 8 * self.size) - 1


class Half(Scalar):
    def decode(self, bits: Value) -> Value:
        return lang.from_half(bits)

    def encode(self, value: Value) -> Value:
        return lang.to_half(value.cast(lang.F32))


class Brain(Scalar):
    """The upper half of an f32."""

    @property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes  # slow to import, and only reading a tensor of this type back needs it

        kind: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return kind

    def decode(self, bits: Value) -> Value:
        return (bits << 16).bitcast(lang.F32)

    def encode(self, value: Value) -> Value:
        value = value.cast(lang.F32)
        bits = value.bitcast(U32)
        return lang.select(lang.is_nan(value), bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


F32 = Scalar("f32", 1, 4, lang.F32, "float32")
F16 = Half("f16", 1, 2, lang.F32, "float16")
BF16 = Brain("bf16", 1, 2, lang.F32, "bfloat16")
F64 = Scalar("f64", 1, 8, lang.F64, "float64")
I8 = Scalar("i8", 1, 1, lang.I32, "int8")
I16 = Scalar("i16", 1, 2, lang.I32, "int16")
I32 = Scalar("i32", 1, 4, lang.I32, "int32")
I64 = Scalar("i64", 1, 8, lang.I64, "int64")

SCALARS = (F32, F16, BF16, F64, I8, I16, I32, I64)
