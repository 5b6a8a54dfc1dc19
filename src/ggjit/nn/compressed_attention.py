"""DeepSeek-V4's attention layer. See ops/compressed_attention.py."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from ggjit import dtypes, lang, ops
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.nn.indexer import MAX_TOP_K, key_type
from ggjit.nn.latent_attention import MAX_RANK
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.nn.lora import LowRank, adapted
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.compressed_attention import compressed_attention, entries_write, every_entry, pool_groups, window_picks
from ggjit.ops.core.define import elementwise
from ggjit.ops.indexer import indexer_top_k, indexer_write
from ggjit.ops.latent_attention import head_plan, latent_write
from ggjit.ops.matmul import mul_mat_planned
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEADS

RATIOS = "attention.compress_ratios"


def _at_end(rotary: Rotary, size: int) -> Rotary:
    """It rotates the last elements of a head."""
    return rotary.changed(n_offs=size - rotary.options["n_dims"])


@dataclass(frozen=True)
class Compressor:
    """Makes an entry for each token that ends a group. Until then, the group's projections wait in window pages."""

    values_and_gates: Linears
    biases: Tensor  # of the gates, for each place in a group
    norm: Norm
    rotary: Rotary
    recent: CacheSpec

    @staticmethod
    def load(weights: Weights, layer: str, part: str, size: int, ratio: int, groups: int, rotary: Rotary) -> Compressor:
        """An entry draws on the last `groups` groups: 1 or 2."""
        name, width = f"{layer}.{part}_compressor", groups * size
        return Compressor(
            Linears.load(weights, {f"{name}_kv": width, f"{name}_gate": width}, weights.width),
            weights.vector(f"{name}_ape.weight", ratio, width),
            Norm.load(weights, f"{name}_norm", size, weights.rms_eps),
            _at_end(rotary, size),
            weights.declare(CacheSpec(layer, "window", (PAGE, 2 * width), dtypes.F32, groups * ratio)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        paging, back = batch.paging(self.recent), self.biases.shape[0] - 1
        values, gates = self.values_and_gates(x)
        recent = batch.states[self.recent] = latent_write(batch.states[self.recent], values, gates, paging)
        entries = self.norm(pool_groups(recent, self.biases, paging, self.norm.weight.shape[0]))  # (tokens, size)
        starts = elementwise("group_starts", lambda at: lang.maximum(at - back, 0), dtypes.I32, batch.positions)
        return self.rotary(entries[:, None], starts)[:, 0]


@dataclass(frozen=True)
class EntryIndexer:
    """The indexer of nn/indexer.py, with keys that are compressed as the entries are."""

    query: Linear
    head_weights: Linear
    compress: Compressor
    state: CacheSpec
    top_k: int
    context: int

    @staticmethod
    def load(weights: Weights, layer: str, query_rank: int, ratio: int, rotary: Rotary) -> EntryIndexer:
        settings = weights.settings
        heads = settings.count("attention.indexer.head_count", most=MAX_HEADS)
        size = settings.count("attention.indexer.key_length", least=rotary.options["n_dims"], most=MAX_RANK)
        if PAGE % ratio:
            raise settings.invalid(RATIOS, ratio, f"a divisor of {PAGE} in a layer with an indexer")
        return EntryIndexer(
            Linear.load(weights, f"{layer}.indexer.attn_q_b", heads * size, query_rank),
            Linear.load(weights, f"{layer}.indexer.proj", heads, weights.width),
            Compressor.load(weights, layer, "indexer", size, ratio, 2, rotary),
            weights.declare(CacheSpec(layer, "pages", (size, PAGE // ratio), key_type(weights))),
            settings.count("attention.indexer.top_k", most=MAX_TOP_K),
            weights.context,
        )

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Tensor:
        paging, weights = batch.paging(self.state), self.head_weights(x)  # (tokens, heads)
        cache = batch.states[self.state] = indexer_write(batch.states[self.state], self.compress(x, batch), paging)
        q = self.compress.rotary(self.query(query_latent).reshape(*weights.shape, -1), batch.positions)
        return indexer_top_k(q, weights, cache, paging, self.top_k, self.context)


@dataclass(frozen=True)
class Entries:
    """A layer's compressed entries, of which a token sees all that are complete, or those that an indexer picks."""

    compress: Compressor
    indexer: EntryIndexer | None
    state: CacheSpec
    ratio: int
    most: int  # in a sequence

    @staticmethod
    def load(weights: Weights, layer: str, size: int, query_rank: int, ratio: int, rotary: Rotary) -> Entries:
        indexed = any(f"{layer}.indexer.{part}.weight" in weights for part in ("proj", "attn_q_b"))
        return Entries(
            Compressor.load(weights, layer, "attn", size, ratio, 1 + indexed, rotary),
            EntryIndexer.load(weights, layer, query_rank, ratio, rotary) if indexed else None,
            weights.declare(CacheSpec(layer, "pages", (-(-PAGE // ratio), size), key_type(weights))),
            ratio,
            weights.context // ratio + 1,
        )


@dataclass(frozen=True)
class CompressedAttention:
    down: Linears  # to the queries' low-rank form, and to the token's own entry
    norms: tuple[Norm, Norm]  # of those
    query_up: Linear
    rotary: Rotary
    sinks: Tensor
    recent: CacheSpec
    entries: Entries | None
    grouped: Tensor  # (groups, rank, elements of a group of heads): the first half of the output projection
    grouped_change: LowRank | None
    output: Linear

    @staticmethod
    def load(weights: Weights, layer: str, rotary: Rotary, compressed_rotary: Rotary) -> CompressedAttention:
        settings, width, name = weights.settings, weights.width, f"{layer}.attn"
        settings.choice("attention.causal", True)
        heads, query_rank = (
            settings.count("attention.head_count", most=MAX_HEADS),
            settings.count("attention.q_lora_rank"),
        )
        size, ratio = settings.count("attention.key_length", most=MAX_RANK), _ratio(weights)
        window = min(settings.count("attention.sliding_window", most=MAX_TOP_K), weights.context)
        groups, rank = (settings.count(f"attention.output_{key}") for key in ("group_count", "lora_rank"))
        if heads * size % groups:
            raise settings.invalid("attention.output_group_count", groups, f"a divisor of {heads * size}")
        shape = groups * rank, heads * size // groups
        pairs = [
            replace(each, b=each.b.reshape(groups, rank, -1)) for each in weights.loras.take(f"{name}_output_a", *shape)
        ]
        return CompressedAttention(
            Linears.load(weights, {f"{name}_q_a": query_rank, f"{name}_kv": size}, width),
            (
                Norm.load(weights, f"{name}_q_a_norm", query_rank, weights.rms_eps),
                Norm.load(weights, f"{name}_kv_a_norm", size, weights.rms_eps),
            ),
            Linear.load(weights, f"{name}_q_b", heads * size, query_rank),
            _at_end(compressed_rotary if ratio else rotary, size),
            weights.vector(f"{name}_sinks.weight", heads),
            weights.declare(CacheSpec(layer, "window", (PAGE, size), key_type(weights), window)),
            Entries.load(weights, layer, size, query_rank, ratio, compressed_rotary) if ratio else None,
            weights.stack([weights.find(f"{name}_output_a.weight", *shape).reshape(groups, rank, shape[1])]),
            LowRank.load(weights, pairs, groups),
            Linear.load(weights, f"{name}_output_b", width, groups * rank),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, positions, size, groups = x.shape[0], batch.positions, self.recent.shape[1], self.grouped.shape[0]
        low_rank, own = (norm(each) for norm, each in zip(self.norms, self.down(x), strict=True))
        q = self.rotary(ops.rms_norm(self.query_up(low_rank).reshape(tokens, -1, size), self.norms[0].eps), positions)
        own, paging = self.rotary(own[:, None], positions)[:, 0], batch.paging(self.recent)
        cache = batch.states[self.recent] = entries_write(batch.states[self.recent], own, paging, 1)
        recent, compressed = (cache, paging, window_picks(positions, self.recent.window)), None
        if entries := self.entries:
            state, paging, ratio = entries.state, batch.paging(entries.state), entries.ratio
            cache = batch.states[state] = entries_write(batch.states[state], entries.compress(x, batch), paging, ratio)
            picks = entries.indexer(x, low_rank, batch) if entries.indexer else every_entry(positions, entries.most)
            compressed = cache, paging, picks, ratio
        y = compressed_attention(q, self.sinks, size**-0.5, recent, compressed)  # (tokens, heads, size)
        # Values are rotated, being keys too. Turning back by the query's position leaves only their distance from it.
        y = self.rotary(y, elementwise("neg", lambda at: -at, dtypes.I32, positions)).reshape(tokens, groups, -1)
        times = partial(mul_mat_planned, plan=head_plan(positions, groups), slots=groups)
        return self.output(adapted(times(self.grouped, y), self.grouped_change, y, times).reshape(tokens, -1))


def _ratio(weights: Weights) -> int:
    """The tokens in this layer's groups, or 0. Published lists go on to a prediction layer that the file lacks."""
    ratios = weights.settings.get(RATIOS)
    own = ratios[weights.index] if isinstance(ratios, list) and weights.index < len(ratios) else ratios
    if type(own) is not int or not 0 <= own <= MAX_TOP_K:
        raise weights.settings.invalid(RATIOS, ratios, f"a count from 0 to {MAX_TOP_K:,} for each layer")
    return own
