"""State-space models and linear attention. Head sizes are built into these kernels, so each new one is a kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, refused, specialized, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import Input, View, cycled, indices, normal, uniform
from ggjit.errors import RangeError
from ggjit.graph import dim
from ggjit.ops import Tensor
from ggjit.ops.ragged_batch import Spans, scan
from ggjit.ops.recurrences import DELTA_BY_HEAD, MAMBA_2

EXP, SOFTPLUS = 6 * U, 24 * U  # relative errors
# Sequences, tokens and heads.
COUNTS: tuple[tuple[Level, tuple[int, int, int]], ...] = (
    (TINY, (2, 3, 2)),
    (TINY, (1, 1, 2)),
    (TINY, (2, 0, 2)),
    (QUICK, (3, 37, 6)),
)


def conv_cases() -> Iterator[Case]:
    def reference(sx: Array, c: Array) -> Near:
        taps, tokens = c.shape[1], sx.shape[-1] - c.shape[1] + 1
        terms = np.stack([sx[..., k : k + tokens] * c[:, k, None] for k in range(taps)]).swapaxes(-1, -2)
        return Near(terms.sum(0), summed(taps, np.abs(terms).sum(0)))

    for level, shape in ((TINY, (2, 11, 6)), (TINY, (1, 16, 4)), (TINY, (2, 5, 3)), (QUICK, (2, 131, 73))):
        yield computed("SSM_CONV", level, ops.ssm_conv, reference, Input(shape), Input((shape[1], 4)))
    yield computed("SSM_CONV", FULL, ops.ssm_conv, reference, Input((70, 75), "f16", "transposed"), Input((70, 3)))
    yield computed("SSM_CONV", FULL, ops.ssm_conv, reference, Input((2, 19, 12), view="sliced"), Input((19, 8), "bf16"))

    def carried(old: Tensor, new: Tensor, c: Tensor) -> Tensor:
        return ops.ssm_conv(ops.concat([old, new], -1), c) * 2.0

    def reference_carried(old: Array, new: Array, c: Array) -> Near:
        return reference(np.concatenate([old, new], -1), 2 * c)

    run = ops.compile(carried, dynamic={1: {2: dim("tokens", 64)}})
    for tokens in (1, 5):
        inputs = Input((2, 24, 3)), Input((2, 24, tokens)), Input((24, 4))
        yield computed("SSM_CONV", FULL, run, reference_carried, *inputs, note="compiled")


@dataclass(frozen=True)
class Linear:
    """S = S * decay + outer(v, k) + outer(S @ a, b), for S (B, H, values, keys) and the rest (B, T, H, .).

    The output is S @ q; with a `bonus`, it is that of the old S, plus v * (bonus @ q).
    """

    state: Array
    q: Array
    k: Array
    v: Array
    decay: Array
    a: Array | None = None
    b: Array | None = None
    bonus: Array | None = None
    inexact: Array | float = 0.0  # the relative error of decay, v and a, for each token and key

    def run(self, snapshots: int | None = None) -> tuple[Near, Near]:
        """Carries a bound on each element's error beside the state."""
        state, error, keys = self.state, np.zeros_like(self.state), self.state.shape[-1]
        history, outputs, slacks = [(state, error)], np.zeros(self.v.shape), np.zeros(self.v.shape)
        inexact = np.broadcast_to(self.inexact, self.k.shape) + 4 * U
        for t in range(self.v.shape[1]):
            q, k, decay, rough = (x[:, t, :, None] for x in (self.q, self.k, self.decay, inexact))
            v, old, old_error = self.v[:, t, :, :, None], state, error
            state = old * decay + v * k
            error = old_error * np.abs(decay) + rough * (np.abs(old * decay) + np.abs(v * k))
            if self.a is not None and self.b is not None:
                a, b = self.a[:, t, :, None], self.b[:, t, :, None]
                state = state + (old * a).sum(-1, keepdims=True) * b
                each = old_error * np.abs(a) + (rough + summed(keys, 1.0)) * np.abs(old * a)
                error = error + each.sum(-1, keepdims=True) * np.abs(b)
            seen, seen_error = state, error
            if self.bonus is not None:
                extra = v * self.bonus[:, t, :, None]
                seen, seen_error = old + extra, old_error + rough * (np.abs(old) + np.abs(extra))
            outputs[:, t] = (seen * q).sum(-1)
            slacks[:, t] = (seen_error * np.abs(q) + (4 * U + summed(keys, 1.0)) * np.abs(seen * q)).sum(-1)
            history.append((state, error))
        if snapshots is not None:
            kept = [history[max(len(history) - 1 - back, 0)] for back in range(snapshots)]
            state, error = (np.stack(each) for each in zip(*kept, strict=True))
        return Near(outputs, slacks), Near(state, error)


