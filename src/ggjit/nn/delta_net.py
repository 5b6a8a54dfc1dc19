"""Gated DeltaNet: a short causal convolution, and then a matrix for each head that every token corrects."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ggjit import dtypes, lang, ops
from ggjit.kernels.core.operands import Column, Operand, Row
from ggjit.kernels.recurrent.recurrence import MAX_KEYS
from ggjit.lang import Value
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map, row_map
from ggjit.ops.ragged_batch import causal_conv, save_recent_rows, scan
from ggjit.ops.recurrences import DELTA_BY_HEAD, step_size
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEADS, Settings, TensorRule

UNIT_EPS = 1e-6  # fixed in transformers; llama.cpp takes the norms', which is the same in published models
MAX_TAPS = 32  # the convolution is unrolled


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    heads: int  # of values. Head h uses key head h % key_heads.
    size: int  # of either
    taps: int

    @staticmethod
    def read(settings: Settings) -> DeltaShape:
        key_heads, heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank", most=MAX_HEADS)
        size = settings.count("ssm.state_size", most=MAX_KEYS)
        if heads % key_heads:
            raise settings.invalid("ssm.group_count", key_heads, f"a divisor of the {heads} value heads")
        if (inner := settings.count("ssm.inner_size")) != heads * size:
            raise settings.invalid("ssm.inner_size", inner, f"{heads * size}, for {heads} value heads of {size}")
        return DeltaShape(key_heads, heads, size, settings.count("ssm.conv_kernel", least=2, most=MAX_TAPS))

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return (2 * self.key_heads + self.heads) * self.size


@dataclass(frozen=True)
class DeltaNet:
    shape: DeltaShape
    inputs: Linears  # to the channels, the output's gate, beta and alpha
    taps: Tensor  # (taps, channels)
    step_bias: Tensor
    log_decay: Tensor  # for a step of 1
    norm: Norm
    output: Linear
    recent: CacheSpec
    matrices: CacheSpec

    @staticmethod
    def load(weights: Weights, layer: str, shape: DeltaShape) -> DeltaNet:
        width, heads, size, channels = weights.width, shape.heads, shape.size, shape.channels
        groups = {
            f"{layer}.attn_qkv_gate": {f"{layer}.attn_qkv": channels, f"{layer}.attn_gate": heads * size},
            f"{layer}.ssm_beta_alpha": {f"{layer}.ssm_beta": heads, f"{layer}.ssm_alpha": heads},
        }
        return DeltaNet(
            shape,
            Linears.load_groups(weights, groups, width),
            weights.copy(weights.find(f"{layer}.ssm_conv1d.weight", channels, shape.taps).astype("f32").T),
            weights.vector(f"{layer}.ssm_dt.bias", heads),
            weights.vector(f"{layer}.ssm_a", heads),
            Norm.load(weights, f"{layer}.ssm_norm", size, weights.rms_eps),
            Linear.load(weights, f"{layer}.ssm_out", width, heads * size),
            weights.declare(CacheSpec(layer, "slots", (shape.taps - 1, channels), dtypes.F32)),
            weights.declare(CacheSpec(layer, "slots", (heads, size, size), dtypes.F32)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, keys, states, spans = x.shape[0], self.shape.key_heads, batch.states, batch.spans
        channels, gate, beta, alpha = self.inputs(x)
        qkv = ops.silu(causal_conv(channels, self.taps, states[self.recent], spans)).reshape(
            tokens, -1, self.shape.size
        )
        states[self.recent] = save_recent_rows(channels, states[self.recent], spans)
        qk, v = _unit(qkv[:, : 2 * keys]), qkv[:, 2 * keys :]
        rates = _rates(alpha, beta, self.step_bias, self.log_decay)[..., None]
        streams = v, rates[:, 0], rates[:, 1], qk[:, :keys], qk[:, keys:]
        y, states[self.matrices] = scan(DELTA_BY_HEAD, streams, states[self.matrices], spans)
        return self.output(ops.swiglu(gate.reshape(y.shape), self.norm(y)).reshape(tokens, -1))


def _unit(x: Tensor) -> Tensor:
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


def delta_weights(width: int, shape: DeltaShape, joined: bool) -> list[TensorRule]:
    """The checkpoint rules for one layer. If `joined`, GGUF stores the input matrices in pairs.

    A checkpoint has each key head's value heads side by side, and GGUF has them tiled.
    """
    heads, inner, channels = shape.heads, shape.heads * shape.size, shape.channels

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
        TensorRule("ssm_norm.weight", "linear_attn.norm.weight", (shape.size,)),
        TensorRule("ssm_out.weight", "linear_attn.out_proj.weight", (width, inner), lambda x: tiled(x, 1)),
    ]
