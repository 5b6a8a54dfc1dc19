"""State-space models and linear attention. Each recurrence is an update rule for the template in `kernels/recurrent`.

All compute in f32 and return f32. B counts sequences, T the tokens of each, and H heads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.backends import Device
from ggjit.errors import ArgumentError, RangeError, ShapeError, UnsupportedError
from ggjit.graph import Read, Schedule, Shape, View
from ggjit.graph.dims import product, quotient
from ggjit.graph.nodes import Tuned
from ggjit.kernels.core.operands import Row
from ggjit.kernels.recurrent import causal_conv, recurrence
from ggjit.kernels.recurrent.chunked import Chunked
from ggjit.kernels.recurrent.recurrence import MAX_KEYS, Form, Heads, Rule, Update, Values
from ggjit.lang import F32, Capabilities, Value
from ggjit.ops.copies import concat, cont
from ggjit.ops.core.checks import as_shape, check_fixed, check_indices, check_tensors, real, whole_number
from ggjit.ops.core.creation import tensor
from ggjit.ops.core.define import apply, broadcast_to, elementwise, full_like, with_gradient
from ggjit.ops.core.tensor import Tensor, with_view


def ssm_conv(sx: Tensor, c: Tensor) -> Tensor:
    """(B, D, K - 1 + T), (D, K) -> (B, T, D): result[b, t, d] = Σ_k sx[b, d, t + k] * c[d, k]. B may be left out.

    `sx` is each channel's last K - 1 inputs, then its new ones. For a varying T, join those two with `concat`.
    """
    check_tensors("ssm_conv", sx, c, axes=2)
    check_fixed("ssm_conv", c.shape[-1])
    (*batch, channels, length), taps = sx.shape, c.shape[-1]
    if sx.ndim > 3 or c.shape != (channels, taps) or taps == 0 or (isinstance(length, int) and length < taps - 1):
        raise ShapeError(f"ssm_conv takes shapes (B, D, K - 1 + T) and (D, K), not {sx.shape} and {c.shape}")
    sx, tokens = sx if batch else sx[None], length + (1 - taps)
    is_cpu = sx._ref.node.device.caps.lanes >= causal_conv.RUN
    by_taps = is_cpu and taps % causal_conv.RUN == 0 and sx._ref.view.strides[-1] == 1
    signal, weights = sx, c if by_taps else cont(c.T).T
    op = Schedule("ssm_conv", causal_conv.convolve, (("taps", taps), ("by_taps", by_taps)), has_epilogue=True)
    result = apply(op, (sx.shape[0], tokens, channels), dtypes.F32, [(signal, Read.STORED), (weights, Read.STORED)])
    return result if batch else result[0]


def _decayed(state: Value, decay: Value, key: Value, value: Value) -> tuple[Value, Value]:
    new = lang.fma(key, value, state * decay)
    return new, new


def step_size(dt: Value) -> Value:
    raw = dt.cast(F32)
    return lang.select(raw > 20.0, raw, lang.log1p(lang.exp(raw)))


def _mamba_1(x: Row, dt: Row, a: Row, b: Row, c: Row) -> Update:
    step = dt.f32(0)
    return Update(
        lambda i: (c.f32(i), lang.exp(step * a.f32(i)), b.f32(i)),
        lambda j, _: (x.f32(j) * step,),
        lambda state, keys, values: _decayed(state, keys[1], keys[2], values[0]),
    )


def _mamba_2(x: Row, dt: Row, a: Row, b: Row, c: Row) -> Update:
    step = dt.f32(0)
    decay = lang.exp(step * a.f32(0))
    return Update(
        lambda i: (c.f32(i), b.f32(i)),
        lambda j, _: (x.f32(j) * step,),
        lambda state, keys, values: _decayed(state, decay, keys[1], values[0]),
        decay,
    )


MAMBA_2 = Rule(_mamba_2, chunks=True)


def ssm_scan(
    s: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, ids: Tensor | None = None, K: int | None = None
) -> tuple[Tensor, Tensor]:
    """Mamba's scan. s (slots, H, P, N), x (B, T, H, P), dt (B, T, H), A (H, 1) for Mamba 2 or (H, N) for Mamba 1,
    B and C (B, T, G, N), ids (B,) -> y (B, T, H, P) and the new state (B, H, P, N).

    Sequence b starts from S = s[ids[b]], or s[b] with no ids; an id outside `s` is an error when a result is read. For
    each token and head, with d = softplus(dt): S[p, n] = S[p, n] * exp(d * A[n]) + d * x[p] * B[n], then y = S @ C.
    Head h uses group h // (H / G). With `K` the state is (K, B, H, P, N): see `gated_delta_net`.
    """
    check_tensors("ssm_scan", s, x, dt, A, B, C)
    picks = [] if ids is None else [ids]
    check_indices("ssm_scan", *picks)
    if not (
        s.ndim == x.ndim == B.ndim == 4
        and s.shape[1:3] == x.shape[2:]
        and dt.shape == x.shape[:3]
        and A.shape in ((x.shape[2], 1), (x.shape[2], s.shape[3]))
        and B.shape == C.shape == (*x.shape[:2], B.shape[2], s.shape[3])
        and _divides(B.shape[2], x.shape[2])
        and (s.shape[:1] if ids is None else ids.shape) == x.shape[:1]
    ):
        wanted = "s (slots, H, P, N), x (B, T, H, P), dt (B, T, H), A (H, 1 or N), B and C (B, T, G, N) and ids (B,)"
        raise _shape_error("ssm_scan", f"{wanted}, where G divides H", s, x, dt, A, B, C, *picks)
    if s.shape[0] == 0 and x.shape[0] != 0:
        raise RangeError(f"ssm_scan: every id is out of range for states of shape {s.shape}")
    rule = MAMBA_2 if A.shape[1] == 1 else Rule(_mamba_1)
    steps = elementwise("step_size", step_size, dtypes.F32, dt)  # a separate op, so that it vectorizes over heads
    streams = [x, steps[..., None], broadcast_to(A, (*x.shape[:2], *A.shape)), B, C]
    return _recur("ssm_scan", rule, s, streams, snapshots=K, ids=picks)


def _query_scale(q: Row) -> Value:
    return 1.0 / lang.sqrt(q.size.cast(F32))


def _delta_by_head(v: Row, g: Row, beta: Row, q: Row, k: Row) -> Update:
    decay, rate, scale = lang.exp(g.f32(0)), beta.f32(0), _query_scale(q)
    return Update(
        lambda i: (q.f32(i) * scale, k.f32(i)),
        lambda j, known: ((v.f32(j) - known * decay) * rate,),
        lambda state, keys, values: _decayed(state, decay, keys[1], values[0]),
        decay,
        -decay * rate,
    )


DELTA_BY_HEAD = Rule(_delta_by_head, probes=True, tiled=True, chunks=True)


def _delta_by_channel(v: Row, g: Row, beta: Row, q: Row, k: Row) -> Update:
    rate, scale = beta.f32(0), _query_scale(q)

    def keys(i: Value) -> Values:
        decay = lang.exp(g.f32(i))
        return q.f32(i) * scale, decay, k.f32(i), k.f32(i) * decay

    return Update(
        keys,
        lambda j, known: ((v.f32(j) - known) * rate,),
        lambda state, keys, values: _decayed(state, keys[1], keys[2], values[0]),
    )


DELTA_BY_CHANNEL = Rule(_delta_by_channel, probes=True, tiled=True)


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, K: int | None = None
) -> tuple[Tensor, Tensor]:
    """The gated delta rule. q and k (B, T, Hk, Dk), v (B, T, H, Dv), g (B, T, H, 1 or Dk), beta (B, T, H, 1),
    state (B, H, Dv, Dk) -> the output (B, T, H, Dv) and the new state.

    For each token and head: S = S * exp(g); S = S + outer(beta * (v - S @ k), k); output = S @ q / sqrt(Dk).
    Head h uses head h % Hk of q and k, which may also have fewer sequences, each for a run of the others'.
    With `K`, the state that is returned has a first axis of K snapshots: number n is the state n tokens before the
    end, or the given state if there are not that many.
    """
    check_tensors("gated_delta_net", q, k, v, g, beta, state)
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and all(x.shape[1::2] == (v.shape[1], k.shape[3]) for x in (q, k))
        and all(_divides(x.shape[axis], v.shape[axis]) for x in (q, k) for axis in (0, 2))
        and g.shape in ((*v.shape[:3], 1), (*v.shape[:3], k.shape[3]))
        and beta.shape == (*v.shape[:3], 1)
        and state.shape == (v.shape[0], *v.shape[2:], k.shape[3])
    ):
        wanted = "q and k (B, T, Hk, Dk), v (B, T, H, Dv), g (B, T, H, 1 or Dk), beta (B, T, H, 1)"
        raise _shape_error(
            "gated_delta_net", f"{wanted} and state (B, H, Dv, Dk), where Hk divides H", q, k, v, g, beta, state
        )
    rule = DELTA_BY_HEAD if g.shape[3] == 1 else DELTA_BY_CHANNEL
    return _recur("gated_delta_net", rule, state, [v, g, beta, q, k], snapshots=K)


def _linear_attention(v: Row, k: Row, q: Row, g: Row, scale: Value) -> Update:
    return Update(
        lambda i: (q.f32(i) * scale, g.f32(i), k.f32(i)),
        lambda j, _: (v.f32(j),),
        lambda state, keys, values: _decayed(state, keys[1], keys[2], values[0]),
    )


def gated_linear_attn(
    k: Tensor, v: Tensor, q: Tensor, g: Tensor, state: Tensor, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """k, v, q and g (B * T, H, D) or (B, T, H, D), state (B, H, D, D) or (B, H * D * D) -> an output like `v`, and the
    new state. For each token and head: S[i, j] = S[i, j] * g[i] + k[i] * v[j], then output = scale * q @ S.
    """
    rule = Rule(_linear_attention, keys_last=False)
    return _recur_square("gated_linear_attn", rule, state, [v, k, q, g], scalars=[real("scale", scale)])


def _wkv6(v: Row, k: Row, r: Row, td: Row, tf: Row) -> Update:
    def element(state: Value, keys: Values, values: Values) -> tuple[Value, Value]:
        _, decay, key, favoured = keys
        return lang.fma(key, values[0], state * decay), lang.fma(favoured, values[0], state)

    return Update(lambda i: (r.f32(i), td.f32(i), k.f32(i), k.f32(i) * tf.f32(i)), lambda j, _: (v.f32(j),), element)


def rwkv_wkv6(k: Tensor, v: Tensor, r: Tensor, tf: Tensor, td: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """k, v, r and td (B * T, H, D) or (B, T, H, D), tf (H, D), state (B, H, D, D) or (B, H * D * D) -> an output like
    `v`, and the new state. For each token and head: output[j] = Σ_i r[i] * (S[i, j] + tf[i] * k[i] * v[j]), then
    S[i, j] = S[i, j] * td[i] + k[i] * v[j].
    """
    check_tensors("rwkv_wkv6", tf, v)
    if tf.shape != v.shape[-2:]:
        raise _shape_error("rwkv_wkv6", "tf (H, D) and v (..., H, D)", tf, v)
    return _recur_square("rwkv_wkv6", Rule(_wkv6, keys_last=False), state, [v, k, r, td, broadcast_to(tf, v.shape)])


def _wkv7(v: Row, r: Row, w: Row, k: Row, a: Row, b: Row) -> Update:
    def element(state: Value, keys: Values, values: Values) -> tuple[Value, Value]:
        new = lang.fma(keys[3], values[1], lang.fma(keys[2], values[0], state * keys[1]))
        return new, new

    return Update(lambda i: [x.f32(i) for x in (r, w, k, b, a)], lambda j, known: (v.f32(j), known), element)


def rwkv_wkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """r, w, k, v, a and b (B * T, H, D) or (B, T, H, D), state (B, H, D, D) or (B, H * D * D) -> an output like `v`,
    and the new state. For each token and head: S = S * w + outer(v, k) + outer(S @ a, b), then output = S @ r.
    """
    return _recur_square("rwkv_wkv7", Rule(_wkv7, probes=True), state, [v, r, w, k, a, b])


def _divides(part: int, whole: int) -> bool:
    return whole == 0 or isinstance(quotient(whole, part), int) or part == 1


def _shape_error(name: str, wanted: str, *xs: Tensor) -> ShapeError:
    return ShapeError(f"{name} takes {wanted}, not shapes {', '.join(str(x.shape) for x in xs)}")


def _recur_square(
    name: str, rule: Rule, state: Tensor, streams: Sequence[Tensor], scalars: Sequence[float] = ()
) -> tuple[Tensor, Tensor]:
    """The ops whose operands all have one shape, in which ggml puts the sequences end to end."""
    check_tensors(name, state, *streams, axes=2)
    shape, sequences = streams[0].shape, state.shape[0]
    count, size = shape[-2:]
    tokens = shape[1] if len(shape) == 4 else 0 if shape[0] == 0 else quotient(shape[0], sequences)
    if (
        tokens is None
        or shape[:-2] not in ((sequences, tokens), (sequences * tokens,))
        or any(x.shape != shape for x in streams)
        or state.shape[1:] not in ((count, size, size), (count * size * size,))
    ):
        wanted = "operands of one shape, (B * T, H, D) or (B, T, H, D), and a state (B, H, D, D) or (B, H * D * D)"
        raise _shape_error(name, wanted, *streams, state)
    split = [x.reshape(sequences, tokens, count, size) for x in streams]
    output, new = _recur(name, rule, state.reshape(sequences, count, size, size), split, scalars)
    return output.reshape(shape), new.reshape(state.shape)


def _recur(
    name: str,
    rule: Rule,
    state: Tensor,
    streams: Sequence[Tensor],
    scalars: Sequence[float] = (),
    snapshots: int | None = None,
    ids: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """The first stream has the output's shape. Both results are views of one node."""
    check_fixed(name, *state.shape[2:])
    values, keys = state.shape[2:] if rule.keys_last else state.shape[:1:-1]
    kept = 1 if snapshots is None else whole_number("K", snapshots)
    if kept < 1:
        raise ArgumentError(f"{name} keeps at least one snapshot, not K={kept}")
    if keys > MAX_KEYS:
        raise UnsupportedError(f"{name} takes heads of up to {MAX_KEYS} keys, not {keys}")
    shape: Shape = streams[0].shape
    states = as_shape((*([] if snapshots is None else [kept]), shape[0], *state.shape[1:]))
    if 0 in states:
        return full_like(state, 0.0, shape), full_like(state, 0.0, states)
    # Two bindings are for the result and the status record. The last two streams of an op this wide have one shape.
    if len({x._ref.node for x in (state, *streams, *ids)}) > state._ref.node.device.bindings - 2:
        pair = concat([x.astype(dtypes.F32)[None] for x in streams[-2:]])
        streams = [*streams[:-2], pair[0], pair[1]]
    op = scan_schedule(name, recurrence.batch, Heads(rule, keys, values), streams=len(streams), has_ids=bool(ids))
    inputs = [(x, Read.STORED) for x in (state, *streams)]
    size = product(states) + product(shape)
    both = apply(op, (size,), dtypes.F32, inputs, [kept, *scalars], indices=ids)
    views = View.of(shape, 0 if 0 in shape else product(states)), View.of(states)
    output, new = (with_gradient(name, with_view(both, view), (both, None)) for view in views)
    return output, new


