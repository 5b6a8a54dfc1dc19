"""Rotary positions. A table of each token's cosines and sines is one node, which layers with equal settings share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, lang
from ggjit.backends import Device
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph.memory_plan import check_room
from ggjit.kernels.core.operands import Column, Operand, Row
from ggjit.lang import F32, Value
from ggjit.ops.core.checks import check_fixed, check_flag, check_indices, check_tensors, listed, real, whole_number
from ggjit.ops.core.creation import tensor
from ggjit.ops.core.define import broadcast_to, float_type, index_map, row_map, with_gradient
from ggjit.ops.core.tensor import Tensor

MODES = {0: "normal", 2: "neox", 8: "mrope", 24: "vision", 40: "imrope"}  # by ggml's numbers
SECTIONS = 4


def rope(
    x: Tensor,
    positions: Tensor,
    *,
    n_dims: int | None = None,
    mode: str | int = "normal",
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    freq_factors: Tensor | None = None,
    sections: Sequence[int] | None = None,
    n_ctx_orig: int = 0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    n_offs: int = 0,
    truncate: bool = True,
) -> Tensor:
    """(..., T, H, D), (T,) -> (..., T, H, D): rotates pairs among `n_dims` elements of each head (all by default).

    Those elements start at `n_offs`, and the others are copied. Pair i rotates by position * freq_scale *
    freq_base^(-2i / n_dims) / freq_factors[i], and is multiplied by `attn_factor`. In mode "normal" it is elements 2i
    and 2i + 1; in the others, i and i + n_dims / 2. A mode may also be given as ggml's number for it.
    `freq_factors` may have a row for each token.

    In three modes a token has four positions, as (4, T) or (4 * T,), and `sections` counts the pairs that use each.
    "mrope" gives each position a run of pairs. "imrope" deals pairs to the first three in turn, and gives to the fourth
    those for which one has no room. "vision" is "mrope" with i counted from the start of each run; its `n_dims` is
    D / 2, and its pairs are i and i + D / 2.

    An `ext_factor` other than 0 is YaRN. A pair's `freq_scale` moves towards 1 by `ext_factor` times a ramp, which is
    1 for pairs that turn over `beta_fast` times in `n_ctx_orig` positions and 0 for those under `beta_slow` times.
    `truncate` rounds its ends outwards to whole pairs. Pairs are also multiplied by 1 - 0.1 * log(freq_scale).
    """
    check_tensors("rope", x, axes=3)
    check_indices("rope", positions)
    check_fixed("rope", x.shape[-1])
    mode, tokens, size = _mode(mode), x.shape[-3], whole_number("a head's size", x.shape[-1])
    vision, start = mode == "vision", whole_number("n_offs", n_offs)
    dims = (size // 2 if vision else size - start) if n_dims is None else whole_number("n_dims", n_dims)
    width = 2 * dims if vision else dims
    if vision and (width != size or start):
        raise ShapeError(f'rope: mode "vision" rotates all of a head\'s {size} elements, with n_dims half of that')
    if width % 2 or start % 2 or not 0 <= start <= start + width <= size:
        raise ShapeError(f"rope rotates an even run of a head's {size} elements, not {width} from element {start}")
    counts = _sections(sections, mode, size)
    if positions.shape not in ([(SECTIONS, tokens), (SECTIONS * tokens,)] if counts else [(tokens,)]):
        each = "four positions" if counts else "a position"
        raise ShapeError(f"rope: shape {x.shape} needs {each} for each of its tokens, not shape {positions.shape}")
    base, scale, gain = real("freq_base", freq_base), real("freq_scale", freq_scale), real("attn_factor", attn_factor)
    if not base > 0:
        raise ArgumentError(f"rope takes a positive freq_base, not {base}")
    check_flag("rope: truncate", truncate)
    yarn = None
    if real("ext_factor", ext_factor):
        yarn = _Yarn.of(dims, base, scale, float(ext_factor), n_ctx_orig, (beta_fast, beta_slow), bool(truncate))
        gain *= 1 - 0.1 * math.log(scale)
    rates, *axes = _tables(x._ref.node.device, _Pairs(width // 2, dims, mode, counts), base, scale, yarn)
    series = [rates]
    if freq_factors is not None:
        check_tensors("rope", freq_factors)
        check_fixed("rope", *freq_factors.shape[-1:])
        if (
            not freq_factors.ndim
            or freq_factors.shape[:-1] not in ((), (tokens,))
            or freq_factors[..., : width // 2].shape[-1:] != rates.shape
        ):
            raise ShapeError(f"rope needs freq_factors of shape {rates.shape}, not {freq_factors.shape}")
        series.append(freq_factors)  # a quotient would be a new tensor for each layer, and so would the angles
    places = [positions.reshape(SECTIONS, tokens), *axes] if counts else [positions]

    def rotated(x: Tensor, direction: float) -> Tensor:
        return _rotated(x, series, places, mode != "normal", start, width, (gain, gain * direction))

    constants = ((each, None) for each in (positions, *series))
    return with_gradient("rope", rotated(x, 1.0), (x, lambda g: rotated(g.astype(dtypes.F32), -1.0)), *constants)


def _rotated(
    x: Tensor,
    series: list[Tensor],
    places: list[Tensor],
    apart: bool,
    start: int,
    width: int,
    gains: tuple[float, float],
) -> Tensor:
    """`series` holds the pairs' frequencies and, if there are any, their divisors.

    `places` are the positions and, with sections, which of them each pair uses. `gains` are for cosine and sine.
    """
    half, divided = width // 2, len(series) - 1

    def factor(at: Sequence[Value], rates: Operand, *rest: Any) -> Value:
        """Each element's cosine, then the sine that its partner is multiplied by."""
        (token, which, j), (positions, *axes, cosine_gain, sine_gain) = at, rest[divided:]
        pair = j % half if apart else j // 2
        position = lang.index(positions[*(axis[pair] for axis in axes), token])
        rate = rates[pair] / rest[0][(token, pair)[-len(rest[0].shape) :]].cast(F32) if divided else rates[pair]
        sine, cosine = lang.sin_cos(position.cast(F32) * rate)
        sine = lang.select(j < half if apart else (j % 2).eq(0), -sine, sine)
        return lang.select(which.eq(0), cosine * cosine_gain, sine * sine_gain)

    whole = x.shape[-1] == width

    def rotate(x: Row, cosines: Row, sines: Row) -> Column:
        def rotated(j: Value) -> Value:
            own = j - start
            if apart:
                partner = lang.choose(_below(own, half), lambda: x.f32(j + half), lambda: x.f32(j - half))
            else:
                partner = x.f32(j + 1 - j % 2 * 2)
            return lang.fma(partner, sines[own], x.f32(j) * cosines[own])

        def partly(j: Value) -> Value:
            inside = _below(j, start + width) & ~_below(j, start) if start else _below(j, width)
            return lang.choose(inside, lambda: rotated(j), lambda: x.f32(j))

        return rotated if whole else partly

    shape = (x.shape[-3], 2, width)
    factors = index_map("rope_angles", factor, shape, dtypes.F32, *series, indices=places, scalars=gains)
    cosines, sines = (broadcast_to(factors[:, which : which + 1], (*x.shape[:-1], width)) for which in (0, 1))
    return row_map("rope", rotate, x.shape, float_type(x), x, cosines, sines)


