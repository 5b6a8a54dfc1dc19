"""Maps the settings and tensors that BERT-style checkpoints have in common to GGUF's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ggjit.weights.mapping import MAX_LAYERS, TABLE, Settings, TensorRule, linear, to_f32

PADDING = "position.padding_token_id"  # the token that takes no position


@dataclass(frozen=True)
class EncoderMapper:
    """A checkpoint's sizes. The rules for the parts of a layer leave out its prefix: see `mapping.in_layer`."""

    config: Settings
    vocab: int
    width: int
    depth: int
    heads: int
    hidden: int
    context: int
    first_position: int  # the row of the position table that a text starts at

    @staticmethod
    def read(config: Settings, first_position: int = 0, **defaults: int) -> EncoderMapper:
        """`defaults` are the sizes in which the family differs from BERT, for a config that lacks them."""
        config = config.with_defaults(defaults)
        vocab, width = config.count("vocab_size", 30522), config.count("hidden_size", 768)
        depth, heads = config.count("num_hidden_layers", 12, most=MAX_LAYERS), config.count("num_attention_heads", 12)
        if width % heads:
            raise config.invalid("num_attention_heads", heads, f"a divisor of the width, {width}")
        context = config.count("max_position_embeddings", 512, least=first_position + 1) - first_position
        hidden = config.count("intermediate_size", 3072)
        return EncoderMapper(config, vocab, width, depth, heads, hidden, context, first_position)

    def settings(self, eps: float, activation: str) -> dict[str, Any]:
        return {
            "vocab_size": self.vocab,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "block_count": self.depth,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": eps,
            "attention.causal": False,
            "hidden_activation": activation,
            "pooling_normalize": False,  # unless the folder has modules of sentence-transformers that say so
            **({PADDING: self.first_position - 1} if self.first_position else {}),
        }

    def norm(self, name: str, source: str, bias: bool = True) -> list[TensorRule]:
        """The first checkpoints have TensorFlow's names."""
        names = [("weight", "weight"), ("weight", "gamma"), *[("bias", "bias"), ("bias", "beta")] * bias]
        return [TensorRule(f"{name}.{ours}", f"{source}.{theirs}", (self.width,)) for ours, theirs in names]

    def table(self, source: str = "embeddings.word_embeddings") -> TensorRule:
        return TensorRule(TABLE, f"{source}.weight", (self.vocab, self.width))

    def types(self) -> TensorRule:
        shape = self.config.count("type_vocab_size", 2), self.width
        return TensorRule("token_types.weight", "embeddings.token_type_embeddings.weight", shape, to_f32)

    def embeddings(self) -> list[TensorRule]:
        """The tables of tokens and positions, and their norm."""
        first, source = self.first_position, "embeddings.position_embeddings.weight"
        shape = first + self.context, self.width
        positions = TensorRule("position_embd.weight", source, shape, lambda table: to_f32(table[first:]))
        return [self.table(), positions, *self.norm("token_embd_norm", "embeddings.LayerNorm")]

    def layer(self, attention: str, mlp: str = "intermediate.dense output.dense output.LayerNorm") -> list[TensorRule]:
        """From the checkpoint's names for Q, K, V, the output and the norm; and for up, down and the norm."""
        (*projections, first), (up, down, second) = attention.split(), mlp.split()
        square = zip(("attn_q", "attn_k", "attn_v", "attn_output"), projections, strict=True)
        return [
            *(rule for name, source in square for rule in linear(name, source, (self.width, self.width), True)),
            *self.norm("attn_output_norm", first),
            *linear("ffn_up", up, (self.hidden, self.width), True),
            *linear("ffn_down", down, (self.width, self.hidden), True),
            *self.norm("layer_output_norm", second),
        ]

    def classifier(self, dense: str, output: str, bias: bool = True) -> list[TensorRule]:
        """A reranker's head: a square layer, and one that gives the score."""
        square = linear("cls", dense, (self.width, self.width), bias)
        return square + linear("cls.output", output, (1, self.width), True)
