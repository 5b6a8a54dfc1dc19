"""Attention in a layer that has only queries, and reads the keys and values of an earlier layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ggjit.nn.attention import Attention, AttentionShape, PagedAttention, rows_like
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch


@dataclass(frozen=True)
class SharedAttention:
    """It writes no cache of its own, so it may be given only the rows whose results are wanted.

    Where the layers are split, the first such layer of each later device or stage keeps a copy of the cache.
    """

    shape: AttentionShape
    query: Linears
    norm: Norm
    rotary: Rotary | None
    attend: PagedAttention
    output: Linear
    writes_copy: bool

    @staticmethod
    def load(weights: Weights, layer: str, source: Attention | SharedAttention) -> SharedAttention:
        """`source` is the last layer that uses the same cache. The first must be `Attention.shared`."""
        shape, attend, width = source.shape, source.attend, weights.width
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        if elsewhere := weights.declared[attend.state] is not weights.split.layers[weights.index]:
            attend = replace(attend, state=weights.declare(replace(attend.state, layer=layer)))
        # Published files and adapters have matrices for keys and values here, which nothing uses.
        unused = {f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
        if f"{layer}.attn_qkv.weight" in weights:
            query = Linears.load_fused(weights, f"{layer}.attn_qkv", {f"{layer}.attn_q": queries, **unused}, width)
        else:
            query = Linears.load(weights, {f"{layer}.attn_q": queries}, width)
            weights.loras.take_stacked(unused, width)
        weights.pass_over(*(f"{layer}.attn_{each}." for each in ("k", "v", "k_norm")))
        norm = Norm.load(weights, f"{layer}.attn_q_norm", shape.size, weights.rms_eps)
        output = Linear.load(weights, f"{layer}.attn_output", width, queries)
        return SharedAttention(shape, query, norm, source.rotary, attend, output, elsewhere)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.writes_copy:
            self.attend.write_carried(batch)
        q = self.norm(self.query(x)[0].reshape(x.shape[0], -1, self.shape.size))  # (tokens or rows, heads, size)
        if self.rotary:
            q = self.rotary(q, rows_like(q, batch.positions, batch))
        return self.output(self.attend.read(q, batch))
