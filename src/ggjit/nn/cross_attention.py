"""Cross-attention to an encoder's result, and the decoder layer that has it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.lang import Value
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import Map, Mixer
from ggjit.nn.linear import Linear, Linears
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.ops.paged_attention import Paging, paged_attention
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch


@dataclass(frozen=True)
class CrossAttention:
    """The encoder's keys and values lie in the same cache as the layer's own, in the pages of `Batch.audio_pages`."""

    shape: AttentionShape
    query: Linear
    kv: Linears
    output: Linear
    state: CacheSpec
    frames: int

    @staticmethod
    def load(weights: Weights, layer: str, own: Attention, frames: int) -> CrossAttention:
        name, shape, width = f"{layer}.cross_attn", own.shape, weights.width
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        query = Linear.load(weights, f"{name}_q", queries, width)
        kv = Linears.load(weights, {f"{name}_k": keys, f"{name}_v": keys}, width)
        output = Linear.load(weights, f"{name}_output", width, queries)
        return CrossAttention(shape, query, kv, output, own.attend.state, frames)

    def keys_and_values(self, encoded: Tensor) -> list[Tensor]:
        return [y.reshape(self.frames, -1, self.shape.size) for y in self.kv(encoded)]  # (frames, kv_heads, size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.audio_pages is not None
        q = self.query(x).reshape(x.shape[0], -1, self.shape.size)  # (tokens, heads, size)
        paging = Paging(batch.positions, batch.spans.sequences, batch.audio_pages)

        def last(at: Sequence[Value], positions: object) -> Value:
            return lang.const(self.frames - 1, lang.I32)

        if "last frame" not in batch.derived:
            batch.derived["last frame"] = index_map("last_frame", last, q.shape[:1], dtypes.I32, batch.positions)
        limits = batch.derived["last frame"]
        y = paged_attention(q, batch.states[self.state], paging, self.shape.size**-0.5, limits=limits)
        return self.output(y.reshape(x.shape[0], -1))


@dataclass(frozen=True)
class CrossLayer:
    """A pre-norm decoder layer with cross-attention between its own attention and its MLP."""

    attention_norm: Map
    attention: Mixer
    cross_norm: Map
    cross: Mixer
    mlp_norm: Map
    mlp: Map

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = x + self.attention(self.attention_norm(x), batch)  # (tokens, width)
        x = batch.wanted(x + self.cross(self.cross_norm(x), batch), last)
        return x + self.mlp(self.mlp_norm(x))
