"""The parts that architectures share. Each loads itself under GGUF's names, and is then a function of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from ggjit import ops
from ggjit.errors import UnsupportedError
from ggjit.models.mapping import MAX_HEAD_SIZE, Config
from ggjit.models.network import Batch
from ggjit.models.weights import Weights
from ggjit.ops import Tensor
from ggjit.ops.paged import cache_write, page_shape, paged_attention
from ggjit.ops.products import product

# Attention's code is unrolled over the query heads that share a key head, so these bound its time to compile. Falcon's
# 71 heads of 64 are the most in a published model.
MAX_GROUP = 128
MAX_GROUP_WIDTH = 1 << 13


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    @staticmethod
    def load(weights: Weights, name: str, width: int, eps: float) -> Norm:
        return Norm(weights.copy(weights.find(f"{name}.weight", width)), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.eps) * self.weight


@dataclass(frozen=True)
class Product:
    matrix: Tensor
    bias: Tensor | None
    sizes: tuple[int, ...]  # rows of each of the matrices that were stacked

    def __call__(self, x: Tensor) -> list[Tensor]:
        y = product(self.matrix, x)
        y = y if self.bias is None else y + self.bias
        return [y[:, end - size : end] for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True)]


@dataclass(frozen=True)
class Linears:
    """Linear maps of the same input. Neighbours of one type are stacked, to run as one product."""

    products: tuple[Product, ...]

    @staticmethod
    def load(weights: Weights, rows: Mapping[str, int], columns: int) -> Linears:
        matrices = {name: weights.find(f"{name}.weight", size, columns) for name, size in rows.items()}

        def kind(name: str) -> object:
            return (matrices[name].dtype, f"{name}.bias" in weights) if weights.repack else name

        products = []
        for names in (list(run) for _, run in itertools.groupby(rows, kind)):
            biases = [
                weights.find(f"{name}.bias", rows[name]).astype("f32") for name in names if f"{name}.bias" in weights
            ]
            matrix = weights.stack([matrices[name] for name in names])
            products.append(
                Product(matrix, weights.stack(biases) if biases else None, tuple(rows[name] for name in names))
            )
        return Linears(tuple(products))

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [y for each in self.products for y in each(x)]


@dataclass(frozen=True)
class Embedding:
    """The token table and the output matrix. Tied, they are one tensor that both read."""

    vocab: int
    table: Tensor
    matrix: Tensor

    @staticmethod
    def load(weights: Weights, width: int) -> Embedding:
        table = weights.find("token_embd.weight", None, width)
        vocab, tied = table.shape[0], "output.weight" not in weights
        matrix = weights.stack([table if tied else weights.find("output.weight", vocab, width)])
        return Embedding(vocab, matrix if tied else weights.place(table), matrix)

    def lookup(self, tokens: Tensor) -> Tensor:
        return ops.get_rows(self.table, tokens).astype("f32")

    def output(self, x: Tensor) -> Tensor:
        return product(self.matrix, x)


@dataclass(frozen=True)
class Rotary:
    size: int
    base: float
    scale: float
    divisors: Tensor | None

    @staticmethod
    def load(weights: Weights, head_size: int) -> Rotary:
        settings = weights.settings
        size = settings.count("rope.dimension_count", head_size, most=head_size)
        if size % 2:
            raise settings.invalid("rope.dimension_count", size, "even")
        factor = 1.0
        if settings.choice("rope.scaling.type", "linear", "none") == "linear":
            key = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
            factor = settings.number(key) if settings.get(key) else 1.0
        name = "rope_freqs.weight"
        divisors = weights.place(weights.find(name, size // 2)) if name in weights else None
        return Rotary(size, settings.number("rope.freq_base", 10000.0), 1 / factor, divisors)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        return ops.rope(
            x, positions, n_dims=self.size, freq_base=self.base, freq_scale=self.scale, freq_factors=self.divisors
        )


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    size: int

    @staticmethod
    def read(settings: Config, width: int) -> AttentionShape:
        heads = settings.count("attention.head_count")
        kv_heads = settings.count("attention.head_count_kv", heads)
        size = settings.count("attention.key_length", width // heads, most=MAX_HEAD_SIZE)
        if heads % kv_heads:
            raise settings.invalid("attention.head_count_kv", kv_heads, f"a divisor of the {heads} attention heads")
        if heads // kv_heads > MAX_GROUP or heads // kv_heads * size > MAX_GROUP_WIDTH:
            raise UnsupportedError(
                f"this model has {heads // kv_heads:,} query heads of size {size:,} for each key head; "
                f"the limits are {MAX_GROUP} heads and {MAX_GROUP_WIDTH:,} elements in all"
            )
        if settings.count("attention.value_length", size) != size:
            raise UnsupportedError("this model's keys and values differ in size, which ggjit lacks")
        return AttentionShape(heads, kv_heads, size)


@dataclass(frozen=True)
class Attention:
    shape: AttentionShape
    qkv: Linears
    output: Linears
    rotary: Rotary

    @staticmethod
    def load(weights: Weights, layer: str, width: int, shape: AttentionShape, rotary: Rotary) -> Attention:
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        qkv = Linears.load(
            weights, {f"{layer}.attn_q": queries, f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}, width
        )
        return Attention(shape, qkv, Linears.load(weights, {f"{layer}.attn_output": width}, queries), rotary)

    @property
    def page_shape(self) -> tuple[int, ...]:
        return page_shape(self.shape.kv_heads, self.shape.size)

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        tokens, size, paging = x.shape[0], self.shape.size, batch.paging
        q, k, v = (y.reshape(tokens, -1, size) for y in self.qkv(x))  # (tokens, heads or kv_heads, size)
        cache = cache_write(cache, self.rotary(k, paging.positions), v, paging)
        attended = paged_attention(self.rotary(q, paging.positions), cache, paging, size**-0.5)  # (tokens, heads, size)
        (y,) = self.output(attended.reshape(tokens, -1))  # (tokens, width)
        return y, cache


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linears
    down: Linears

    @staticmethod
    def load(weights: Weights, layer: str, width: int, hidden: int) -> GatedMlp:
        gate_up = Linears.load(weights, {f"{layer}.ffn_gate": hidden, f"{layer}.ffn_up": hidden}, width)
        return GatedMlp(gate_up, Linears.load(weights, {f"{layer}.ffn_down": width}, hidden))

    def __call__(self, x: Tensor) -> Tensor:
        (y,) = self.down(ops.swiglu(*self.gate_up(x)))  # (tokens, hidden) -> (tokens, width)
        return y
