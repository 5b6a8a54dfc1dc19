"""The small problems on which a GPU's tuned schedules are compared with the portable ones. See graph/self_test.py.

Each reaches every one of its schedule's kernels, with ragged edges. Results are as (cases, columns).
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Device
from ggjit.dtypes import BlockFormat, DType, Scalar
from ggjit.graph.nodes import Tuned
from ggjit.kernels.matmul import matmul_tensor_cores
from ggjit.kernels.matmul.activations import CHUNK, Records
from ggjit.ops.core.creation import from_bytes, tensor

if TYPE_CHECKING:
    from ggjit.ops.core.tensor import Tensor

ROWS, COLUMNS = 140, 768
TOKENS = (1, 19, matmul_tensor_cores.MANY + 3)


def of_product(dtype: DType, packed: bool, routed: bool) -> Tuned:
    subject = f"products with {'repacked ' * packed}{dtype} {'experts' if routed else 'matrices'}"
    forms = matmul_tensor_cores.packed_forms if packed else matmul_tensor_cores.dense_forms
    return Tuned(subject, partial(_products, dtype, packed, routed), forms)


def of_rounding(group: int) -> Tuned:
    return Tuned(f"rounding to int8 in groups of {group}", partial(_rounding, group))


def _normal(device: Device, *shape: int, dtype: DType = dtypes.F32) -> Tensor:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return tensor(
        values if isinstance(dtype, Scalar) and dtype.is_float else (8 * values).astype(np.int8), dtype, device
    )


def _products(dtype: DType, packed: bool, routed: bool, device: Device) -> NDArray[Any]:
    from ggjit.ops import matmul

    shape = (2, ROWS, COLUMNS) if routed else (ROWS, COLUMNS)
    if isinstance(dtype, BlockFormat):  # any bytes will do, if no scale has the highest exponents
        raw = np.random.default_rng(0).integers(0, 256, dtype.nbytes(int(np.prod(shape))), np.uint8) & 0xBF
        w = from_bytes(raw, dtype, shape, device)
    else:
        w = _normal(device, *shape, dtype=dtype)
    w, results = matmul.repacked(w) if packed else w, []
    for tokens in TOKENS:
        x, ids = _normal(device, tokens, COLUMNS), tensor(np.arange(tokens)[:, None] % 3 % 2, dtypes.I32, device)
        y = matmul.routed_product(w, x, ids) if routed else matmul.product(w, x)
        results.append(y.numpy().reshape(tokens, ROWS))
    return np.concatenate(results)


def _rounding(group: int, device: Device) -> NDArray[Any]:
    from ggjit.ops import matmul

    records = Records(COLUMNS * 2, group, 16, 1)
    words = matmul.rounded(_normal(device, 3, records.columns), records).numpy().reshape(-1, records.size // 4)
    codes, floats = np.split(words[:, : CHUNK // 4 + 1 + CHUNK // group], [CHUNK // 4], 1)
    return np.hstack([codes.copy().view(np.int8), floats.copy().view(np.float32)])
