"""Scalar types: how the bits in memory become a number in a register, and back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ggjit import lang
from ggjit.dtypes.base import DType
from ggjit.lang import U32, U64, Type, Value


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(DType):
    register: Type  # the type that kernels compute in
    numpy_name: str

    @cached_property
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


class Float16(Scalar):
    def decode(self, bits: Value) -> Value:
        return lang.from_half(bits)

    def encode(self, value: Value) -> Value:
        return lang.to_half(value.cast(lang.F32))


class MlDtypesScalar(Scalar):
    """A type that NumPy has only through `ml_dtypes`."""

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes  # slow to import, and only reading a tensor of this type back needs it

        kind: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
        return kind


class BFloat16(MlDtypesScalar):
    """The upper half of an f32."""

    def decode(self, bits: Value) -> Value:
        return (bits << 16).bitcast(lang.F32)

    def encode(self, value: Value) -> Value:
        value = value.cast(lang.F32)
        bits = value.bitcast(U32)
        return lang.select(lang.is_nan(value), bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


class Float8E4M3(MlDtypesScalar):
    """Four bits of exponent and three of mantissa. It has one NaN of each sign and no infinity, so it saturates."""

    def decode(self, bits: Value) -> Value:
        magnitude = bits & 0x7F
        subnormal = (magnitude.bitcast(lang.I32).cast(lang.F32) * 2.0**-9).bitcast(U32)
        normal = lang.select(magnitude.eq(0x7F), 0x7FC00000, (magnitude << 20) + (120 << 23))
        return (lang.select(magnitude < 8, subnormal, normal) | (bits & 0x80) << 24).bitcast(lang.F32)

    def encode(self, value: Value) -> Value:
        bits = value.cast(lang.F32).bitcast(U32)
        magnitude = bits & 0x7FFFFFFF
        normal = lang.minimum(magnitude - (120 << 23) + 0x7FFFF + (magnitude >> 20 & 1) >> 20, 0x7E)
        # Adding 2^14 leaves a number below 2^-6 in the low bits of the mantissa, rounded to a multiple of 2^-9.
        subnormal = (magnitude.bitcast(lang.F32) + 2.0**14).bitcast(U32) - (141 << 23)
        finite = lang.select(magnitude < 121 << 23, subnormal, normal) | bits >> 24 & 0x80
        return lang.select(magnitude > 0x7F800000, 0x7F, finite)


class Boolean(Scalar):
    """The result type of comparisons. Ops read it as an i8 that is 0 or 1."""

    def encode(self, value: Value) -> Value:
        return lang.select(value.eq(0), lang.const(0, U32), lang.const(1, U32))


BOOL = Boolean("bool", 1, 1, lang.I32, "bool")
F32 = Scalar("f32", 1, 4, lang.F32, "float32")
F16 = Float16("f16", 1, 2, lang.F32, "float16")
BF16 = BFloat16("bf16", 1, 2, lang.F32, "bfloat16")
F64 = Scalar("f64", 1, 8, lang.F64, "float64")
F8_E4M3 = Float8E4M3("f8_e4m3", 1, 1, lang.F32, "float8_e4m3fn")
I8 = Scalar("i8", 1, 1, lang.I32, "int8")
I16 = Scalar("i16", 1, 2, lang.I32, "int16")
I32 = Scalar("i32", 1, 4, lang.I32, "int32")
I64 = Scalar("i64", 1, 8, lang.I64, "int64")

SCALARS = (F32, F16, BF16, F64, F8_E4M3, I8, I16, I32, I64)
