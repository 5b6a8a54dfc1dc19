"""The pre-norm decoder: a token table, layers of attention and MLP with residuals, a norm and an output matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ggjit.nn.linear import Norm, load_embeddings
from ggjit.nn.nextn import load_nextn
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network

Map = Callable[[Tensor], Tensor]
Mixer = Callable[[Tensor, Batch], Tensor]  # attention, or a recurrence in its place


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: Map
    attention: Mixer
    mlp_norm: Map
    mlp: Map

    @staticmethod
    def load(weights: Weights, layer: str, attention: Mixer, mlp: Map, mlp_norm: str = "ffn_norm") -> DecoderLayer:
        """Loads the two RMS norms, and puts them before the blocks that are given."""
        first, second = (rms_norm(weights, f"{layer}.{name}") for name in ("attn_norm", mlp_norm))
        return DecoderLayer(first, attention, second, mlp)

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = batch.wanted(x + self.attention(self.attention_norm(x), batch), last)  # (tokens or rows, width)
        return x + self.mlp(self.mlp_norm(x))


def rms_norm(weights: Weights, name: str) -> Norm:
    return Norm.load(weights, name, weights.width, weights.rms_eps)


def decoder(
    weights: Weights,
    load_layer: Callable[[Weights, str], Layer],
    load_norm: Callable[[Weights, str], Map] = rms_norm,
    nextn: bool = False,
) -> Network:
    """Loads a whole decoder. `load_layer` is called with each layer's view of the weights, and its name.

    With `nextn`, a file may have a multi-token prediction layer, which `load_layer` loads too if it is asked for.
    """
    norm = load_norm(weights.at_output(), "output_norm")
    table, output = load_embeddings(weights)  # before the layers take memory, since repacking holds the table twice
    layers = [load_layer(view, name) for view, name in weights.layers()]
    network = Network(table.vocab, lambda batch: table(batch.tokens), layers, lambda x: output.joined(norm(x)), norm)
    if nextn and weights.runs_nextn:
        return replace(network, gives_hidden=True, load_nextn=partial(load_nextn, weights, load_layer, table, output))
    return network
