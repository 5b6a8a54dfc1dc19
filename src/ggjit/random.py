"""`gg.random`: NumPy's random numbers as tensors. A seed gives the numbers that it gives in NumPy, on every device.

Floats become f32 and integers i32, unless `dtype` names another type. Each function also takes `device`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ggjit import dtypes
from ggjit.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from ggjit.ops.core.compiled import is_tracing
from ggjit.ops.core.creation import tensor
from ggjit.ops.core.tensor import Tensor

_state = np.random.RandomState()  # apart from NumPy's own, so that neither library disturbs the other's sequence


def _called(function: Callable[..., Any], *args: Any, **named: Any) -> Any:
    try:
        return function(*(x.numpy() if isinstance(x, Tensor) else x for x in args), **named)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{function.__name__}: {error}") from None
    except MemoryError:
        raise OutOfMemoryError(f"{function.__name__}: the CPU's memory has no room for so many numbers") from None


def _drawing(draw: Callable[..., Any], takes_sizes: bool = False) -> Callable[..., Tensor]:
    def drawn(*args: Any, dtype: Any = None, device: Any = None, seed: Any = None, **named: Any) -> Tensor:
        if is_tracing():
            raise UnsupportedError("a compiled function would draw once and reuse it; pass random tensors as arguments")
        args = tuple(args[0]) if takes_sizes and len(args) == 1 and np.iterable(args[0]) else args
        source = draw if seed is None else getattr(_called(np.random.RandomState, seed), draw.__name__)
        array = np.asarray(_called(source, *args, **named))
        if dtype is None and array.dtype.kind in "fi":
            fits = np.array_equal(array, array.astype(np.int32)) if array.dtype.kind == "i" else None
            dtype = {None: dtypes.F32, True: dtypes.I32, False: dtypes.I64}[fits]
        return tensor(array, dtype, device)

    drawn.__doc__ = (
        f"NumPy's `{draw.__name__}` as a tensor. It also takes `dtype`, `device`, and a `seed` for this draw alone."
    )
    return drawn


class Generator:
    """The draws of NumPy's `Generator`, such as `normal`, `uniform`, `random`, `integers` and `permutation`."""

    def __init__(self, source: np.random.Generator) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if name[0] == "_" or name in ("shuffle", "spawn", "bytes", "bit_generator"):
            raise AttributeError(f"a Generator has only the methods that draw an array, and no {name!r}")
        return _drawing(getattr(self._source, name))


def default_rng(seed: Any = None) -> Generator:
    """A generator of its own sequence. With no seed it differs each time."""
    return Generator(_called(np.random.default_rng, seed))


def seed(seed: int | None = None) -> None:
    """Restarts the sequence that this module's other functions share."""
    _called(_state.seed, seed)


manual_seed = seed  # torch's name
rand, randn = _drawing(_state.rand, takes_sizes=True), _drawing(_state.randn, takes_sizes=True)
choice, normal, permutation = _drawing(_state.choice), _drawing(_state.normal), _drawing(_state.permutation)
randint, uniform = _drawing(_state.randint), _drawing(_state.uniform)
random, standard_normal = _drawing(_state.random), _drawing(_state.standard_normal)
