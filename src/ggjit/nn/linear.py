"""Norms, linear maps, the token table and the gated MLP."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ggjit import ops
from ggjit.errors import FormatError
from ggjit.nn.lora import LowRank, adapted
from ggjit.ops import Tensor
from ggjit.ops.matmul import product
from ggjit.runtime.model_loader import Weights
from ggjit.weights.hadamard import Rotation

Gate = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    @staticmethod
    def load(weights: Weights, name: str, width: int, eps: float) -> Norm:
        return Norm(weights.vector(f"{name}.weight", width), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.eps) * self.weight


@dataclass(frozen=True)
class Product:
    matrix: Tensor
    bias: Tensor | None
    sizes: tuple[int, ...]  # rows of each of the matrices that were stacked
    change: LowRank | None = None
    rotation: Rotation | None = None

    def whole(self, x: Tensor) -> Tensor:
        y = adapted(product(self.matrix, self.rotation(x) if self.rotation else x), self.change, x)
        return y if self.bias is None else y + self.bias

    def __call__(self, x: Tensor) -> list[Tensor]:
        y = self.whole(x)
        return [
            y[..., end - size : end] for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True)
        ]


@dataclass(frozen=True)
class Linears:
    """Linear maps of the same input. Neighbours of one type are stacked, to run as one product."""

    products: tuple[Product, ...]

    @staticmethod
    def load(weights: Weights, rows: Mapping[str, int], columns: int) -> Linears:
        matrices = {name: weights.find(f"{name}.weight", size, columns) for name, size in rows.items()}

        def kind(name: str) -> object:
            alike = matrices[name].dtype, f"{name}.bias" in weights, weights.rotation(name, columns)
            return alike if weights.repack else name

        products = []
        for names in (list(run) for _, run in itertools.groupby(rows, kind)):
            biases = [
                weights.find(f"{name}.bias", rows[name]).astype("f32") for name in names if f"{name}.bias" in weights
            ]
            matrix = weights.stack([matrices[name] for name in names])
            sizes = {name: rows[name] for name in names}
            change = LowRank.load(weights, weights.changes.take_stacked(sizes, columns))
            bias = weights.stack(biases) if biases else None
            products.append(Product(matrix, bias, tuple(sizes.values()), change, weights.rotation(names[0], columns)))
        return Linears(tuple(products))

    @staticmethod
    def load_fused(weights: Weights, name: str, rows: Mapping[str, int], columns: int) -> Linears:
        """`load`, for matrices that a file may instead hold one after another under one name."""
        weights.changes.regroup(name, rows, columns, fused=f"{name}.weight" in weights)
        if f"{name}.weight" not in weights:
            return Linears.load(weights, rows, columns)
        (whole,) = Linears.load(weights, {name: sum(rows.values())}, columns).products
        return Linears((replace(whole, sizes=tuple(rows.values())),))

    @staticmethod
    def load_groups(weights: Weights, groups: Mapping[str, Mapping[str, int]], columns: int) -> Linears:
        """`load_fused` for several groups of rows, which are stacked with one another too."""
        stored: dict[str, int] = {}
        for name, rows in groups.items():
            if f"{name}.weight" not in weights and not any(f"{each}.weight" in weights for each in rows):
                raise FormatError(f"the model lacks the tensor '{name}.weight', or else '{next(iter(rows))}.weight'")
            weights.changes.regroup(name, rows, columns, fused=f"{name}.weight" in weights)
            stored |= {name: sum(rows.values())} if f"{name}.weight" in weights else rows
        parts = iter([tuple(groups.get(name, {name: size}).values()) for name, size in stored.items()])
        products = Linears.load(weights, stored, columns).products
        return Linears(tuple(replace(each, sizes=sum((next(parts) for _ in each.sizes), ())) for each in products))

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [y for each in self.products for y in each(x)]


@dataclass(frozen=True)
class Linear:
    maps: Linears

    @staticmethod
    def load(weights: Weights, name: str, rows: int, columns: int) -> Linear:
        return Linear(Linears.load(weights, {name: rows}, columns))

    def __call__(self, x: Tensor) -> Tensor:
        return self.maps(x)[0]


@dataclass(frozen=True)
class Table:
    """A row for each token."""

    rows: Tensor
    change: LowRank | None  # whose `down` is (vocab, rank), to be looked up too
    rotation: Rotation | None

    @staticmethod
    def of(weights: Weights, rows: Tensor) -> Table:
        pairs = [pair.transposed() for pair in weights.changes.take("token_embd", *rows.shape)]
        change = LowRank.load(weights, pairs)
        change = change and replace(change, down=weights.copy(change.down.T))
        return Table(rows, change, weights.rotation("token_embd", rows.shape[1]))

    def __call__(self, tokens: Tensor) -> Tensor:
        x, change = ops.get_rows(self.rows, tokens).astype("f32"), self.change
        x = self.rotation.undo(x) if self.rotation else x
        if change is None:
            return x
        return x + product(change.up, ops.get_rows(change.down, tokens).astype("f32") * change.scales)


@dataclass(frozen=True)
class Embedding:
    """The token table and the output matrix. Tied and on one device, they are one tensor that both read."""

    vocab: int
    lookup: Table
    scores: Product

    @staticmethod
    def load(weights: Weights, width: int) -> Embedding:
        table = weights.find("token_embd.weight", None, width)
        vocab, tied = table.shape[0], "output.weight" not in weights
        with weights.at_output():
            matrix = weights.stack([table if tied else weights.find("output.weight", vocab, width)])
        together = tied and weights.split.layers[0] is weights.split.layers[-1]
        lookup = Table.of(weights, matrix if together else weights.place(table))
        with weights.at_output():
            change = LowRank.load(weights, weights.changes.take_output(vocab, width))
            rotation = weights.rotation("token_embd" if tied else "output", width)
        return Embedding(vocab, lookup, Product(matrix, None, (vocab,), change, rotation))

    def output(self, x: Tensor) -> Tensor:
        return self.scores.whole(x)


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linears
    down: Linear
    gate: Gate

    @staticmethod
    def load(
        weights: Weights, layer: str, width: int, hidden: int, gate: Gate = ops.swiglu, suffix: str = ""
    ) -> GatedMlp:
        gate_up = Linears.load(weights, {f"{layer}.ffn_gate{suffix}": hidden, f"{layer}.ffn_up{suffix}": hidden}, width)
        return GatedMlp(gate_up, Linear.load(weights, f"{layer}.ffn_down{suffix}", width, hidden), gate)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate(*self.gate_up(x)))  # (tokens, hidden) -> (tokens, width)
