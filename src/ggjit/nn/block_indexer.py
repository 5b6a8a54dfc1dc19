"""Qwen's sparse attention: a cheap score picks whole blocks of keys, and a token also sees its own unfinished block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggjit import dtypes, lang, ops
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.core.operands import Operand
from ggjit.lang import I32, Value
from ggjit.nn.indexer import MAX_TOP_K
from ggjit.nn.linear import Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.short_conv import CausalConv
from ggjit.ops import Tensor
from ggjit.ops.core.define import elementwise, full_like, index_map
from ggjit.ops.indexer import indexer_top_k, indexer_write
from ggjit.ops.paged_attention import Picks
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEAD_SIZE, MAX_HEADS

RATIOS = 2, 4, 8, 16, 32  # tokens in a block, which a page must hold whole


@dataclass(frozen=True)
class BlockIndexer:
    """A block's key is the mean of its tokens', normalized and rotated to the position of the first."""

    query_key: Linears
    mean: CausalConv
    norms: tuple[Norm, ...]  # of the queries and of the keys
    rotary: Rotary
    state: CacheSpec
    ratio: int
    blocks: int  # that a token picks
    context: int

    @staticmethod
    def load(weights: Weights, layer: str, rotary: Rotary, ratio: int) -> BlockIndexer:
        settings, name = weights.settings, f"{layer}.indexer"
        heads = settings.count("attention.indexer.head_count", most=MAX_HEADS)
        size = settings.count("attention.indexer.key_length", least=rotary.options["n_dims"], most=MAX_HEAD_SIZE)
        budget = settings.count("attention.indexer.top_k", most=MAX_TOP_K)
        if ratio not in RATIOS or budget % ratio:
            raise settings.invalid("attention.compress_ratios", ratio, f"one of {RATIOS} that divides {budget}")
        recent = weights.declare(CacheSpec(layer, "slots", (ratio - 1, size), dtypes.F32))
        return BlockIndexer(
            Linears.load(weights, {f"{name}.q_proj": heads * size, f"{name}.k_proj": size}, weights.width),
            CausalConv(weights.copy(ops.tensor(np.full((ratio, size), 1 / ratio, np.float32))), None, recent),
            tuple(Norm.load(weights, f"{name}.{each}_norm", size, weights.rms_eps) for each in "qk"),
            rotary,
            weights.declare(CacheSpec(layer, "pages", (size, PAGE // ratio), dtypes.F32)),
            ratio,
            -(-min(budget, weights.context) // ratio),
            weights.context,
        )

    def __call__(self, x: Tensor, batch: Batch) -> Picks:
        (q, k), paging, rotary = self.query_key(x), batch.paging(self.state), self.rotary.for_batch(batch)
        tokens, ratio, most = x.shape[0], self.ratio, self.blocks
        starts = elementwise("block_start", lambda at: at - at % ratio, dtypes.I32, batch.positions)
        k = rotary(self.norms[1](self.mean(k, batch))[:, None], starts)[:, 0]
        cache = batch.states[self.state] = indexer_write(batch.states[self.state], k, paging)
        q = rotary(self.norms[0](q.reshape(tokens, -1, k.shape[1])), batch.positions)  # (tokens, heads, size)
        blocks = indexer_top_k(q, full_like(q, 1.0, q.shape[:2]), cache, paging, most, self.context)

        def passed_over(position: Value) -> Value:
            return lang.maximum((position + 1) // ratio - most, 0) * ratio

        def key(at: Sequence[Value], blocks: Operand, positions: Operand) -> Value:
            token, column = at[0], at[1].cast(I32)
            picked = lang.maximum(blocks[token, lang.minimum(at[1] // ratio, most - 1)] * ratio + column % ratio, -1)
            return lang.select(column < most * ratio, picked, column + passed_over(positions[token]))

        keys = index_map("block_keys", key, (tokens, (most + 1) * ratio - 1), dtypes.I32, blocks, batch.positions)
        return Picks(keys, elementwise("last_key", lambda at: at - passed_over(at), dtypes.I32, batch.positions))
