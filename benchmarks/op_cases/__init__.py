"""What `ops.py` times: a file for each family, whose `cases()` yields one op at one model-sized shape at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import ggjit as gg
from ggjit.conformance.formats import BLOCKS

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    op: str  # a row of docs/ops.md
    what: str  # the shapes, types and options
    inputs: Callable[[], list[gg.Tensor]]
    ours: Callable[..., Any]  # of the inputs. Several results are compared with ggml's one, end to end.
    theirs: Callable[..., Any]  # of a `ggml.Graph` and the inputs in it
    tolerance: float = 1e-5  # of the norm of the difference, relative to that of ggml's result
    donate: tuple[int, ...] = ()  # the inputs that ggml writes in place
    repacked: bool = False  # ggml has a faster layout for the first input, which llama.cpp would use
    canonical: Callable[[np.ndarray], np.ndarray] = np.asarray  # applied to both flat results, where order is free


def random(*shape: int, dtype: str = "f32", deviation: float = 1.0) -> gg.Tensor:
    if dtype in BLOCKS:
        return gg.from_bytes(BLOCKS[dtype].random(_rng, math.prod(shape)), dtype, shape)
    return gg.tensor(_rng.standard_normal(shape, np.float32) * deviation, dtype)


def uniform(*shape: int, lowest: float = 0.0, highest: float = 1.0, dtype: str = "f32") -> gg.Tensor:
    return gg.tensor(_rng.uniform(lowest, highest, shape), dtype)
