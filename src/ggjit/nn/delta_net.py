"""Gated DeltaNet: a short causal convolution, and then a matrix for each head that every token corrects."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ggjit import dtypes, lang, ops
from ggjit.kernels.core.operands import Column, Operand, Row
from ggjit.kernels.recurrent.recurrence import MAX_KEYS, Rule
from ggjit.lang import Value
from ggjit.nn.linear import Gate, Linear, Linears, Norm
from ggjit.nn.short_conv import CausalConv, conv_weights, tap_count
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map, row_map
from ggjit.ops.ragged_batch import scan
from ggjit.ops.recurrences import DELTA_BY_HEAD, step_size
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEADS, Settings, TensorRule

UNIT_EPS = 1e-6  # fixed in transformers; llama.cpp takes the norms', which is the same in published models


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    heads: int  # of values
    size: int  # of a head of keys
    value_size: int
    taps: int

    @staticmethod
    def read(settings: Settings) -> DeltaShape:
        key_heads, heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank", most=MAX_HEADS)
        size = settings.count("ssm.state_size", most=MAX_KEYS)
        if heads % key_heads:
            raise settings.invalid("ssm.group_count", key_heads, f"a divisor of the {heads} value heads")
        if (inner := settings.count("ssm.inner_size", most=heads * MAX_KEYS)) % heads:
            raise settings.invalid("ssm.inner_size", inner, f"a multiple of the {heads} value heads")
        return DeltaShape(key_heads, heads, size, inner // heads, tap_count(settings, "ssm.conv_kernel"))

    @property
    def inner(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.key_heads * self.size + self.inner


@dataclass(frozen=True)
class DeltaNet:
    shape: DeltaShape
    rule: Rule
    inputs: Callable[[Tensor], Sequence[Tensor]]  # to the channels, the output's gate, beta and alpha
    conv: CausalConv
    step_bias: Tensor
    log_decay: Tensor  # for a step of 1
    norm: Norm
    output: Linear
    matrices: CacheSpec
    gate: Gate = ops.swiglu

    @staticmethod
    def load(weights: Weights, layer: str, shape: DeltaShape, grouped: bool = False) -> DeltaNet:
        """Value head h uses key head h % key_heads; or if `grouped`, each key head's value heads lie side by side."""
        width, heads, channels = weights.width, shape.heads, shape.channels
        groups = {
            f"{layer}.attn_qkv_gate": {f"{layer}.attn_qkv": channels, f"{layer}.attn_gate": shape.inner},
            f"{layer}.ssm_beta_alpha": {f"{layer}.ssm_beta": heads, f"{layer}.ssm_alpha": heads},
        }
        return DeltaNet(
            shape,
            replace(DELTA_BY_HEAD, tiled=not grouped),
            _load_grouped_inputs(weights, layer, shape) if grouped else Linears.load_groups(weights, groups, width),
            CausalConv.load(weights, layer, "ssm_conv1d", channels, shape.taps),
            weights.vector(f"{layer}.ssm_dt.bias", heads),
            weights.vector(f"{layer}.ssm_a", heads),
            Norm.load(weights, f"{layer}.ssm_norm", shape.value_size, weights.rms_eps),
            Linear.load(weights, f"{layer}.ssm_out", width, shape.inner),
            weights.declare(CacheSpec(layer, "slots", (heads, shape.value_size, shape.size), dtypes.F32)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, keys, inner = x.shape[0], self.shape.key_heads, self.shape.inner
        channels, gate, beta, alpha = self.inputs(x)
        qkv = ops.silu(self.conv(channels, batch))
        qk = unit(qkv[:, :-inner].reshape(tokens, 2 * keys, -1))
        v = qkv[:, -inner:].reshape(tokens, self.shape.heads, -1)
        rates = _rates(alpha, beta, self.step_bias, self.log_decay)[..., None]
        streams = v, rates[:, 0], rates[:, 1], qk[:, :keys], qk[:, keys:]
        y, batch.states[self.matrices] = scan(self.rule, streams, batch.states[self.matrices], batch.spans)
        return self.output(self.gate(gate.reshape(y.shape), self.norm(y)).reshape(tokens, -1))


def sigmoid_gate(gate: Tensor, x: Tensor) -> Tensor:
    return ops.sigmoid(gate) * x


def _load_grouped_inputs(weights: Weights, layer: str, shape: DeltaShape) -> Callable[[Tensor], Sequence[Tensor]]:
    """Each key head's betas and alphas lie together. In older files so do its query, key, values and gates."""
    inner, is_older = shape.inner, f"{layer}.ssm_in.weight" in weights
    rows = {"ssm_in": shape.channels + inner} if is_older else {"attn_qkv": shape.channels, "attn_gate": inner}
    rows = {f"{layer}.{name}": count for name, count in {**rows, "ssm_ba": 2 * shape.heads}.items()}
    linears = Linears.load(weights, rows, weights.width)

    def inputs(x: Tensor) -> Sequence[Tensor]:
        *wide, ba = linears(x)
        ba = ba.reshape(x.shape[0], shape.key_heads, 2, -1).permute(0, 2, 1, 3).reshape(x.shape[0], 2, -1)
        return *(_ungrouped(wide[0], shape, 1) if is_older else wide), ba[:, 0], ba[:, 1]

    return inputs


def _ungrouped(x: Tensor, shape: DeltaShape, axis: int) -> tuple[Tensor, Tensor]:
    """The channels and the gates of a matrix whose `axis` has a query, key, values and gates for each key head."""
    size, values, before = shape.size, shape.inner // shape.key_heads, x.shape[:axis]
    x, after = x.reshape(*before, shape.key_heads, -1, *x.shape[axis + 1 :]), x.shape[axis + 1 :]
    ends = 0, size, 2 * size, 2 * size + values, 2 * size + 2 * values
    *qkv, gate = (x[*[slice(None)] * (axis + 1), a:b].reshape(*before, -1, *after) for a, b in pairwise(ends))
    return ops.concat(qkv, axis), gate


def unit(x: Tensor) -> Tensor:
    """x / sqrt(Σx² + eps). `l2_norm` takes its eps as a floor instead."""

    def body(row: Row, eps: Value) -> Column:
        factor = 1.0 / lang.sqrt(row.sum(lambda j: row.f32(j) * row.f32(j)) + eps)
        return lambda j: row.f32(j) * factor

    return row_map("unit", body, x.shape, dtypes.F32, x, scalars=[UNIT_EPS], reduces=True)


def _rates(alpha: Tensor, beta: Tensor, bias: Tensor, log_decay: Tensor) -> Tensor:
    """(T, 2, H): the logarithm of each head's decay, and how far it corrects its state."""

    def row(at: Sequence[Value], alpha: Operand, beta: Operand, bias: Operand, log_decay: Operand) -> Column:
        a, b = alpha.row(at[:1]), beta.row(at[:1])
        return lambda j: lang.choose(
            at[1].eq(0),
            lambda: step_size(a.f32(j) + bias.row([]).f32(j)) * log_decay.row([]).f32(j),
            lambda: 1.0 / (1.0 + lang.exp(-b.f32(j))),
        )

    shape = (alpha.shape[0], 2, alpha.shape[1])
    return index_map("rates", row, shape, dtypes.F32, alpha, beta, bias, log_decay, by_row=True)


def delta_weights(width: int, shape: DeltaShape, joined: bool = False) -> list[TensorRule]:
    """The checkpoint rules for one layer. If `joined`, GGUF stores the input matrices in pairs.

    A checkpoint has each key head's value heads side by side, and GGUF has them tiled.
    """
    heads, inner, channels = shape.heads, shape.inner, shape.channels

    def tiled(x: Tensor, axis: int = 0) -> Tensor:
        before, size = math.prod(x.shape[:axis]), math.prod(x.shape[axis:]) // heads
        return x.reshape(before, shape.key_heads, -1, size).permute(0, 2, 1, 3).reshape(x.shape)

    def values_tiled(x: Tensor) -> Tensor:
        return ops.concat([x[:-inner], tiled(x[-inner:])])

    def pair(
        name: str, first: TensorRule, second: TensorRule, of_first: Callable[[Tensor], Tensor]
    ) -> list[TensorRule]:
        if not joined:
            return [replace(first, transform=of_first), replace(second, transform=tiled)]

        def both(a: Tensor, b: Tensor) -> Tensor:
            return ops.concat([of_first(a), tiled(b)])

        return [TensorRule(f"{name}.weight", first.sources + second.sources, first.shape, both, last=second.shape)]

    def projection(name: str, theirs: str, rows: int) -> TensorRule:
        return TensorRule(f"{name}.weight", f"linear_attn.in_proj_{theirs}.weight", (rows, width))

    def taps(x: Tensor) -> Tensor:
        return values_tiled(x[:, 0]).astype("f32")  # ggml convolves only in f32

    qkv, gate = projection("attn_qkv", "qkv", channels), projection("attn_gate", "z", inner)
    return [
        *pair("attn_qkv_gate", qkv, gate, values_tiled),
        *pair("ssm_beta_alpha", projection("ssm_beta", "b", heads), projection("ssm_alpha", "a", heads), tiled),
        TensorRule("ssm_conv1d.weight", "linear_attn.conv1d.weight", (channels, 1, shape.taps), taps),
        TensorRule("ssm_dt.bias", "linear_attn.dt_bias", (heads,), tiled),
        TensorRule("ssm_a", "linear_attn.A_log", (heads,), lambda x: -ops.exp(tiled(x).astype("f32"))),
        TensorRule("ssm_norm.weight", "linear_attn.norm.weight", (shape.value_size,)),
        TensorRule("ssm_out.weight", "linear_attn.out_proj.weight", (width, inner), lambda x: tiled(x, 1)),
    ]


def grouped_delta_weights(width: int, shape: DeltaShape) -> list[TensorRule]:
    """`delta_weights` for Qwen3-Next, whose heads keep their order."""
    heads, inner, source = shape.heads, shape.inner, "linear_attn.in_proj_qkvz.weight"
    return [
        TensorRule("attn_qkv.weight", source, (shape.channels + inner, width), lambda x: _ungrouped(x, shape, 0)[0]),
        TensorRule("attn_gate.weight", source, (shape.channels + inner, width), lambda x: _ungrouped(x, shape, 0)[1]),
        TensorRule("ssm_ba.weight", "linear_attn.in_proj_ba.weight", (2 * heads, width)),
        *conv_weights("ssm_conv1d", "linear_attn.conv1d", shape.channels, shape.taps),
        TensorRule("ssm_dt.bias", "linear_attn.dt_bias", (heads,)),
        TensorRule("ssm_a", "linear_attn.A_log", (heads,), lambda x: -ops.exp(x.astype("f32"))),
        TensorRule("ssm_norm.weight", "linear_attn.norm.weight", (shape.value_size,)),
        TensorRule("ssm_out.weight", "linear_attn.out_proj.weight", (width, inner)),
    ]
