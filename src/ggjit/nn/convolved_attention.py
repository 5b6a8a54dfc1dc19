"""ZAYA1's attention: queries and keys are convolved along the sequence, and half of the values come a token late."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ggjit import dtypes, ops
from ggjit.errors import UnsupportedError
from ggjit.nn.attention import AttentionShape, PagedAttention
from ggjit.nn.linear import Linear, Linears
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.ops.ragged_batch import recent_rows, save_recent_rows
from ggjit.ops.zaya_attention import add_qk_mean, half_delayed
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch

MAX_TAPS = 8  # the depthwise convolution is unrolled over them
NORM_EPS = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Convolutions:
    """A depthwise one, and then one that mixes the elements of each head."""

    depthwise: Tensor  # (taps, heads, 1, size)
    depthwise_bias: Tensor  # (heads, 1, size)
    grouped: Tensor  # (heads, size, taps * size): all taps in one matmul
    grouped_bias: Tensor  # (heads, 1, size)
    reach: int  # tokens that a result depends on, its own among them

    @staticmethod
    def load(weights: Weights, layer: str, heads: int, size: int) -> Convolutions:
        taps, name = weights.settings.count("ssm.conv_kernel", most=MAX_TAPS), f"{layer}.cca_conv_grp.weight"
        depthwise = weights.find(f"{layer}.ssm_conv1d.weight", heads * size, taps).astype("f32").numpy()
        grouped = weights.find(name, None, heads, size, size).astype("f32").numpy()
        if len(grouped) > MAX_TAPS:
            raise UnsupportedError(f"the tensor {name!r} has {len(grouped):,} taps, and the limit is {MAX_TAPS}")
        biases = [
            weights.vector(f"{layer}.{each}.bias", heads * size).reshape(heads, 1, size)
            for each in ("ssm_conv1d", "cca_conv_grp")
        ]
        return Convolutions(
            weights.copy(ops.tensor(depthwise.T.reshape(taps, heads, 1, size))),
            biases[0],
            weights.copy(ops.tensor(grouped.transpose(1, 2, 0, 3).reshape(heads, size, -1))),
            biases[1],
            taps + len(grouped) - 1,
        )

    def __call__(self, x: Tensor) -> Tensor:
        """(tokens, reach, heads, size) -> (tokens, heads, size)"""
        taps, x, y = len(self.depthwise), x.permute(0, 2, 1, 3), self.depthwise_bias
        for tap in range(taps):
            y = x[:, :, tap : tap + self.reach - taps + 1] * self.depthwise[tap] + y
        rows = y.reshape(*x.shape[:2], -1).permute(1, 0, 2)  # (heads, tokens, the grouped taps * size)
        return (mul_mat_as_stored(self.grouped, rows) + self.grouped_bias).permute(1, 0, 2)


@dataclass(frozen=True)
class ConvolvedAttention:
    shape: AttentionShape
    qkv: Linears  # with one result for each matmul
    state: CacheSpec  # the last rows of those results
    convolve: Convolutions
    lengths: Tensor  # (heads + kv_heads, 1): of queries and keys, once normalized
    rotary: Rotary
    attend: PagedAttention
    output: Linear

    @staticmethod
    def load(weights: Weights, layer: str, shape: AttentionShape, rotary: Rotary, window: int) -> ConvolvedAttention:
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        if keys % 2:
            raise weights.settings.invalid("attention.key_length", shape.size, "even")
        rows = {f"{layer}.attn_q": queries, f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
        stacks = Linears.load_fused(weights, f"{layer}.attn_qkv", rows, weights.width).stacks
        convolve = Convolutions.load(weights, layer, shape.heads + shape.kv_heads, shape.size)
        gains = weights.find(f"{layer}.cca_temp.weight", shape.kv_heads).astype("f32").numpy()
        lengths = np.concatenate([np.ones(shape.heads, np.float32), gains]) * np.float32(math.sqrt(shape.size))
        return ConvolvedAttention(
            shape,
            Linears(tuple(replace(each, sizes=(sum(each.sizes),)) for each in stacks)),
            weights.declare(CacheSpec(layer, "slots", (max(convolve.reach - 1, 1), queries + 2 * keys), dtypes.F32)),
            convolve,
            weights.copy(ops.tensor(lengths[:, None])),
            rotary,
            PagedAttention.load(weights, layer, shape, window),
            Linear.load(weights, f"{layer}.attn_output", weights.width, queries),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, heads, size = x.shape[0], self.shape.heads, self.shape.size
        both, parts, state = heads + self.shape.kv_heads, self.qkv(x), batch.states[self.state]
        projected = ops.concat(parts, 1) if len(parts) > 1 else parts[0]
        rows = recent_rows(projected, state, batch.spans)
        batch.states[self.state] = save_recent_rows(projected, state, batch.spans)

        qk = rows.reshape(*rows.shape[:2], -1, size)[:, -self.convolve.reach :, :both]
        qk = add_qk_mean(self.convolve(qk), qk[:, -1, :heads], qk[:, -1, heads:])  # (tokens, both, size)
        qk = self.rotary.for_batch(batch)(ops.l2_norm(qk, NORM_EPS) * self.lengths, batch.positions)
        v = half_delayed(rows[:, -2:, both * size :].reshape(tokens, 2, 2, -1)).reshape(tokens, -1, size)
        return self.output(self.attend(qk[:, :heads], qk[:, heads:], v, batch))
