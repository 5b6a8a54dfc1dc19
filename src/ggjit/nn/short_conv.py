"""The short causal convolution of each channel along a sequence, and LFM2's gated block around it."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import dtypes
from ggjit.nn.linear import Linear
from ggjit.ops import Tensor
from ggjit.ops.ragged_batch import causal_conv, save_recent_rows
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import Settings, TensorRule

MAX_TAPS = 32  # the convolution is unrolled


def tap_count(settings: Settings, key: str, default: int | None = None) -> int:
    return settings.count(key, default, least=2, most=MAX_TAPS)


@dataclass(frozen=True)
class CausalConv:
    taps: Tensor  # (taps, channels)
    bias: Tensor | None
    recent: CacheSpec  # the inputs that the next token's taps reach

    @staticmethod
    def load(weights: Weights, layer: str, name: str, channels: int, taps: int, dilation: int = 1) -> CausalConv:
        weight, bias = f"{layer}.{name}.weight", f"{layer}.{name}.bias"
        return CausalConv(
            weights.copy(weights.find(weight, channels, taps).astype("f32").T),
            weights.vector(bias, channels) if bias in weights else None,
            weights.declare(CacheSpec(layer, "slots", ((taps - 1) * dilation, channels), dtypes.F32)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        state = batch.states[self.recent] = save_recent_rows(x, batch.states[self.recent], batch.spans)
        y = causal_conv(x, self.taps, state, batch.spans)  # (tokens, channels)
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class ShortConv:
    """A convolution with one gate before it and one after."""

    inputs: Linear
    conv: CausalConv
    output: Linear

    @staticmethod
    def load(weights: Weights, layer: str) -> ShortConv:
        width, taps = weights.width, tap_count(weights.settings, "shortconv.l_cache")
        return ShortConv(
            Linear.load(weights, f"{layer}.shortconv.in_proj", 3 * width, width),
            CausalConv.load(weights, layer, "shortconv.conv", width, taps),
            Linear.load(weights, f"{layer}.shortconv.out_proj", width, width),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        parts = self.inputs(x).reshape(x.shape[0], 3, -1)  # (tokens, 3, width)
        return self.output(parts[:, 1] * self.conv(parts[:, 0] * parts[:, 2], batch))


def conv_weights(name: str, source: str, channels: int, taps: int, bias: bool = False) -> list[TensorRule]:
    """The checkpoint rules for a `CausalConv`. ggml convolves only in f32."""
    weight = TensorRule(f"{name}.weight", f"{source}.weight", (channels, 1, taps), lambda x: x[:, 0].astype("f32"))
    return [weight, TensorRule(f"{name}.bias", f"{source}.bias", (channels,))] if bias else [weight]