def _below(j: Value, limit: int) -> Value:
    """j < limit. Where the limit lies between vectors, this is one comparison for all the lanes."""
    step = math.gcd(limit, 64)
    return j // step < limit // step


def _mode(mode: str | int) -> str:
    name = MODES.get(mode) if isinstance(mode, int) else mode
    if not isinstance(name, str) or name not in MODES.values():
        raise ArgumentError(f"rope's mode is one of {', '.join(MODES.values())}, not {mode!r}")
    return name


def _sections(sections: Sequence[int] | None, mode: str, size: int) -> tuple[int, ...]:
    """Four counts, or none in a mode that has one position for a token."""
    counts: tuple[int, ...] = ()
    if sections is not None:
        counts = tuple(whole_number("a section", each) for each in listed("sections", sections))
    if mode in ("normal", "neox"):
        if any(counts):
            raise ArgumentError(f"rope: mode {mode!r} has no sections")
        return ()
    if len(counts) > SECTIONS or not any(counts[:3]) or min(counts) < 0 or sum(counts) > size:
        raise ArgumentError(
            f"rope: mode {mode!r} needs sections, up to four counts of pairs within a head of {size} elements of which "
            f"one of the first three is positive, not {sections!r}"
        )
    return counts + (0,) * (SECTIONS - len(counts))


@dataclass(frozen=True)
class _Yarn:
    strength: float
    low: float  # the pairs at which the ramp starts and ends
    high: float

    @staticmethod
    def of(
        dims: int, base: float, scale: float, strength: float, context: int, betas: Sequence[float], truncate: bool
    ) -> _Yarn:
        turns = np.array([real(name, beta) for name, beta in zip(("beta_fast", "beta_slow"), betas, strict=True)])
        with np.errstate(all="ignore"):  # ggml lets an end lie at infinity
            low, high = dims * np.log(real("n_ctx_orig", context) / (2 * np.pi * turns)) / (2 * np.log(base))
        if not (scale > 0 and low < np.inf) or np.isnan(high):
            raise ArgumentError("rope: an ext_factor needs a positive freq_scale, n_ctx_orig, beta_fast and beta_slow")
        if truncate:
            low, high = np.floor(low), np.ceil(high)
        return _Yarn(strength, max(low, 0), min(high, dims - 1))

    def mix(self, pairs: int) -> NDArray[np.float64]:
        ramp = 1 - np.clip((np.arange(pairs) - self.low) / max(self.high - self.low, 0.001), 0, 1)
        return np.asarray(self.strength * ramp)


@dataclass(frozen=True)
class _Pairs:
    count: int
    dims: int
    mode: str
    sections: tuple[int, ...]

    def axes(self) -> NDArray[np.int64]:
        """Which of a token's positions each pair uses."""
        places, counts = np.arange(self.count) % sum(self.sections), np.array(self.sections)
        if self.mode == "imrope":
            return np.where(places // 3 < counts[places % 3], places % 3, 3)
        return np.searchsorted(np.cumsum(counts), places, "right")

    def steps(self) -> NDArray[np.int64]:
        """Each pair's place in the series of falling rates."""
        steps = np.arange(self.count)
        if self.mode != "vision":
            return steps
        axes, starts = self.axes(), np.cumsum((0, *self.sections))
        follows_empty = np.array([False, *(count == 0 for count in self.sections)])  # ggml does not restart there
        return np.where(follows_empty[axes], steps, steps % sum(self.sections) - starts[axes])


@lru_cache(maxsize=64)
def _tables(device: Device, pairs: _Pairs, base: float, scale: float, yarn: _Yarn | None) -> tuple[Tensor, ...]:
    """Each pair's frequency and, with sections, its axis. Equal settings share these tensors, and so the angles."""
    check_room(64 * pairs.count, "rope's table of rates")
    with np.errstate(all="ignore"):
        scales = scale + (1 - scale) * yarn.mix(pairs.count) if yarn else scale
        rates = tensor(scales * base ** (-2 * pairs.steps() / max(pairs.dims, 1)), dtypes.F32, device)
    return (rates, tensor(pairs.axes(), dtypes.I32, device)) if pairs.sections else (rates,)
