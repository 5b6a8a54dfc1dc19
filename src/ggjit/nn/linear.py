"""RMS norm, linear layers, the token embedding and the gated MLP."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ggjit import ops
from ggjit.errors import FormatError
from ggjit.nn.lora import LowRank, adapted, trained_parts
from ggjit.ops import Tensor
from ggjit.ops.column_slice import column_slice
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.adapter_scales import Offsets
from ggjit.runtime.model_loader import Weights
from ggjit.weights.hadamard import Rotation
from ggjit.weights.mapping import OUTPUT, TABLE

Gate = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    changes: Offsets = field(default_factory=Offsets)  # by adapters, to the weight

    @staticmethod
    def load(weights: Weights, name: str, width: int, eps: float) -> Norm:
        weight = weights.vector(f"{name}.weight", width)
        return Norm(weight, eps, Offsets.load(weights, weights.loras.take_norm(f"{name}.weight", weight)))

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.eps) * self.changes.added(self.weight, x)


@dataclass(frozen=True)
class StackedLinear:
    """Matrices whose rows are stacked, so that one matmul computes them all."""

    matrix: Tensor
    bias: Tensor | None
    sizes: tuple[int, ...]  # rows of each of the matrices that were stacked
    lora: LowRank | None = None
    rotation: Rotation | None = None
    names: Mapping[str, int] = field(default_factory=dict, hash=False)  # of the file's matrices in it, with their rows

    def joined(self, x: Tensor) -> Tensor:
        y = adapted(mul_mat_as_stored(self.matrix, self.rotation(x) if self.rotation else x), self.lora, x)
        return y if self.bias is None else y + self.bias

    def __call__(self, x: Tensor) -> list[Tensor]:
        y, ends = self.joined(x), itertools.accumulate(self.sizes)
        parts = [column_slice(y, end - size, end) for size, end in zip(self.sizes, ends, strict=True)]
        return trained_parts(parts, self.names, x)


@dataclass(frozen=True)
class Linears:
    """Linear layers with the same input. Neighbouring matrices of one type are stacked."""

    stacks: tuple[StackedLinear, ...]

    @staticmethod
    def load(weights: Weights, rows: Mapping[str, int], columns: int) -> Linears:
        matrices = {name: weights.find(f"{name}.weight", size, columns) for name, size in rows.items()}

        def kind(name: str) -> object:
            alike = matrices[name].dtype, f"{name}.bias" in weights, weights.rotation(name, columns)
            return alike if weights.repack else name

        stacks = []
        for names in (list(run) for _, run in itertools.groupby(rows, kind)):
            biases = [
                weights.find(f"{name}.bias", rows[name]).astype("f32") for name in names if f"{name}.bias" in weights
            ]
            matrix = weights.stack([matrices[name] for name in names])
            sizes = {name: rows[name] for name in names}
            lora = LowRank.load(weights, weights.loras.take_stacked(sizes, columns))
            bias, rotation = weights.stack(biases) if biases else None, weights.rotation(names[0], columns)
            stacks.append(StackedLinear(matrix, bias, tuple(sizes.values()), lora, rotation, sizes))
        return Linears(tuple(stacks))

    @staticmethod
    def load_fused(weights: Weights, name: str, rows: Mapping[str, int], columns: int) -> Linears:
        """`load`, for matrices that a file may instead hold one after another under one name."""
        return Linears.load_groups(weights, {name: rows}, columns)

    @staticmethod
    def load_groups(weights: Weights, groups: Mapping[str, Mapping[str, int]], columns: int) -> Linears:
        """`load_fused` for several groups of rows, which are stacked with one another too."""
        stored: dict[str, int] = {}
        for name, rows in groups.items():
            if f"{name}.weight" not in weights and not any(f"{each}.weight" in weights for each in rows):
                raise FormatError(f"the model lacks the tensor '{name}.weight', or else '{next(iter(rows))}.weight'")
            weights.loras.regroup(name, rows, columns, fused=f"{name}.weight" in weights)
            stored |= {name: sum(rows.values())} if f"{name}.weight" in weights else rows
        parts = iter([tuple(groups.get(name, {name: size}).values()) for name, size in stored.items()])
        stacks = Linears.load(weights, stored, columns).stacks
        return Linears(tuple(replace(each, sizes=sum((next(parts) for _ in each.sizes), ())) for each in stacks))

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [y for each in self.stacks for y in each(x)]


@dataclass(frozen=True)
class Linear:
    matrix: StackedLinear

    @staticmethod
    def load(weights: Weights, name: str, rows: int, columns: int) -> Linear:
        return Linear(*Linears.load(weights, {name: rows}, columns).stacks)

    def __call__(self, x: Tensor) -> Tensor:
        return self.matrix(x)[0]


@dataclass(frozen=True)
class Embedding:
    """The token table: a row for each token."""

    rows: Tensor
    lora: LowRank | None  # whose `down` is (vocab, rank), to be looked up too
    rotation: Rotation | None

    @staticmethod
    def of(weights: Weights, rows: Tensor) -> Embedding:
        pairs = [pair.transposed() for pair in weights.loras.take("token_embd", *rows.shape)]
        lora = LowRank.load(weights, pairs)
        lora = lora and replace(lora, down=weights.copy(lora.down.T))
        return Embedding(rows, lora, weights.rotation("token_embd", rows.shape[1]))

    @property
    def vocab(self) -> int:
        return int(self.rows.shape[0])

    def __call__(self, tokens: Tensor) -> Tensor:
        x, lora = ops.get_rows(self.rows, tokens).astype("f32"), self.lora
        x = self.rotation.undo(x) if self.rotation else x
        if lora is None:
            return x
        return x + mul_mat_as_stored(lora.up, lora.scaled(ops.get_rows(lora.down, tokens).astype("f32")))


def load_embeddings(weights: Weights) -> tuple[Embedding, StackedLinear]:
    """The token table and the output matrix. If they are tied and on one device, they share one tensor."""
    rows, last = weights.find(TABLE, None, weights.width), weights.at_output()
    (vocab, width), tied = rows.shape, OUTPUT not in weights
    matrix = last.stack([rows if tied else last.find(OUTPUT, vocab, width)])
    shared = tied and weights.split.layers[0] is weights.split.layers[-1]
    table = Embedding.of(weights, matrix if shared else weights.place(rows))
    lora = LowRank.load(last, last.loras.take_output(vocab, width))
    return table, StackedLinear(matrix, None, (vocab,), lora, last.rotation("token_embd" if tied else "output", width))


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linears
    down: Linear
    gate: Gate

    @staticmethod
    def load(weights: Weights, layer: str, gate: Gate = ops.swiglu, hidden: int = 0, suffix: str = "") -> GatedMlp:
        width, hidden = weights.width, hidden or weights.settings.count("feed_forward_length")
        gate_up = Linears.load(weights, {f"{layer}.ffn_gate{suffix}": hidden, f"{layer}.ffn_up{suffix}": hidden}, width)
        return GatedMlp(gate_up, Linear.load(weights, f"{layer}.ffn_down{suffix}", width, hidden), gate)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate(*self.gate_up(x)))  # (tokens, hidden) -> (tokens, width)
