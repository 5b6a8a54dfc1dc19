"""Multi-token prediction (MTP, or NextN): an extra decoder layer that guesses the token after the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ggjit import ops
from ggjit.nn.linear import Embedding, Linear, Norm, StackedLinear
from ggjit.ops import Tensor
from ggjit.runtime.layer_split import Split
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network


def load_nextn(
    weights: Weights, load_layer: Callable[[Weights, str], Layer], table: Embedding, output: StackedLinear
) -> Network:
    """The first prediction layer, as a network with a cache of its own. A file's own table and output come first.

    Its input is the main model's final state at a token, with the token that follows. Its own final state can stand in
    for the main model's, to guess further.
    """
    weights = weights.at_nextn()
    name, width = f"blk.{weights.index}", weights.width

    def norm(name: str) -> Norm:
        return Norm.load(weights, name, width, weights.rms_eps)

    def has(part: str) -> bool:
        return f"{name}.nextn.{part}.weight" in weights

    enorm, hnorm = norm(f"{name}.nextn.enorm"), norm(f"{name}.nextn.hnorm")
    last_norm = norm(f"{name}.nextn.shared_head_norm" if has("shared_head_norm") else "output_norm")
    project, block = Linear.load(weights, f"{name}.nextn.eh_proj", width, 2 * width), load_layer(weights, name)
    if has("embed_tokens"):
        rows = weights.find(f"{name}.nextn.embed_tokens.weight", table.vocab, width)
        table = replace(table, rows=weights.place(rows), rotation=None)
    if has("shared_head_head"):
        output = Linear.load(weights, f"{name}.nextn.shared_head_head", table.vocab, width).matrix

    def layer(hidden: Tensor, batch: Batch, last: bool) -> Tensor:
        both = ops.concat([enorm(table(batch.tokens)), hnorm(hidden)], 1)  # (tokens, 2 * width)
        return block(project(both), batch, last)

    return Network(
        table.vocab,
        lambda batch: table(batch.tokens),
        [layer],
        lambda x: output.joined(last_norm(x)),
        last_norm,
        input_width=width,
        gives_hidden=True,
        split=Split((weights.device,)),
        declared=weights.declared,
    )
