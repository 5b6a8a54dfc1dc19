"""Mamba 2: a short causal convolution, and then a matrix for each head that decays and takes in every token."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggjit import dtypes, ops
from ggjit.kernels.recurrent.recurrence import MAX_KEYS
from ggjit.nn.linear import Linear, Norm
from ggjit.nn.short_conv import CausalConv, conv_weights, tap_count
from ggjit.ops import Tensor
from ggjit.ops.core.define import broadcast_to, elementwise
from ggjit.ops.ragged_batch import scan
from ggjit.ops.recurrences import MAMBA_2, step_size
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEADS, Settings, TensorRule, linear

_LIMITS = "ssm.time_step_min", "ssm.time_step_max"  # llama.cpp has no such keys, and no published model needs them


@dataclass(frozen=True)
class MambaShape:
    inner: int  # the elements of all heads
    heads: int
    groups: int  # of heads, which share B and C and are normalized together
    state: int  # for each element
    taps: int

    @staticmethod
    def read(settings: Settings) -> MambaShape:
        inner, keys = settings.count("ssm.inner_size"), ("time_step_rank", "group_count", "state_size", "conv_kernel")
        return MambaShape.named(settings, inner, **dict.fromkeys(f"ssm.{key}" for key in keys))

    @staticmethod
    def named(settings: Settings, inner: int, **defaults: int | None) -> MambaShape:
        """`defaults` has the keys of the other four sizes, in their order."""
        heads, groups, state, taps = defaults.items()
        shape = MambaShape(
            inner,
            settings.count(*heads, most=MAX_HEADS),
            settings.count(*groups),
            settings.count(*state, most=MAX_KEYS),
            tap_count(settings, *taps),
        )
        if inner % shape.heads:
            raise settings.invalid(heads[0], shape.heads, f"a divisor of the inner size, {inner}")
        if shape.heads % shape.groups:
            raise settings.invalid(groups[0], shape.groups, f"a divisor of the {shape.heads} heads")
        return shape

    @property
    def channels(self) -> int:
        """Of x, B and C together."""
        return self.inner + 2 * self.groups * self.state

    def settings(self, config: Settings, limits_key: str = "time_step_limit") -> dict[str, Any]:
        """GGUF's settings, with the config's limits on the step."""
        limits = config.get(limits_key, [0, math.inf])
        if not isinstance(limits, list) or len(limits) != 2:
            raise config.invalid(limits_key, limits, "a least and a greatest step")
        unlimited = 0, math.inf, 1e308, "Infinity", {"__float__": "Infinity"}  # configs have each of these
        given = {key: each for key, each in zip(_LIMITS, limits, strict=True) if each not in unlimited}
        return {
            "ssm.inner_size": self.inner,
            "ssm.time_step_rank": self.heads,
            "ssm.group_count": self.groups,
            "ssm.state_size": self.state,
            "ssm.conv_kernel": self.taps,
            **{key: Settings({limits_key: each}, config.origin).number(limits_key) for key, each in given.items()},
        }

    def weights(
        self, width: int, source: str, conv_bias: bool, bias: bool, output_bias: bool, norm: bool = True
    ) -> list[TensorRule]:
        """The checkpoint rules for one layer."""
        heads, inner = (self.heads,), self.inner
        by_group = TensorRule(
            "ssm_norm.weight", f"{source}.norm.weight", (inner,), lambda x: x.astype("f32").reshape(self.groups, -1)
        )
        return [
            *linear("ssm_in", f"{source}.in_proj", (inner + self.channels + self.heads, width), bias),
            *conv_weights("ssm_conv1d", f"{source}.conv1d", self.channels, self.taps, conv_bias),
            TensorRule("ssm_dt.bias", f"{source}.dt_bias", heads),
            TensorRule("ssm_a", f"{source}.A_log", heads, lambda x: -ops.exp(x.astype("f32"))[:, None]),
            TensorRule("ssm_d", f"{source}.D", heads, lambda x: x.astype("f32")[:, None]),
            *[by_group] * norm,
            *linear("ssm_out", f"{source}.out_proj", (width, inner), output_bias),
        ]


@dataclass(frozen=True)
class Mamba:
    shape: MambaShape
    inputs: Linear  # to the output's gate, the channels and the steps
    conv: CausalConv
    step_bias: Tensor
    step_limits: tuple[float, float]
    log_decay: Tensor  # (heads, 1), for a step of 1
    skip: Tensor  # (inner,): how much of x passes the state by
    norm: Norm | None
    norm_before_gate: bool
    output: Linear
    matrices: CacheSpec

    @staticmethod
    def load(weights: Weights, layer: str, eps: float, norm: bool = True, norm_before_gate: bool = False) -> Mamba:
        shape, width = MambaShape.read(weights.settings), weights.width
        heads, inner, groups = shape.heads, shape.inner, shape.groups
        least, most = map(weights.settings.optional_number, _LIMITS)
        inputs = Linear.load(weights, f"{layer}.ssm_in", inner + shape.channels + heads, width)
        skip = np.repeat(weights.find(f"{layer}.ssm_d", heads, 1).astype("f32").numpy(), inner // heads)
        return Mamba(
            shape,
            inputs,
            CausalConv.load(weights, layer, "ssm_conv1d", shape.channels, shape.taps),
            weights.vector(f"{layer}.ssm_dt.bias", heads),
            (least, most or math.inf),
            weights.vector(f"{layer}.ssm_a", heads, 1),
            weights.copy(ops.tensor(skip)),
            Norm(weights.vector(f"{layer}.ssm_norm.weight", groups, inner // groups), eps) if norm else None,
            norm_before_gate,
            Linear.load(weights, f"{layer}.ssm_out", width, inner),
            weights.declare(CacheSpec(layer, "slots", (heads, inner // heads, shape.state), dtypes.F32)),
        )

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        tokens, inner, heads, groups = hidden.shape[0], self.shape.inner, self.shape.heads, self.shape.groups
        projected = self.inputs(hidden)
        gate, channels = projected[:, :inner], ops.silu(self.conv(projected[:, inner:-heads], batch))
        x, bc = channels[:, :inner], channels[:, inner:].reshape(tokens, 2, groups, -1)
        steps = elementwise("step_size", step_size, dtypes.F32, projected[:, -heads:] + self.step_bias)
        if self.step_limits != (0, math.inf):
            steps = ops.clamp(steps, *self.step_limits)
        decays = broadcast_to(self.log_decay, (tokens, heads, 1))
        streams = x.reshape(tokens, heads, -1), steps[..., None], decays, bc[:, 0], bc[:, 1]
        y, batch.states[self.matrices] = scan(MAMBA_2, streams, batch.states[self.matrices], batch.spans)

        # With one group the rows are the matmul's own, so that all of this fuses into it.
        by_group = (groups, inner // groups) if self.norm and groups > 1 else (inner,)
        y, x, gate = (each.reshape(tokens, *by_group) for each in (y, x, gate))
        y = y + x * self.skip.reshape(by_group)
        if self.norm is None:
            return self.output(ops.swiglu(gate, y))
        norm = Norm(self.norm.weight.reshape(by_group), self.norm.eps)
        y = ops.swiglu(gate, norm(y)) if self.norm_before_gate else norm(ops.swiglu(gate, y))
        return self.output(y.reshape(tokens, inner))
