"""The settings and tensor names that most decoders' checkpoints have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ggjit.errors import FormatError
from ggjit.ops import Tensor
from ggjit.weights import mapping
from ggjit.weights.mapping import Config, Weight, linear, pair_halves, stacked

MAX_ALL_EXPERTS = 1 << 17  # over all layers; the largest published models have about 30,000


@dataclass(frozen=True)
class DecoderConfig:
    config: Config
    vocab: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head: int  # its size

    @staticmethod
    def read(config: Config, head: int | None = None) -> DecoderConfig:
        """`head` is the size of a head where the config gives none, if that is not the width over the heads."""
        vocab, width = config.count("vocab_size"), config.count("hidden_size")
        depth, heads = config.count("num_hidden_layers", most=mapping.MAX_LAYERS), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
        head = config.count("head_dim", head or width // heads, most=mapping.MAX_HEAD_SIZE)
        return DecoderConfig(config, vocab, width, depth, heads, kv_heads, head)

    def settings(self, context: int = 2048, eps: float = 1e-6) -> dict[str, Any]:
        """The arguments are the defaults."""
        return {
            "vocab_size": self.vocab,
            "context_length": self.config.count("max_position_embeddings", context),
            "embedding_length": self.width,
            "block_count": self.depth,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": self.config.number("rms_norm_eps", eps),
        }

    def layers(self) -> Iterator[tuple[str, str]]:
        """Each layer's prefix in GGUF, and in the checkpoint."""
        return ((f"blk.{index}", f"model.layers.{index}") for index in range(self.depth))

    def ends(self, tied: bool = False, norm: Callable[[Tensor], Tensor] | None = None) -> list[Weight]:
        """The token table, the last norm and the output matrix. `tied` is the default."""
        table, tied = (self.vocab, self.width), self.config.flag("tie_word_embeddings", tied)
        return [
            Weight("token_embd.weight", "model.embed_tokens.weight", table),
            Weight("output_norm.weight", "model.norm.weight", (self.width,), norm),
            Weight("output.weight", "lm_head.weight", table, optional=tied),
        ]

    def norms(
        self, block: str, layer: str, second: str = "ffn_norm", norm: Callable[[Tensor], Tensor] | None = None
    ) -> list[Weight]:
        return [
            Weight(f"{block}.attn_norm.weight", f"{layer}.input_layernorm.weight", (self.width,), norm),
            Weight(f"{block}.{second}.weight", f"{layer}.post_attention_layernorm.weight", (self.width,), norm),
        ]

    def attention(self, block: str, layer: str, bias: bool, output_bias: bool, paired: bool = False) -> list[Weight]:
        """`paired` reorders queries and keys for RoPE's mode "normal"."""
        source, queries, keys = f"{layer}.self_attn", self.heads * self.head, (self.kv_heads * self.head, self.width)
        of_q, of_k = (pair_halves(heads) if paired else None for heads in (self.heads, self.kv_heads))
        return [
            *linear(f"{block}.attn_q", f"{source}.q_proj", (queries, self.width), bias, of_q),
            *linear(f"{block}.attn_k", f"{source}.k_proj", keys, bias, of_k),
            *linear(f"{block}.attn_v", f"{source}.v_proj", keys, bias),
            *linear(f"{block}.attn_output", f"{source}.o_proj", (self.width, queries), output_bias),
        ]

    def mlp(self, block: str, source: str, hidden: int, bias: bool = False, suffix: str = "") -> list[Weight]:
        return [
            *linear(f"{block}.ffn_gate{suffix}", f"{source}.gate_proj", (hidden, self.width), bias),
            *linear(f"{block}.ffn_up{suffix}", f"{source}.up_proj", (hidden, self.width), bias),
            *linear(f"{block}.ffn_down{suffix}", f"{source}.down_proj", (self.width, hidden), bias),
        ]

    def experts(
        self, block: str, source: str, count: int, hidden: int, names: str = "gate_proj up_proj down_proj"
    ) -> list[Weight]:
        """A checkpoint has three matrices for each expert, or all experts in two tensors."""
        if self.depth * count > MAX_ALL_EXPERTS:
            raise FormatError(
                f"{self.config.origin} has {self.depth:,} layers of {count:,} experts, "
                f"and the limit is {MAX_ALL_EXPERTS:,} experts in all"
            )
        gate, up, down = (f"{block}.ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
        gates, ups, downs = (tuple(f"{source}.{n}.{name}.weight" for n in range(count)) for name in names.split())
        return [
            Weight(gate, gates, (hidden, self.width), stacked),
            Weight(up, ups, (hidden, self.width), stacked),
            Weight(down, downs, (self.width, hidden), stacked),
            Weight(gate, f"{source}.gate_up_proj", (count, 2 * hidden, self.width), lambda both: both[:, :hidden]),
            Weight(up, f"{source}.gate_up_proj", (count, 2 * hidden, self.width), lambda both: both[:, hidden:]),
            Weight(down, f"{source}.down_proj", (count, self.width, hidden)),
        ]