def _both(
    op: str,
    level: Level,
    run: Callable[..., tuple[Tensor, Tensor]],
    reference: Callable[..., tuple[Near, Near]],
    *inputs: Input,
    about: str = "",
    **options: Any,
) -> Iterator[Case]:
    def of(part: int, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *xs, **options: function(*xs, **options)[part]

    for part, note in enumerate(("output", "state")):
        yield computed(op, level, of(part, run), of(part, reference), *inputs, note=about + note, **options)


def _scanned(
    s: Array, x: Array, dt: Array, a: Array, b: Array, c: Array, ids: Array | None = None, K: int | None = None
) -> tuple[Near, Near]:
    step = np.logaddexp(0, dt)[..., None]
    b, c = (np.repeat(each, x.shape[2] // each.shape[2], 2) for each in (b, c))
    inexact = EXP + SOFTPLUS * (1 + np.abs(step * a))
    return Linear(s if ids is None else s[ids], c, b, x * step, np.exp(step * a), inexact=inexact).run(K)


def scan_cases() -> Iterator[Case]:
    def inputs(counts: tuple[int, int, int], size: int, keys: int, rates: int, groups: int) -> list[Input]:
        (sequences, tokens, heads), spikes = counts, cycled([0.3, -2, 100, 1.5, -30, 19.5, 0])
        return [
            Input((3, heads, size, keys)),
            Input((*counts, size)),
            Input(counts, fill=spikes),
            Input((heads, rates), fill=uniform(-0.5, 0)),
            *[Input((sequences, tokens, groups, keys))] * 2,
        ]

    for level, counts in COUNTS:
        ids = indices([2, 0, 2][: counts[0]])
        yield from _both("SSM_SCAN", level, ops.ssm_scan, _scanned, *inputs(counts, 8, 16, 1, 2), ids)
    tiny = inputs((2, 3, 2), 8, 16, 1, 1)
    yield from _both("SSM_SCAN", TINY, ops.ssm_scan, _scanned, *tiny, indices([1, 0]), K=2)
    for bad in (3, -1):
        run, ids = lambda *xs: ops.ssm_scan(*xs)[0], indices([0, bad])
        yield refused("SSM_SCAN", TINY, run, RangeError, *tiny, ids, note=f"id {bad}")
    yield from _both("SSM_SCAN", FULL, ops.ssm_scan, _scanned, *inputs((3, 9, 70), 1, 16, 16, 1))
    s, x, *rest = inputs((2, 5, 4), 6, 12, 1, 2)
    views = replace(s, view="transposed"), replace(x, dtype="f16", view="sliced")
    yield from _both("SSM_SCAN", FULL, ops.ssm_scan, _scanned, *views, *rest, indices([1, 2], "i64"), K=7)


def _delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, K: int | None = None
) -> tuple[Near, Near]:
    q, k = (np.tile(np.repeat(x, len(v) // len(x), 0), (1, 1, v.shape[2] // x.shape[2], 1)) for x in (q, k))
    decay = np.exp(g)
    rule = Linear(state, q / np.sqrt(k.shape[-1]), k, beta * v, decay, -beta * decay * k, k, inexact=EXP + 2 * U)
    return rule.run(K)


def delta_cases() -> Iterator[Case]:
    def inputs(counts: tuple[int, int, int], keys: int, values: int, gates: int = 1) -> list[Input]:
        sequences, tokens, heads = counts
        return [
            *[Input((sequences, tokens, heads // 2, keys), fill=normal(keys**-0.5))] * 2,
            Input((*counts, values)),
            Input((*counts, gates), fill=uniform(-0.8, 0)),
            Input((*counts, 1), fill=uniform(0, 1)),
            Input((sequences, heads, values, keys)),
        ]

    def both(level: Level, *xs: Input, run: Any = ops.gated_delta_net, **options: Any) -> Iterator[Case]:
        return _both("GATED_DELTA_NET", level, run, _delta_rule, *xs, **options)

    for level, counts in COUNTS:
        yield from both(level, *inputs(counts, 16, 16))
    for tokens in (2, 5):
        yield from both(TINY, *inputs((2, tokens, 2), 16, 16), K=4)
    q, k, v, g, *rest = inputs((4, 3, 4), 16, 16)
    shared, closed = replace(q, shape=(2, 3, 1, 16)), replace(g, fill=cycled([-0.1, -np.inf, 0]))
    yield from both(QUICK, shared, k, v, closed, *rest)
    q, k, v, *rest = inputs((2, 4, 4), 32, 24, gates=32)
    yield from both(FULL, replace(q, dtype="q8_0"), replace(k, view="sliced"), replace(v, view="transposed"), *rest)
    yield from both(FULL, *(replace(x, dtype="f16", view="reversed") for x in inputs((2, 3, 2), 37, 5)))
    run = ops.compile(ops.gated_delta_net, dynamic={position: {1: dim("tokens", 64)} for position in range(5)})
    for tokens in (1, 9):
        yield from both(FULL, *inputs((1, tokens, 4), 128, 128), run=run)


def _ragged(is_delta: bool, *xs: Tensor) -> Any:
    def run(*xs: Tensor) -> Any:
        *streams, state, table = xs
        return scan(DELTA_BY_HEAD if is_delta else MAMBA_2, streams, state, Spans(table[0], table))

    return specialized(run, *range(5))(*xs)


def _each_span(is_delta: bool, *xs: Array) -> tuple[Near, Near]:
    """The sequential rule, for one sequence after another."""
    *streams, state, table = xs
    results = [np.zeros_like(streams[0]), np.zeros_like(streams[0]), state.copy(), np.zeros_like(state)]
    for first, count, old, new in table:
        v, a, b, q, k = (x[None, first : first + count] for x in streams)
        if is_delta:
            output, last = _delta_rule(q, k, v, a, b, state[None, old])
        else:
            q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
            rule = Linear(state[None, old], k, q, v * a, np.exp(a * b), inexact=EXP + U * np.abs(a * b))
            output, last = rule.run()
        results[0][first : first + count], results[1][first : first + count] = output.values, output.slack
        results[2][new], results[3][new] = last.values[0], np.asarray(last.slack)[0]
    return Near(results[0], results[1]), Near(results[2], results[3])


def ragged_cases() -> Iterator[Case]:
    """As models run it. On a GPU, a batch with a prompt takes the chunked form, whose chunks are 16 or 8 tokens."""

    def both(level: Level, values: int, keys: int, counts: list[int], decays: Any, note: str) -> Iterator[Case]:
        tokens, starts = sum(counts), np.cumsum([0, *counts])
        table = indices([[starts[n], count, n // 2, 2 + n] for n, count in enumerate(counts)])
        v, state = Input((tokens, 4, values)), Input((2 + len(counts), 4, values, keys))
        logs, rates = Input((tokens, 4, 1), fill=decays), Input((tokens, 4, 1), fill=uniform(0.5, 1))
        qk = Input((tokens, 2, keys), fill=normal(keys**-0.5))
        for op, is_delta, pair in (("SSM_SCAN", False, (rates, logs)), ("GATED_DELTA_NET", True, (logs, rates))):
            run, reference = partial(_ragged, is_delta), partial(_each_span, is_delta)
            yield from _both(op, level, run, reference, v, *pair, qk, qk, state, table, about=f"ragged, {note}: ")

    decays = {"weak": uniform(-1e-3, 0), "strong": uniform(-30, -3), "mixed": cycled([-0.1, -1e4, 0, -0.02, -2, 0, 0])}
    for level, values, keys in ((QUICK, 32, 32), (FULL, 64, 128), (FULL, 24, 20)):
        for note, fill in decays.items():
            yield from both(level, values, keys, [35, 1, 16, 7], fill, f"{note} decay")
        yield from both(level, values, keys, [1, 3, 1], decays["weak"], "few tokens")


def _square(rule: Callable[..., Linear], keys_last: bool) -> Callable[..., tuple[Near, Near]]:
    """The reference for an op whose sequences may lie end to end, and whose state may be flat."""

    def reference(*xs: Array, **options: float) -> tuple[Near, Near]:
        *streams, state = xs
        shape, order = streams[0].shape, (0, 1, 2, 3) if keys_last else (0, 1, 3, 2)
        tokens = int(np.prod(shape[:-2])) // len(state)
        split = [np.broadcast_to(x, shape).reshape(len(state), tokens, *shape[-2:]) for x in streams]
        output, new = rule(state.reshape(-1, *shape[-2:], shape[-1]).transpose(order), *split, **options).run()
        return (
            Near(output.values.reshape(shape), np.reshape(output.slack, shape)),
            Near(new.values.transpose(order).reshape(state.shape), np.transpose(new.slack, order).reshape(state.shape)),
        )

    return reference


def linear_cases() -> Iterator[Case]:
    gla = _square(lambda state, k, v, q, g, scale: Linear(state, q * scale, k, v, g), keys_last=False)
    wkv6 = _square(lambda state, k, v, r, tf, td: Linear(state, r, k, v, td, bonus=tf * k), keys_last=False)
    wkv7 = _square(lambda state, r, w, k, v, a, b: Linear(state, r, k, v, w, a, b), keys_last=True)

    def family(level: Level, shape: tuple[int, ...], state: Input, dtype: str, view: View) -> Iterator[Case]:
        x, odd = Input(shape), Input(shape, dtype, view)
        decay, small = Input(shape, fill=uniform(0.2, 0.9)), Input(shape, fill=normal(0.7 * shape[-1] ** -0.5))
        yield from _both("GATED_LINEAR_ATTN", level, ops.gated_linear_attn, gla, odd, x, x, decay, state, scale=0.25)
        yield from _both("RWKV_WKV6", level, ops.rwkv_wkv6, wkv6, x, odd, x, Input(shape[-2:]), decay, state)
        yield from _both("RWKV_WKV7", level, ops.rwkv_wkv7, wkv7, odd, decay, x, x, small, small, state)

    for level, (sequences, tokens, heads) in COUNTS:
        yield from family(level, (sequences * tokens, heads, 8), Input((sequences, heads * 8 * 8)), "f32", "")
    yield from family(FULL, (2, 5, 3, 64), Input((2, 3, 64, 64)), "bf16", "sliced")
    yield from family(FULL, (2, 3, 2, 7), Input((2, 2, 7, 7), view="transposed"), "f16", "transposed")
