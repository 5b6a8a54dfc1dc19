"""Conversions between scalar types, and to and from block formats."""

from collections.abc import Iterator

import numpy as np

from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed
from ggjit.conformance.formats import COMMON, SCALARS, Array, block_of, is_float, rounded
from ggjit.conformance.inputs import Fill, Input, Shape, cycled, integers, normal
from ggjit.ops import Tensor

QUICK_CASTS = {("f32", "f16"), ("f16", "f32"), ("f32", "bf16"), ("i32", "i8"), ("f64", "f32")}


def _cast(level: Level, x: Input, dtype: str, note: str = "") -> Case:
    def reference(values: Array) -> Near:
        if not is_float(dtype):
            return Near(np.trunc(values) if is_float(x.dtype) else values)
        twice = x.dtype in ("f64", "i32", "i64") and dtype in ("f16", "bf16")  # it is rounded to f32 first
        return Near(values.astype(np.float64), U * np.abs(values) if twice else 0.0)

    return computed("CPY", level, lambda x: x.astype(dtype), reference, x, gives=dtype, note=note)


def scalar_cases() -> Iterator[Case]:
    pairs = {pair for other in SCALARS if other != "f32" for pair in (("f32", other), (other, "f32"))}
    pairs |= {("f16", "bf16"), ("bf16", "f16"), ("f64", "f16"), ("i32", "f16"), ("f16", "i16"), ("f64", "i64")}
    pairs |= {("i32", "i8"), ("i8", "i16"), ("i16", "i32"), ("i32", "i64"), ("i64", "i32"), ("i64", "f64")}
    for source, target in sorted(pairs):
        if is_float(source):
            fill = normal(20.0 if target in ("i8", "i16") or is_float(target) else 1e8)
        else:  # all of its range, so that a value above 2^24 that passed through a float would show
            fill = integers(np.iinfo(SCALARS[source]).min, np.iinfo(SCALARS[source]).max)
        yield _cast(QUICK if (source, target) in QUICK_CASTS else FULL, Input((3, 37), source, fill=fill), target)
    for dtype in ("f16", "bf16"):
        every = np.arange(65536, dtype=np.uint16).view(SCALARS[dtype])
        level = QUICK if dtype == "f16" else FULL
        yield _cast(level, Input((65536,), dtype, fill=cycled(every)), "f32", "every pattern")
        yield _cast(QUICK, Input((8, 32768), fill=_around_ties(dtype)), dtype, "on and beside every tie")
    yield _cast(TINY, Input((7,), fill=cycled([np.inf, -np.inf, np.nan, 7e4, 65519, -1e-8, 0])), "f16", "extremes")
    yield _cast(FULL, Input((5, 37), view="transposed"), "f16")
    yield _cast(TINY, Input((0, 3)), "i8")


def f8_cases() -> Iterator[Case]:
    every = np.arange(256, dtype=np.uint8).view(SCALARS["f8_e4m3"])
    yield _cast(FULL, Input((2, 128), "f8_e4m3", fill=cycled(every)), "f32", "every pattern")
    values = every[:127].astype(np.float32)
    ties = (values[:-1] + values[1:]) / 2
    above = np.concatenate(
        [values, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), [464, 465, 1e9, np.inf, np.nan]]
    )
    x = Input((2, above.size), fill=cycled([above, -above]))
    yield computed(
        "CPY",
        FULL,
        lambda x: x.astype("f8_e4m3"),
        lambda x: Near(np.clip(x, -448, 448)),
        x,
        gives="f8_e4m3",
        note="on and beside every tie, and too large",
    )


def _around_ties(dtype: str) -> Fill:
    def fill(_: np.random.Generator, shape: Shape) -> Array:
        values = np.arange(32769, dtype=np.uint16).view(SCALARS[dtype]).astype(np.float64)
        ties = ((values[:-1] + values[1:]) / 2).astype(np.float32)
        above = np.stack([values[:-1], ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
        both: Array = np.concatenate([above, -above]).reshape(shape)
        return both

    return fill


def block_cases() -> Iterator[Case]:
    for dtype in COMMON:
        yield from _blocks(dtype)


def _blocks(dtype: str) -> Iterator[Case]:
    block, level = block_of(dtype), TINY if dtype == "q4_0" else QUICK
    yield _cast(level, Input((3, 3 * block), dtype), "f32")
    yield _cast(FULL, Input((block, 5), dtype, "transposed"), "f32")
    yield _cast(FULL, Input((3, block + 9), dtype, "cut"), "f16")

    def encode(x: Tensor) -> Tensor:
        return x.astype(dtype)

    def reference(x: Array) -> Near:
        return _fitted(x) if dtype == "q6_k" else _as_ggml_rounds(x, dtype)

    def mixed(rng: np.random.Generator, shape: Shape) -> Array:
        """Rows of zeros, of one value, of one sign, and small and large ones."""
        rows: Array = rng.normal(size=shape) * np.array([0, 0, 1, 0.05, 300])[:, None]
        rows[1], rows[2] = -2.5, np.abs(rows[2]) + 3
        return rows

    for own, x in (
        (level, Input((3, 3 * block))),
        (level, Input((5, block), fill=mixed)),
        (max(level, QUICK), Input((33, 4352))),
        (TINY, Input((0, block))),
        (FULL, Input((3, block), "f16", "transposed")),
    ):
        yield computed("CPY", own, encode, reference, x, gives=dtype)


def _as_ggml_rounds(x: Array, dtype: str) -> Near:
    """No element may end further from its value than ggml's own rounding leaves it, but for ties."""
    blocks = x.reshape(-1, 32)
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[:, None], -1)
    least = blocks.min(-1, keepdims=True) if dtype == "q4_1" else np.zeros(1)
    step, lowest, highest = {
        "q4_0": (extreme / -8, -8, 7),
        "q4_1": (np.ptp(blocks, -1, keepdims=True) / 15, 0, 15),
        "q8_0": (np.abs(extreme) / 127, -127, 127),
    }[dtype]
    exact = np.nan_to_num((blocks - least) / step)
    codes = [np.clip(np.rint(exact + nudge), lowest, highest) for nudge in (-1e-4, 1e-4)]
    scales = [rounded(step * (1 + nudge), "f16") for nudge in (-8 * U, 8 * U)]
    errors = [np.abs(code * scale + rounded(least, "f16") - blocks) for code in codes for scale in scales]
    return Near(x, (np.max(errors, 0) + 4 * U * np.abs(extreme)).reshape(x.shape))


def _fitted(x: Array) -> Near:
    """Q6_K searches for its steps, so it is held to what plain rounding gives, with a group's extreme at code -32."""
    groups = x.reshape(-1, 16, 16)
    step = np.abs(groups).max(-1, keepdims=True) / 31  # the longest that the search tries
    # Clipping costs the opposite extreme up to two steps, and a subscale's rounding 32 codes times half a unit.
    slack = 2 * step + 32 * 0.5 * step.max(1, keepdims=True) / 128
    rms = 1.1 * float(np.sqrt(np.mean(step**2) / 12)) if x.size else np.inf  # of errors spread evenly over a step
    return Near(x, np.broadcast_to(slack, groups.shape).reshape(x.shape), rms)
