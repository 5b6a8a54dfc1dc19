"""Gemma's per-layer embeddings: each token has a small vector for each layer, which gates an extra block there."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import ops
from ggjit.errors import ShapeError
from ggjit.nn.attention import rows_like
from ggjit.nn.decoder import rms_norm
from ggjit.nn.linear import Linear, Norm
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import PER_LAYER_TABLE, TABLE

_PARTS = ("per-layer inputs of all tokens", "per-layer inputs of wanted rows")


@dataclass(frozen=True)
class PerLayerInputs:
    """A row of a second token table plus a projection of the embedding. The first layer works them out for all.

    The layers from `first_wanted` on take theirs only for the rows whose results are wanted.
    """

    size: int
    first_wanted: int
    table: Tensor  # (vocab, layers * size). It is the larger half of a model, so it stays in the mapped file.
    projections: dict[str, tuple[slice, Linear]]  # for each part, with its columns of the table
    norm: Norm

    @staticmethod
    def load(weights: Weights, size: int, first_wanted: int) -> PerLayerInputs:
        width, cut, total = weights.width, first_wanted * size, len(weights.split.layers) * size
        table, vocab = weights.find(PER_LAYER_TABLE, None, total), weights.find(TABLE, None, width).shape[0]
        if table.shape[0] < vocab:
            raise ShapeError(f"the tensor {PER_LAYER_TABLE!r} has {table.shape[0]:,} rows for {vocab:,} tokens")
        parts = {name: slice(*ends) for name, ends in zip(_PARTS, [(0, cut), (cut, total)], strict=True)}
        rows = {name: part.stop - part.start for name, part in parts.items() if part.stop > part.start}
        divided = weights.dividing("per_layer_model_proj", rows, width)
        projections = {name: (parts[name], Linear.load(divided, name, count, width)) for name, count in rows.items()}
        # The projection is to be divided by the root of the width, which after a norm shows only in its epsilon.
        norm = Norm.load(weights, "per_layer_proj_norm", size, weights.rms_eps * width)
        return PerLayerInputs(size, first_wanted, weights.on_cpu().place(table), projections, norm)

    def carry(self, x: Tensor, batch: Batch) -> None:
        """Gives the batch every layer's inputs, from the (tokens, width) embeddings."""
        for name, (columns, project) in self.projections.items():
            rows = batch.wanted(x, name == _PARTS[1])
            tokens = rows_like(rows, batch.tokens, batch).to(self.table._ref.node.device)
            stored = ops.get_rows(self.table[:, columns], tokens).to(x._ref.node.device)
            stored, projected = (each.reshape(rows.shape[0], -1, self.size) for each in (stored, project(rows)))
            batch.carried[name] = (self.norm(projected) + stored * self.size**0.5) * 0.5**0.5

    def of_layer(self, index: int, batch: Batch) -> Tensor:
        late = index >= self.first_wanted
        return batch.carried[_PARTS[late]][:, index - late * self.first_wanted]  # (tokens or rows, size)


@dataclass(frozen=True)
class PerLayerBlock:
    inputs: PerLayerInputs
    index: int
    gate: Linear
    project: Linear
    norm: Norm

    @staticmethod
    def load(weights: Weights, layer: str, inputs: PerLayerInputs) -> PerLayerBlock:
        gate = Linear.load(weights, f"{layer}.inp_gate", inputs.size, weights.width)
        project = Linear.load(weights, f"{layer}.proj", weights.width, inputs.size)
        return PerLayerBlock(inputs, weights.index, gate, project, rms_norm(weights, f"{layer}.post_norm"))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm(self.project(ops.geglu(self.gate(x), self.inputs.of_layer(self.index, batch))))