def scan_schedule(
    name: str, template: Callable[..., None], heads: Heads, in_place: bool = False, **options: Any
) -> Schedule:
    """A recurrence's op, with the chunked kernel for a GPU's prompts if its rule has one."""
    subject = f"the recurrence {heads.rule.update.__name__.strip('_')} with heads of {heads.values} by {heads.keys}"
    tuned = Tuned(subject, partial(_small_problem, heads), partial(_variants, template)) if heads.rule.chunks else None
    return Schedule(name, template, (("heads", heads), *options.items()), in_place, tuned=tuned)


def _variants(
    template: Callable[..., None], caps: Capabilities, *_: Any, heads: Heads, **__: Any
) -> Sequence[Callable[..., None]]:
    if not (chunked := Chunked.fitting(caps, heads)):
        return ()
    return [partial(template, form=form) for form in (Form(leaves_prompts=True), Form(chunked=chunked))]


def _small_problem(heads: Heads, device: Device) -> Any:
    """For graph/self_test.py. Each rule that chunks takes values, two numbers for each head, and two keys."""
    rng, counts, near = np.random.default_rng(0), (2, 37, 2), heads.keys**-0.5
    ranges = (-1, 1, heads.values), (-0.2, 0, 1), (0, 1, 1), (-near, near, heads.keys), (-near, near, heads.keys)
    streams = [tensor(rng.uniform(low, high, (*counts, size)), "f32", device) for low, high, size in ranges]
    state = tensor(rng.uniform(-1, 1, (2, 2, heads.values, heads.keys)), "f32", device)
    results = _recur("scan", heads.rule, state, streams)
    return np.concatenate([each.numpy().ravel() for each in results])
