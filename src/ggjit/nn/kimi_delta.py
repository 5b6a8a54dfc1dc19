"""Kimi's delta attention (KDA): DeltaNet with a decay for each element of a key, and gates of low rank."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import dtypes, ops
from ggjit.kernels.recurrent.recurrence import MAX_KEYS
from ggjit.nn.delta_net import sigmoid_gate, unit
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.nn.short_conv import CausalConv, tap_count
from ggjit.ops import Tensor
from ggjit.ops.core.define import elementwise
from ggjit.ops.ragged_batch import scan
from ggjit.ops.recurrences import DELTA_BY_CHANNEL, step_size
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEADS, TensorRule, linear


@dataclass(frozen=True)
class KimiDelta:
    inputs: Linears  # to q, k and v, to the steps' and the gate's low rank, and to beta
    conv: CausalConv
    step: Linear
    step_bias: Tensor
    log_decay: Tensor  # (heads, 1), for a step of 1
    gate: Linear
    norm: Norm
    output: Linear
    matrices: CacheSpec

    @staticmethod
    def load(weights: Weights, layer: str) -> KimiDelta:
        settings, width = weights.settings, weights.width
        heads = settings.count("kda.head_count", settings.count("attention.head_count"), most=MAX_HEADS)
        size, taps = settings.count("kda.head_dim", most=MAX_KEYS), tap_count(settings, "ssm.conv_kernel")
        inner = heads * size
        groups = {f"{layer}.attn_qkv": {f"{layer}.attn_{x}": inner for x in "qkv"}}
        small = {f"{layer}.ssm_f_a": size, f"{layer}.ssm_g_a": size, f"{layer}.ssm_beta": heads}
        convolutions = (weights.find(f"{layer}.ssm_conv1d_{x}.weight", inner, 1, taps) for x in "qkv")
        joined = ops.concat([each[:, 0].astype("f32") for each in convolutions])
        recent = weights.declare(CacheSpec(layer, "slots", (taps - 1, 3 * inner), dtypes.F32))
        return KimiDelta(
            Linears((*Linears.load_groups(weights, groups, width).stacks, *Linears.load(weights, small, width).stacks)),
            CausalConv(weights.copy(joined.T), None, recent),
            Linear.load(weights, f"{layer}.ssm_f_b", inner, size),
            weights.vector(f"{layer}.ssm_dt.bias", inner),
            weights.vector(f"{layer}.ssm_a", heads, 1),
            Linear.load(weights, f"{layer}.ssm_g_b", inner, size),
            Norm.load(weights, f"{layer}.ssm_norm", size, weights.rms_eps),
            Linear.load(weights, f"{layer}.attn_output", width, inner),
            weights.declare(CacheSpec(layer, "slots", (heads, size, size), dtypes.F32)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        *channels, step, gate, beta = self.inputs(x)
        tokens, heads = beta.shape
        qkv = ops.silu(self.conv(ops.concat(channels, 1), batch)).reshape(tokens, 3 * heads, -1)
        qk, v = unit(qkv[:, : 2 * heads]), qkv[:, 2 * heads :]
        steps = elementwise("step_size", step_size, dtypes.F32, self.step(step) + self.step_bias).reshape(v.shape)
        streams = v, steps * self.log_decay, ops.sigmoid(beta)[..., None], qk[:, :heads], qk[:, heads:]
        y, batch.states[self.matrices] = scan(DELTA_BY_CHANNEL, streams, batch.states[self.matrices], batch.spans)
        return self.output(sigmoid_gate(self.gate(gate).reshape(y.shape), self.norm(y)).reshape(tokens, -1))


def kimi_delta_weights(width: int, heads: int, size: int, taps: int) -> list[TensorRule]:
    """The checkpoint rules for one layer."""
    inner = heads * size
    rules = [
        *linear("ssm_beta", "self_attn.b_proj", (heads, width)),
        *linear("attn_output", "self_attn.o_proj", (width, inner)),
        TensorRule("ssm_dt.bias", "self_attn.dt_bias", (inner,)),
        TensorRule("ssm_a", "self_attn.A_log", (1, 1, heads, 1), lambda x: -ops.exp(x.astype("f32"))),
        TensorRule("ssm_norm.weight", "self_attn.o_norm.weight", (size,)),
    ]
    for x in "qkv":
        rules += linear(f"attn_{x}", f"self_attn.{x}_proj", (inner, width))
        source = f"self_attn.{x}_conv1d.weight"
        rules.append(TensorRule(f"ssm_conv1d_{x}.weight", source, (inner, 1, taps), lambda x: x.astype("f32")[None]))
    for x in "fg":
        rules += linear(f"ssm_{x}_a", f"self_attn.{x}_a_proj", (size, width))
        rules += linear(f"ssm_{x}_b", f"self_attn.{x}_b_proj", (inner, size))
    return rules
