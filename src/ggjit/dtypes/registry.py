"""The list of all types, and their lookup by name or by NumPy dtype."""

import copyreg
from typing import Any

import numpy as np

from ggjit.dtypes.base import DType, spelling
from ggjit.dtypes.codebooks import CODEBOOKS
from ggjit.dtypes.kquants import K_QUANTS
from ggjit.dtypes.nonlinear import LOOKUPS
from ggjit.dtypes.scalars import BOOL, SCALARS, Scalar
from ggjit.dtypes.simple import SIMPLE
from ggjit.dtypes.ternary import TERNARY
from ggjit.errors import DTypeError

ALL: tuple[DType, ...] = (*SCALARS, *SIMPLE, *K_QUANTS, *LOOKUPS, *TERNARY, *CODEBOOKS)
_BY_NAME = {each.name: each for each in (*ALL, BOOL)}
_BY_NUMPY_NAME = {each.numpy_name: each for each in SCALARS}


def dtype(name: str | DType) -> DType:
    if isinstance(name, DType):
        return name
    if spelling(name) not in _BY_NAME:
        raise DTypeError(f"unknown or unsupported type {name!r}; ggjit has {', '.join(_BY_NAME)}")
    return _BY_NAME[spelling(name)]


def from_numpy(kind: np.dtype[Any]) -> Scalar | None:
    return _BY_NUMPY_NAME.get(kind.name)


# Types are compared by identity, so a copied or unpickled one must be the same object.
for _each in _BY_NAME.values():
    copyreg.pickle(type(_each), lambda kind: (dtype, (kind.name,)))
