"""Scalar types and block formats: their layouts, decoders and encoders."""

# ruff: noqa: F401
# mypy: implicit-reexport
from ggjit.dtypes.base import DType
from ggjit.dtypes.blocks import BlockFormat, Field
from ggjit.dtypes.layouts import Interleaved, StoredBlock, block_at, interleaved_block
from ggjit.dtypes.registry import ALL, dtype, from_numpy
from ggjit.dtypes.scalars import BF16, BOOL, F8_E4M3, F16, F32, F64, I8, I16, I32, I64, SCALARS, Scalar
