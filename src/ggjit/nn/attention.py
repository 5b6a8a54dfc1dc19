"""The attention layer: the Q, K and V projections, attention over the paged cache, and the output projection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ggjit import dtypes, lang, ops
from ggjit.errors import UnsupportedError
from ggjit.kernels.attention.scoring import Mask, ScoreMod, Scoring
from ggjit.kernels.core.operands import Operand
from ggjit.lang import Value
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.ops.packed_attention import packed_attention
from ggjit.ops.paged_attention import NO_WINDOW, Paging, Picks, cache_write, page_layout, paged_attention
from ggjit.ops.ragged_batch import last_positions
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import MAX_HEAD_SIZE, MAX_HEADS, Settings

# Attention's code is unrolled over the query heads that share a key head, so these bound its time to compile. Falcon's
# 71 heads of 64 are the most in a published model.
MAX_GROUP = 128
MAX_GROUP_WIDTH = 1 << 13


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    size: int

    @staticmethod
    def read(settings: Settings, width: int, suffix: str = "") -> AttentionShape:
        """Where layers differ, give each one's own settings. `suffix` ends the keys of a second size of head."""
        heads = settings.count("attention.head_count", most=MAX_HEADS)
        kv_heads = settings.count("attention.head_count_kv", heads)
        size = settings.count(f"attention.key_length{suffix}", width // heads, most=MAX_HEAD_SIZE)
        if heads % kv_heads:
            raise settings.invalid("attention.head_count_kv", kv_heads, f"a divisor of the {heads} attention heads")
        if heads // kv_heads > MAX_GROUP or heads // kv_heads * size > MAX_GROUP_WIDTH:
            raise UnsupportedError(
                f"this model has {heads // kv_heads:,} query heads of size {size:,} for each key head; "
                f"the limits are {MAX_GROUP} heads and {MAX_GROUP_WIDTH:,} elements in all"
            )
        if settings.count(f"attention.value_length{suffix}", size) != size:
            raise UnsupportedError("this model's keys and values differ in size, which ggjit lacks")
        return AttentionShape(heads, kv_heads, size)


def with_all_biases_or_none(weights: Weights) -> Weights:
    """A view in which Q, K and V need their biases in every layer, if any of them has one."""
    biases = [f"attn_{each}.bias" for each in ("q", "k", "v", "qkv")]
    found = any(f"blk.{index}.{bias}" in weights for index in range(len(weights.split.layers)) for bias in biases)
    return weights.requiring(*biases) if found else weights


def rows_like(x: Tensor, values: Tensor, batch: Batch) -> Tensor:
    """Of (tokens,) `values`, those of the rows that `x` has: all, or only the wanted ones."""
    return values if x.shape[0] == values.shape[0] else batch.wanted(values[:, None], True)[:, 0]


@dataclass(frozen=True)
class PagedAttention:
    """A layer's keys and values in the cache, and how its queries weigh them."""

    state: CacheSpec
    scale: float
    sinks: Tensor | None
    causal: bool
    score_mods: Sequence[ScoreMod]
    mask: Mask | None
    carried: tuple[str, ...] = ()  # the names under which later layers get the keys and values, if they share them
    slides: bool = False  # whether the layer has a window, even one that the context never fills

    @staticmethod
    def load(
        weights: Weights,
        layer: str,
        shape: AttentionShape,
        window: int = 0,
        scale: float | None = None,
        *,
        causal: bool = True,
        score_mods: Sequence[ScoreMod] = (),
        mask: Mask | None = None,
    ) -> PagedAttention:
        """With a `window`, a token sees only that many tokens, itself among them.

        Unless both `causal` and the file say so, it sees all tokens, or `window` others on each side. A sequence must
        then be read whole in one pass. `score_mods` and `mask` are as for `paged_attention`.
        """
        causal = causal and weights.settings.flag("attention.causal", True)
        slides = bool(window)
        window += bool(window) and not causal
        window = window if window < weights.context else 0
        page, dtype = page_layout(shape.kv_heads, shape.size, weights.cache_type)
        state = weights.declare(CacheSpec(layer, "window" if window else "pages", page, dtype, window, optional=True))
        name = f"{layer}.attn_sinks.weight"
        sinks = weights.vector(name, shape.heads) if name in weights else None
        scale = shape.size**-0.5 if scale is None else scale
        return PagedAttention(state, scale, sinks, causal, score_mods, mask, slides=slides)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, picks: Picks | None = None) -> Tensor:
        """(tokens, heads, size) and twice (tokens, kv_heads, size), to (tokens, heads * size)."""
        batch.carried.update(zip(self.carried, (k, v), strict=False))
        if not batch.cached:
            return self._uncached(q, k, v, batch)
        self._write(k, v, batch)
        return self.read(q, batch, picks)

    def _uncached(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        scoring, where = Scoring(tuple(self.score_mods), self.mask), (batch.positions, batch.spans)
        attended = packed_attention(q, k, v, *where, self.scale, self.state.window, self.sinks, scoring)
        return attended.reshape(q.shape[0], -1)

    def _write(self, k: Tensor, v: Tensor, batch: Batch) -> None:
        batch.states[self.state] = cache_write(batch.states[self.state], k, v, batch.paging(self.state))

    def write_carried(self, batch: Batch) -> None:
        keys, values = self.carried
        if batch.cached:
            self._write(batch.carried[keys], batch.carried[values], batch)

    def read(self, q: Tensor, batch: Batch, picks: Picks | None = None) -> Tensor:
        """Attends to what this pass has already written. `q` may have only the wanted rows."""
        if not batch.cached:
            keys, values = self.carried
            return self._uncached(q, batch.carried[keys], batch.carried[values], batch)
        paging = batch.paging(self.state)
        window, limits = self.state.window, None
        if not self.causal:
            reach = (window or NO_WINDOW) - 1
            if (name := f"limits {reach}") not in batch.derived:
                batch.derived[name] = last_positions(batch.positions, batch.spans, reach)
            limits = rows_like(q, batch.derived[name], batch)
        elif batch.images and batch.images.bidirectional in ("all", self.slides and "sliding"):
            assert batch.span_ends is not None
            limits = rows_like(q, batch.span_ends, batch)
        attended = paged_attention(
            q,
            batch.states[self.state],
            Paging(rows_like(q, paging.positions, batch), rows_like(q, paging.sequences, batch), paging.table),
            self.scale,
            window=window,
            sinks=self.sinks,
            limits=limits,
            score_mods=self.score_mods,
            mask=self.mask,
            picks=picks,
        )
        return attended.reshape(q.shape[0], -1)


@dataclass(frozen=True)
class Attention:
    """Q, K and V are three matrices or one, with or without biases."""

    shape: AttentionShape
    qkv: Linears
    norms: tuple[Callable[[Tensor], Tensor], ...]  # of the queries' and of the keys' heads, or none
    rotary: Rotary | None
    attend: PagedAttention
    output: Linear
    gated: bool = False
    value_eps: float | None = None
    temperature: tuple[float, int, int] | None = None
    norms_after_rope: bool = False
    pick: Callable[[Tensor, Batch], Picks] | None = None  # for sparse attention, from the layer's input

    @staticmethod
    def load(
        weights: Weights,
        layer: str,
        width: int,
        shape: AttentionShape,
        rotary: Rotary | None,
        *,
        norm_eps: float | None = None,
        whole_norms: bool = False,
        value_norm: bool = False,
        keys_as_values: bool = False,
        gated: bool = False,
        temperature: tuple[float, int, int] | None = None,
        window: int = 0,
        scale: float | None = None,
        causal: bool = True,
        score_mods: Sequence[ScoreMod] = (),
        mask: Mask | None = None,
    ) -> Attention:
        """With `norm_eps`, queries and keys have an RMS norm over each head, or with `whole_norms` over all together.

        `value_norm` gives each head of values one too, with no weight. With `keys_as_values`, one matrix makes both.
        If `gated`, each query head is followed by as many gates for its result. A layer without RoPE has no `rotary`.
        A `temperature` of (beta, length, first) multiplies queries by 1 + beta * log(1 + (first + position) // length).
        """
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        rows = {f"{layer}.attn_q": queries * (1 + gated), f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
        if keys_as_values:
            del rows[f"{layer}.attn_v"]
        qkv = Linears.load_fused(weights, f"{layer}.attn_qkv", rows, width)
        sizes = {"q": queries, "k": keys} if whole_norms else dict.fromkeys("qk", shape.size)
        norms = [Norm.load(weights, f"{layer}.attn_{x}_norm", size, norm_eps) for x, size in sizes.items() if norm_eps]
        over_heads = tuple(partial(_over_all_heads, each) if whole_norms else each for each in norms)
        attend = PagedAttention.load(
            weights, layer, shape, window, scale, causal=causal, score_mods=score_mods, mask=mask
        )
        output = Linear.load(weights, f"{layer}.attn_output", width, queries)
        return Attention(
            shape, qkv, over_heads, rotary, attend, output, gated, norm_eps if value_norm else None, temperature
        )

    def shared(self) -> Attention:
        """The same layer, for a `SharedAttention` to read the cache of."""
        names = tuple(f"{each} of {self.attend.state.layer}" for each in ("keys", "values"))
        return replace(self, attend=replace(self.attend, carried=names))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        size, projected = self.shape.size, self.qkv(x)
        q, k, v = (projected[n].reshape(x.shape[0], -1, size) for n in (0, 1, -1))  # (tokens, heads or kv_heads, size)
        q = q[:, ::2] if self.gated else q
        v = ops.rms_norm(v, self.value_eps) if self.value_eps else v
        if self.norms and not self.norms_after_rope:
            q, k = self.norms[0](q), self.norms[1](k)
        if self.rotary:
            q, k = (self.rotary.in_batch(y, batch) for y in (q, k))
        if self.norms and self.norms_after_rope:
            q, k = self.norms[0](q), self.norms[1](k)
        if self.temperature:
            q = q * query_scales(batch.positions, *self.temperature)[:, None, None]
        y = self.attend(q, k, v, batch, self.pick(x, batch) if self.pick else None)  # (tokens, heads * size)

        def gate(at: Sequence[Value], both: Operand) -> Value:
            return both[at[0], at[1] + (at[1] // size + 1) * size]

        if self.gated:  # unlike a reshaped view of the gates, this fuses into the matmul
            y = y * ops.sigmoid(index_map("gates", gate, y.shape, dtypes.F32, projected[0]))
        return self.output(y)  # (tokens, width)


def query_scales(positions: Tensor, beta: float, length: int, first: int) -> Tensor:
    def factor(at: Sequence[Value], positions: Operand, beta: Value, length: Value, first: Value) -> Value:
        return 1.0 + beta * lang.log(((lang.index(positions[at[0]]) + first) // length + 1).cast(lang.F32))

    scalars = [beta, length, first]
    return index_map("temperatures", factor, positions.shape, dtypes.F32, indices=[positions], scalars=scalars)


def _over_all_heads(norm: Norm, heads: Tensor) -> Tensor:
    return norm(heads.reshape(heads.shape[0], -1)).reshape(heads.shape)
