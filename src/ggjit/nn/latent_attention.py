"""DeepSeek's multi-head latent attention (MLA).

The cache holds a token's latent and one rotated key, and no head's keys or values are ever made.
The matrix that would expand latents to a head's keys is applied to its query instead, and the one for its values to the
weighted mean of latents.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ggjit import ops
from ggjit.dtypes import BlockFormat
from ggjit.nn.attention import query_scales
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.nn.lora import LowRank, adapted
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.core.creation import materialize
from ggjit.ops.latent_attention import head_plan, latent_attention, latent_layout, latent_write
from ggjit.ops.matmul import mul_mat_planned
from ggjit.ops.packed_attention import packed_attention
from ggjit.ops.paged_attention import Picks
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights, original_context
from ggjit.runtime.network import Batch
from ggjit.weights.lora import LoraPair, LoraSet
from ggjit.weights.mapping import MAX_HEAD_SIZE, MAX_HEADS, Settings

MAX_RANK, MAX_ROPE = 1024, 256  # a CPU's task keeps a page of latents on its stack
NORM_EPS = 1e-6  # of the two low-rank norms, whatever the model's other norms have
LOG_MULTIPLIER, GAIN = "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_attn_factor"

Picker = Callable[[Tensor, Tensor, Batch], Picks]  # from a layer's input and its queries' low-rank form


@dataclass(frozen=True)
class LatentShape:
    heads: int
    query_rank: int  # or 0
    rank: int
    plain: int  # of a head's key, the elements that are not rotated
    rope: int
    value: int

    @staticmethod
    def read(settings: Settings) -> LatentShape:
        # Files with split matrices give the cache's sizes as key_length and value_length, and a head's under "_mla".
        suffix = "_mla" if settings.get("attention.key_length_mla") else ""
        rope = settings.count("rope.dimension_count", most=MAX_ROPE)
        return LatentShape(
            settings.count("attention.head_count", most=MAX_HEADS),
            settings.count("attention.q_lora_rank", 0, least=0),
            settings.count("attention.kv_lora_rank", most=MAX_RANK),
            settings.count(f"attention.key_length{suffix}", most=MAX_HEAD_SIZE, least=rope + 1) - rope,
            rope,
            settings.count(f"attention.value_length{suffix}", most=MAX_HEAD_SIZE),
        )

    def split(self, expansion: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix from latents to all keys and values, as (heads, rank, plain) and (heads, value, rank)."""
        heads = expansion.reshape(self.heads, self.plain + self.value, self.rank)
        keys = heads[:, : self.plain]
        # Blocks cannot be transposed, and quantizing again would add to their error.
        keys = keys.astype("f16") if isinstance(keys.dtype, BlockFormat) else keys
        return keys.permute(0, 2, 1), heads[:, self.plain :]

    def pairs(self, changes: LoraSet, name: str) -> tuple[list[LoraPair], list[LoraPair]]:
        """Adapters' changes to the two results of `split`, whether they were made for those or for the whole."""
        keys = changes.take(f"{name}_k_b", self.heads, self.rank, self.plain)
        values = changes.take(f"{name}_v_b", self.heads, self.value, self.rank)
        for whole in changes.take(f"{name}_kv_b", self.heads * (self.plain + self.value), self.rank):
            heads = replace(whole, b=whole.b.reshape(self.heads, self.plain + self.value, -1))
            keys.append(heads.rows(0, self.plain).transposed())
            values.append(heads.rows(self.plain, self.value))
        return keys, values


