"""The indexer of DeepSeek's sparse attention (DSA): a cheap attention whose scores pick the keys for the real one."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.nn.gpt2_block import LayerNorm
from ggjit.nn.linear import Linear, Linears
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.core.define import elementwise
from ggjit.ops.indexer import indexer_top_k, indexer_write
from ggjit.ops.paged_attention import Picks
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEAD_SIZE, MAX_HEADS

NORM_EPS = 1e-6
MAX_TOP_K = 1 << 16
PICKS = "picks"  # the name under which they are carried to later layers


def key_type(weights: Weights) -> dtypes.DType:
    """Caches that are small anyway are not quantized."""
    return dtypes.F32 if weights.cache_type == dtypes.F32 else dtypes.F16


@dataclass(frozen=True)
class Indexer:
    """It leaves out the reference's Hadamard rotation and its positive factors, which change no ranking."""

    query: Linear
    key_and_weights: Linears
    norm: LayerNorm
    rotary: Rotary
    state: CacheSpec
    top_k: int
    context: int
    shared: bool  # the next layer uses its picks

    @staticmethod
    def load(weights: Weights, layer: str, query_rank: int, rotary: Rotary, shared: bool) -> Indexer:
        settings, name = weights.settings, f"{layer}.indexer"
        heads = settings.count("attention.indexer.head_count", most=MAX_HEADS)
        size = settings.count("attention.indexer.key_length", least=rotary.options["n_dims"], most=MAX_HEAD_SIZE)
        gain, bias = (weights.vector(f"{name}.k_norm.{part}", size) for part in ("weight", "bias"))
        return Indexer(
            Linear.load(weights, f"{name}.attn_q_b", heads * size, query_rank),
            Linears.load(weights, {f"{name}.attn_k": size, f"{name}.proj": heads}, weights.width),
            LayerNorm(gain, bias, NORM_EPS),
            rotary,
            weights.declare(CacheSpec(layer, "pages", (size, PAGE), key_type(weights), optional=True)),
            min(settings.count("attention.indexer.top_k", most=MAX_TOP_K), weights.context),
            weights.context,
            shared,
        )

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Picks:
        (key, weights), paging = self.key_and_weights(x), batch.paging(self.state)  # (tokens, size), (tokens, heads)
        key = self.rotary(self.norm(key)[:, None], batch.positions)[:, 0]
        cache = batch.states[self.state] = indexer_write(batch.states[self.state], key, paging)
        q = self.rotary(self.query(query_latent).reshape(*weights.shape, -1), batch.positions)  # (tokens, heads, size)
        positions = indexer_top_k(q, weights, cache, paging, self.top_k, self.context)
        batch.carried.pop(PICKS, None)
        if self.shared:
            batch.carried[PICKS] = positions.astype("f32")  # the type of all that passes between layers
        return _picks(positions, batch)


def earlier_picks(x: Tensor, query_latent: Tensor, batch: Batch) -> Picks:
    """In place of an `Indexer`, for a layer that shares the last one's."""
    return _picks(batch.carried[PICKS].astype("i32"), batch)


def _picks(positions: Tensor, batch: Batch) -> Picks:
    top = positions.shape[1] - 1
    return Picks(positions, elementwise("last_pick", lambda at: lang.minimum(at, top), dtypes.I32, batch.positions))
