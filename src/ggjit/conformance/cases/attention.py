"""Attention on plain tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, refused, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Fill, Input, Shape, indices, normal
from ggjit.errors import RangeError
from ggjit.graph import dim
from ggjit.ops import Tensor

ROW = "FLASH_ATTN_EXT"
SPOILED = 5  # of each 11 keys, the one that holds NaN and that a holed mask hides from all


def _run(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    options.update(zip(("mask", "sinks", "kv_rows"), rest, strict=False))
    return ops.flash_attn_ext(q, k, v, **options)


def alibi_slopes(heads: int, max_bias: float) -> Array:
    """Those of the power of two below the number of heads, then every other one of the next power's."""
    power = 2 ** int(np.log2(heads))
    first, second = (0.5 ** (max_bias * np.arange(1, n + 1) / n) for n in (power, 2 * power))
    return np.concatenate([first, second[::2]])[:heads]


def _attended(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
    rows: Array | None = None,
    scale: float | None = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
) -> Near:
    *batch, heads, tokens, size = q.shape
    scale, slopes = size**-0.5 if scale is None else scale, alibi_slopes(heads, max_bias)
    result, slack = np.zeros((2, *batch, tokens, heads, v.shape[-1]))
    for at in np.ndindex(q.shape[:-2]):
        keys, values = (
            x[tuple(i * own // full for i, own, full in zip(at, x.shape, q.shape, strict=False))] for x in (k, v)
        )
        listed = np.arange(len(keys)) if rows is None else rows[at[:-1]].astype(int)
        keys, values, biases = keys[listed], values[listed], np.zeros((tokens, len(listed)))
        if mask is not None:
            own = mask[(None,) * (q.ndim - mask.ndim)]
            biases += own[tuple(np.mod(at, own.shape[:-2]))][:tokens] * slopes[at[-1]]
        seen = (biases > -np.inf) & (listed >= 0)
        scores, magnitudes = q[at] @ keys.T * scale, np.abs(q[at]) @ np.abs(keys.T * scale)
        scores = logit_softcap * np.tanh(scores / logit_softcap) if logit_softcap else scores
        # An error in a score is a relative error in its weight, and in the sum. A slope or a tanh is within 1e-6.
        errors = summed(size, magnitudes) + 1e-6 * (np.abs(biases) + np.abs(scores) * bool(logit_softcap))
        relative = 2 * np.where(seen, errors, 0).max(-1, keepdims=True, initial=0) + 16 * U
        sink = np.full((tokens, 1), -1e300 if sinks is None else sinks[at[-1]])
        scores = np.concatenate([np.where(seen, scores + biases, -np.inf), sink], -1)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = (weights / weights.sum(-1, keepdims=True))[:, :-1]
        spoiled, values = seen @ np.isnan(values), np.nan_to_num(values)
        place, magnitude = (*at[:-1], slice(None), at[-1]), weights @ np.abs(values)
        result[place] = np.where(spoiled, np.nan, weights @ values)
        slack[place] = relative * magnitude + summed(len(listed), magnitude)
    return Near(result, slack)


def _spoiled(rng: np.random.Generator, shape: Shape) -> Array:
    return np.where((np.arange(shape[-2]) % 11 == SPOILED)[:, None], np.nan, rng.normal(size=shape))


def _spoiled_at_the_end(rng: np.random.Generator, shape: Shape) -> Array:
    return np.where((np.arange(shape[-2]) == shape[-2] - 1)[:, None], np.nan, rng.normal(size=shape))


def _causal(_: np.random.Generator, shape: Shape) -> Array:
    """Whole blocks of it are hidden, and others are zero. With more tokens than keys, the first see nothing."""
    tokens, keys = shape[-2:]
    return np.broadcast_to(np.where(np.tri(tokens, keys, keys - tokens), 0, -np.inf), shape)


def _holed(rng: np.random.Generator, shape: Shape) -> Array:
    hidden = (rng.random(shape) < 0.2) | (np.arange(shape[-1]) % 11 == SPOILED) | (np.arange(shape[-1]) // 140 == 1)
    hidden[..., 1:2, :] = True
    return np.where(hidden, -np.inf, rng.normal(size=shape))


def _inputs(tokens: int, keys: int, mask: Fill, sharpness: float = 1.0, batch: int = 1) -> list[Input]:
    """Six query heads with two key heads. Inputs that differ only in these arguments share their kernels."""
    fills = (_spoiled, _spoiled) if mask is _holed else (None, _spoiled_at_the_end if tokens > 1 else None)
    return [
        Input((2 * batch, 6, tokens, 20), fill=normal(sharpness)),
        Input((batch, 2, keys, 20), "f16", fill=fills[0]),
        Input((batch, 2, keys, 13), "f16", fill=fills[1]),
        Input((batch, 1, tokens, keys), "f16", fill=mask),
        Input((6,)),
    ]


def _case(level: Level, *inputs: Input, **options: Any) -> Case:
    return computed(ROW, level, _run, _attended, *inputs, **options)


def path_cases() -> Iterator[Case]:
    """A few tokens, which a CPU takes one at a time, and then enough for tiles."""
    for tokens in (2, 5):
        yield _case(TINY, *_inputs(tokens, 7, _holed))
        yield _case(TINY, *_inputs(tokens, 0, _holed))
        yield _case(QUICK, *_inputs(tokens, 301, _holed, batch=2), scale=0.3, max_bias=8.0)
        yield _case(QUICK, *_inputs(tokens, 150, _holed, sharpness=10.0), logit_softcap=5.0)
        yield _case(QUICK, *_inputs(tokens, 1100, _causal, sharpness=30.0))
    yield _case(TINY, *_inputs(0, 3, _causal))
    yield _case(QUICK, *_inputs(110, 100, _causal))
    yield _case(FULL, *_inputs(1, 4500, _causal))

    def as_in_a_model(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return ops.flash_attn_ext(q.permute(1, 0, 2), k.permute(1, 0, 2), v.permute(1, 0, 2), mask)

    def reference(q: Array, k: Array, v: Array, mask: Array) -> Near:
        return _attended(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), mask)

    t, s = dim("tokens", 512), dim("keys", 4096)
    for tokens, keys in ((1, 700), (70, 130), (2, 0), (0, 2)):
        compiled = ops.compile(as_in_a_model, dynamic={0: {0: t}, 1: {0: s}, 2: {0: s}, 3: {0: t, 1: s}})
        inputs = Input((tokens, 8, 64)), *[Input((keys, 2, 64), "f16")] * 2, Input((tokens, keys), "f16", fill=_causal)
        yield computed(ROW, FULL, compiled, reference, *inputs, note="compiled")


def types_and_views_cases() -> Iterator[Case]:
    for tokens in (1, 19):
        # Keys and values with different heads, and a mask that is tiled over heads and has spare rows.
        q, k, v = Input((8, tokens, 96)), Input((2, 150, 96), "q8_0", "sliced"), Input((4, 150, 32), "q4_0")
        yield _case(FULL, q, k, v, Input((2, 32, 150), fill=_holed), max_bias=4.0)
        q, k = Input((3, tokens, 7), "f16", "transposed"), Input((3, 60, 7), "bf16", "reversed")
        yield _case(FULL, q, k, Input((3, 60, 130), view="transposed"))
    latent = Input((16, 1, 576)), Input((1, 300, 576), "f16"), Input((1, 300, 512), "f16", "sliced")
    yield _case(FULL, *latent, Input((300,), fill=normal()))


def listed_rows_cases() -> Iterator[Case]:
    rows = np.random.default_rng(0).integers(-10, 40, (2, 70))
    for tokens in (2, 5):
        q, _, _, mask, sinks = _inputs(tokens, 70, _causal)
        k, v = Input((1, 2, 40, 20), "f16"), Input((1, 2, 40, 13), "f16")
        yield _case(FULL, q, k, v, mask, sinks, indices(rows))
        yield refused(ROW, FULL, _run, RangeError, q, k, v, mask, sinks, indices(rows + 1), note="a row out of range")


def gradient_cases() -> Iterator[Case]:
    q, k, v, *rest = _inputs(2, 7, _holed)
    inputs = [*(Input((*x.shape[:-1], 2), fill=x.fill) for x in (q, k, v)), *rest]
    options: dict[str, Any] = {"scale": 0.3, "max_bias": 2.0, "logit_softcap": 3.0}
    yield differentiated("FLASH_ATTN_BACK", QUICK, _run, _attended, *inputs, by=2, **options)
    for by in (0, 1, 4):
        yield differentiated("FLASH_ATTN_BACK", FULL, _run, _attended, *inputs, by=by, **options)
    plain = Input((2, 3, 4)), Input((1, 5, 4)), Input((2, 5, 3))
    yield differentiated("FLASH_ATTN_BACK", FULL, _run, _attended, *plain, by=1)