@dataclass(frozen=True)
class LatentAttention:
    shape: LatentShape
    down: Linears  # to the query or its low-rank form, and to the latent beside its key
    query_up: tuple[Norm, Linear] | None
    norm: Norm
    rotary: Rotary | None
    keys: Tensor
    values: Tensor
    changes: tuple[LowRank | None, ...]  # of the keys and of the values
    state: CacheSpec
    scale: float
    output: Linear
    temperature: tuple[float, int] | None  # (beta, length), as in `Attention.load`
    pick: Picker | None = None  # for sparse attention

    @staticmethod
    def load(weights: Weights, layer: str) -> LatentAttention:
        settings, width, shape = weights.settings, weights.width, LatentShape.read(weights.settings)
        settings.choice("attention.causal", True)
        rotary, scale = _rotary_and_scale(weights, shape)
        beta = settings.optional_number("attention.temperature_scale")
        name, queries, cached = f"{layer}.attn", shape.heads * (shape.plain + shape.rope), shape.rank + shape.rope
        first, query_up = {f"{name}_q": queries}, None
        if rank := shape.query_rank:
            first = {f"{name}_q_a": rank}
            norm = Norm.load(weights, f"{name}_q_a_norm", rank, NORM_EPS)
            query_up = norm, Linear.load(weights, f"{name}_q_b", queries, rank)
        elif f"{name}_q_a.weight" in weights:
            raise weights.settings.invalid("attention.q_lora_rank", None, "")
        if weights.settings.get("attention.key_length_mla") or f"{name}_k_b.weight" in weights:
            keys = weights.find(f"{name}_k_b.weight", shape.heads, shape.rank, shape.plain)
            values = weights.find(f"{name}_v_b.weight", shape.heads, shape.value, shape.rank)
            weights.pass_over(f"{name}_kv_b.")  # some files have both forms
        else:
            whole = weights.find(f"{name}_kv_b.weight", shape.heads * (shape.plain + shape.value), shape.rank)
            keys, values = (materialize(ops.cont(part)) for part in shape.split(whole))
        return LatentAttention(
            shape,
            Linears.load(weights, {**first, f"{name}_kv_a_mqa": cached}, width),
            query_up,
            Norm.load(weights, f"{name}_kv_a_norm", shape.rank, NORM_EPS),
            rotary,
            weights.stack([keys]),
            weights.stack([values]),
            tuple(LowRank.load(weights, pairs, shape.heads) for pairs in shape.pairs(weights.loras, name)),
            weights.declare(
                CacheSpec(layer, "pages", *latent_layout(shape.rank, shape.rope, weights.cache_type), optional=True)
            ),
            scale,
            Linear.load(weights, f"{name}_output", width, shape.heads * shape.value),
            (beta, settings.count("attention.temperature_length", original_context(settings))) if beta else None,
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shape, tokens = self.shape, x.shape[0]
        if "head_plan" not in batch.derived:
            batch.derived["head_plan"] = head_plan(batch.positions, shape.heads)
        plan, (q, both) = batch.derived["head_plan"], self.down(x)
        picks = None
        if self.query_up:
            low_rank = self.query_up[0](q)
            q, picks = self.query_up[1](low_rank), self.pick(x, low_rank, batch) if self.pick and batch.cached else None
        q = q.reshape(tokens, shape.heads, shape.plain + shape.rope)
        if self.temperature:
            q = q * query_scales(batch.positions, *self.temperature, first=0)[:, None, None]
        rotary = self.rotary.for_batch(batch) if self.rotary else lambda x, _: x
        latents, key = self.norm(both[:, : shape.rank]), rotary(both[:, None, shape.rank :], batch.positions)
        times, plain = partial(mul_mat_planned, plan=plan, slots=shape.heads), q[..., : shape.plain]
        absorbed = adapted(times(self.keys, plain), self.changes[0], plain, times)  # (tokens, heads, rank)
        roped = rotary(q[..., shape.plain :], batch.positions)
        if batch.cached:
            paging = batch.paging(self.state)
            cache = batch.states[self.state] = latent_write(batch.states[self.state], latents, key[:, 0], paging)
            means = latent_attention(absorbed, roped, cache, paging, self.scale, picks)
        else:  # training takes only sequences so short that an indexer would pick every key
            queries, keys = ops.concat([absorbed, roped], 2), ops.concat([latents[:, None], key], 2)
            means = packed_attention(queries, keys, latents[:, None], batch.positions, batch.spans, self.scale)
        return self.output(adapted(times(self.values, means), self.changes[1], means, times).reshape(tokens, -1))


def _rotary_and_scale(weights: Weights, shape: LatentShape) -> tuple[Rotary, float]:
    """With a multiplier, YaRN's gain moves from the rotated elements to the whole score."""
    settings = weights.settings
    rotary, multiplier = Rotary.load(weights, shape.rope, "normal"), settings.optional_number(LOG_MULTIPLIER)
    stretch = max(-math.log(rotary.options["freq_scale"]), 0.0)
    if multiplier and rotary.options.get("ext_factor") and not settings.get(GAIN):
        rotary = rotary.changed(attn_factor=rotary.options["attn_factor"] / (1 + 0.1 * stretch))
    scale = (1 + multiplier * stretch) ** 2 / math.sqrt(shape.plain + shape.rope)
    settings.expect("attention.scale", scale)
    return rotary, scale
