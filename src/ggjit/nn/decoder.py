"""The frame of most decoders: layers that mix tokens and then apply an MLP, each after a norm and beside a residual."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ggjit.nn.linear import Embedding, Norm
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: Map
    mixer: Callable[[Tensor, Batch], Tensor]
    mlp_norm: Map
    mlp: Map

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = batch.wanted(x + self.mixer(self.mixer_norm(x), batch), last)  # (tokens or rows, width)
        return x + self.mlp(self.mlp_norm(x))


def decoder(weights: Weights, width: int, eps: float, layers: Iterable[Layer]) -> Network:
    """The layers between a token table and a normed output matrix.

    The table is held twice while it is repacked. If `layers` is lazy, that is over before they take any memory.
    """
    with weights.at_output():
        norm = Norm.load(weights, "output_norm", width, eps)
    embedding = Embedding.load(weights, width)
    return Network(
        embedding.vocab,
        lambda batch: embedding.lookup(batch.tokens),
        list(layers),
        lambda x: embedding.output(norm(x)),
        weights.states,
        weights.split,
        norm=norm,
    )
