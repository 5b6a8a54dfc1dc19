"""The pre-norm decoder: a token table, layers of attention and MLP with residuals, a norm and an output matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ggjit import ops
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
    def load(
        weights: Weights,
        layer: str,
        attention: Mixer,
        mlp: Map,
        mlp_norm: str = "ffn_norm",
        *,
        post_norms: bool = False,
        residual_scale: float = 1.0,
    ) -> DecoderLayer:
        """Loads two RMS norms and puts them before the blocks that are given; with `post_norms`, two more after them.

        Each block's result is multiplied by `residual_scale` before it is added to the stream.
        """
        first, second = (rms_norm(weights, f"{layer}.{name}") for name in ("attn_norm", mlp_norm))
        plain = DecoderLayer(first, attention, second, mlp)
        plain = plain.with_post_norms(weights, layer) if post_norms else plain
        return plain.followed_by(*[partial(scaled, factor=residual_scale)] * 2)

    @staticmethod
    def without_norms(attention: Mixer, mlp: Map) -> DecoderLayer:
        return DecoderLayer(lambda x: x, attention, lambda x: x, mlp)

    def with_post_norms(self, weights: Weights, layer: str) -> DecoderLayer:
        return self.followed_by(*(rms_norm(weights, f"{layer}.post_{each}_norm") for each in ("attention", "ffw")))

    def followed_by(self, after_attention: Map, after_mlp: Map) -> DecoderLayer:
        return replace(
            self,
            attention=lambda x, batch: after_attention(self.attention(x, batch)),
            mlp=lambda x: after_mlp(self.mlp(x)),
        )

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = batch.wanted(x + self.attention(self.attention_norm(x), batch), last)  # (tokens or rows, width)
        return x + self.mlp(self.mlp_norm(x))


@dataclass(frozen=True)
class ParallelLayer:
    """Attention and the MLP take the same input."""

    norm: Map
    attention: Mixer
    mlp: Map

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        normed = self.norm(x)
        return batch.wanted(x + self.attention(normed, batch), last) + self.mlp(batch.wanted(normed, last))


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def rms_norm(weights: Weights, name: str) -> Norm:
    return Norm.load(weights, name, weights.width, weights.rms_eps)


def decoder(
    weights: Weights,
    load_layer: Callable[[Weights, str], Layer],
    load_norm: Callable[[Weights, str], Map] = rms_norm,
    nextn: bool = False,
    *,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    soft_cap: float = 0.0,
) -> Network:
    """Loads a whole decoder. `load_layer` is called with each layer's view of the weights, and its name.

    With `nextn`, a file may have a multi-token prediction layer, which `load_layer` loads too if it is asked for.
    The scales multiply the token table's rows and the logits, which a `soft_cap` then keeps below that size.
    """
    norm = load_norm(weights.at_output(), "output_norm")
    table, output = load_embeddings(weights)  # before the layers take memory, since repacking holds the table twice
    layers = [load_layer(view, name) for view, name in weights.layers()]

    def head(x: Tensor) -> Tensor:
        logits = output.joined(norm(x))
        return ops.tanh(logits * (logit_scale / soft_cap)) * soft_cap if soft_cap else scaled(logits, logit_scale)

    network = Network(table.vocab, lambda batch: scaled(table(batch.tokens), embedding_scale), layers, head, norm)
    if nextn and weights.runs_nextn:
        return replace(network, gives_hidden=True, load_nextn=partial(load_nextn, weights, load_layer, table, output))
    return network
