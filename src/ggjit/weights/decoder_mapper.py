"""Maps the settings and tensors that Llama-style checkpoints have in common to GGUF's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ggjit.errors import FormatError
from ggjit.weights import mapping
from ggjit.weights.mapping import (
    OUTPUT,
    TABLE,
    CheckpointMapping,
    Settings,
    TensorRule,
    Transform,
    linear,
    pair_halves,
    stacked,
)

MAX_EXPERTS = 1 << 12  # in one layer
MAX_ALL_EXPERTS = 1 << 17  # over all layers; the largest published models have about 30,000


@dataclass(frozen=True)
class DecoderMapper:
    """A checkpoint's sizes. The rules for the parts of a layer leave out its prefix: see `mapping.in_layer`."""

    config: Settings
    vocab: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head: int  # the size of one head

    @staticmethod
    def read(config: Settings, head: int | None = None) -> DecoderMapper:
        """`head` is the size of a head where the config gives none, if that is not the width over the heads."""
        vocab, width = config.count("vocab_size"), config.count("hidden_size")
        depth, heads = config.count("num_hidden_layers", most=mapping.MAX_LAYERS), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
        head = config.count("head_dim", head or width // heads, most=mapping.MAX_HEAD_SIZE)
        return DecoderMapper(config, vocab, width, depth, heads, kv_heads, head)

    @staticmethod
    def of_text(whole: Settings, defaults: Mapping[str, Any], tied: bool = False) -> DecoderMapper:
        """For a config that may be a multimodal one's section, with transformers' `defaults` for what it leaves out."""
        config, key = mapping.text_config(whole), "tie_word_embeddings"
        own = {key: whole.flag(key, config.flag(key, tied))}
        # A null switches off a window or a cap, but never RoPE.
        own |= {key: config.get(key, value) for key, value in defaults.items() if key.startswith("rope_")}
        return DecoderMapper.read(replace(config, values={**defaults, **config.values, **own}))

    def settings(self, context: int = 2048, eps: float = 1e-6) -> dict[str, Any]:
        """The GGUF settings that every decoder has. The arguments are for a config that lacks those keys."""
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

    def layer_norm_settings(self, eps: str, context: int) -> dict[str, Any]:
        """`settings` for a model with LayerNorm, whose epsilon has the key `eps`."""
        settings = self.settings(context)
        del settings["attention.layer_norm_rms_epsilon"]
        return settings | {"attention.layer_norm_epsilon": self.config.number(eps, 1e-5)}

    def rotated(self, share: float) -> int:
        """How many of a head's elements RoPE turns. `share` is the default."""
        key = "partial_rotary_factor"
        share = mapping.rope_section(self.config).number(key, self.config.number(key, share))
        if share > 1:
            raise self.config.invalid(key, share, "at most 1")
        return int(self.head * share)

    def full_rope(self, base: float = 10000.0) -> tuple[dict[str, Any], mapping.Computed]:
        """`mapping.rope` for an architecture that rotates whole heads."""
        for place in (self.config, mapping.rope_section(self.config)):
            place.choice("partial_rotary_factor", 1)
        return mapping.rope(self.config, self.head, base)

    def outer_weights(self, tied: bool = False, norm: Transform | None = None) -> list[TensorRule]:
        """The token table, the last norm and the output matrix. `tied` is the default."""
        table, tied = (self.vocab, self.width), self.config.flag("tie_word_embeddings", tied)
        return [
            TensorRule(TABLE, "model.embed_tokens.weight", table),
            TensorRule("output_norm.weight", "model.norm.weight", (self.width,), norm),
            TensorRule(OUTPUT, "lm_head.weight", table, optional=tied),
        ]

    def norms(self, second: str = "ffn_norm", norm: Transform | None = None) -> list[TensorRule]:
        return [
            TensorRule("attn_norm.weight", "input_layernorm.weight", (self.width,), norm),
            TensorRule(f"{second}.weight", "post_attention_layernorm.weight", (self.width,), norm),
        ]

    def norms_after(self) -> list[TensorRule]:
        return [
            TensorRule("post_attention_norm.weight", "post_attention_layernorm.weight", (self.width,)),
            TensorRule("post_ffw_norm.weight", "post_feedforward_layernorm.weight", (self.width,)),
        ]

    def norms_on_both_sides(self, norm: Transform | None = None) -> list[TensorRule]:
        return [
            *self.norms("post_attention_norm", norm),
            TensorRule("ffn_norm.weight", "pre_feedforward_layernorm.weight", (self.width,), norm),
            TensorRule("post_ffw_norm.weight", "post_feedforward_layernorm.weight", (self.width,), norm),
        ]

    def attention(self, bias: bool, output_bias: bool, paired: bool = False) -> list[TensorRule]:
        """`paired` reorders queries and keys for RoPE's mode "normal"."""
        queries, keys = self.heads * self.head, (self.kv_heads * self.head, self.width)
        of_q, of_k = (pair_halves(heads) if paired else None for heads in (self.heads, self.kv_heads))
        return [
            *linear("attn_q", "self_attn.q_proj", (queries, self.width), bias, of_q),
            *linear("attn_k", "self_attn.k_proj", keys, bias, of_k),
            *linear("attn_v", "self_attn.v_proj", keys, bias),
            *linear("attn_output", "self_attn.o_proj", (self.width, queries), output_bias),
        ]

    def head_norms(self, norm: Transform | None = None) -> list[TensorRule]:
        return [TensorRule(f"attn_{x}_norm.weight", f"self_attn.{x}_norm.weight", (self.head,), norm) for x in "qk"]

    def whole_norms(self) -> list[TensorRule]:
        """One over all heads of queries, and one over all of keys."""
        sizes = {"q": self.heads * self.head, "k": self.kv_heads * self.head}
        return [TensorRule(f"attn_{x}_norm.weight", f"self_attn.{x}_norm.weight", (size,)) for x, size in sizes.items()]

    def mlp(self, hidden: int, source: str = "mlp", bias: bool = False, suffix: str = "") -> list[TensorRule]:
        return [
            *linear(f"ffn_gate{suffix}", f"{source}.gate_proj", (hidden, self.width), bias),
            *linear(f"ffn_up{suffix}", f"{source}.up_proj", (hidden, self.width), bias),
            *linear(f"ffn_down{suffix}", f"{source}.down_proj", (self.width, hidden), bias),
        ]

    def with_dense_layers(self, mapped: CheckpointMapping, hidden: int) -> CheckpointMapping:
        """Gives a plain MLP to the layers in which a Qwen config has no experts. `hidden` is its default size."""
        config, step = self.config, self.config.count("decoder_sparse_step", 1)
        if not isinstance(listed := config.get("mlp_only_layers", []), list):
            raise config.invalid("mlp_only_layers", listed, "a list of layers")
        dense = [index for index in range(self.depth) if index in listed or (index + 1) % step]
        gone = tuple(f"blk.{index}.ffn_{part}" for index in dense for part in ("gate", "up", "down"))
        hidden = config.count("intermediate_size", hidden)
        kept = [x for x in mapped.weights if not x.name.startswith(gone)]
        weights = kept + [rule for index in dense for rule in mapping.in_layer(index, self.mlp(hidden))]
        return replace(mapped, settings={**mapped.settings, "feed_forward_length": hidden}, weights=weights)

    def experts(
        self, count: int, hidden: int, source: str = "mlp", names: str = "gate_proj up_proj down_proj"
    ) -> list[TensorRule]:
        """The router and the experts. A checkpoint has three matrices for each expert, or all in two tensors."""
        if self.depth * count > MAX_ALL_EXPERTS:
            raise FormatError(
                f"{self.config.origin} has {self.depth:,} layers of {count:,} experts, "
                f"and the limit is {MAX_ALL_EXPERTS:,} experts in all"
            )
        router, source = linear("ffn_gate_inp", f"{source}.gate", (count, self.width)), f"{source}.experts"
        gate, up, down = (f"ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
        gates, ups, downs = (tuple(f"{source}.{n}.{name}.weight" for n in range(count)) for name in names.split())
        return [
            *router,
            TensorRule(gate, gates, (hidden, self.width), stacked),
            TensorRule(up, ups, (hidden, self.width), stacked),
            TensorRule(down, downs, (self.width, hidden), stacked),
            TensorRule(gate, f"{source}.gate_up_proj", (count, 2 * hidden, self.width), lambda both: both[:, :hidden]),
            TensorRule(up, f"{source}.gate_up_proj", (count, 2 * hidden, self.width), lambda both: both[:, hidden:]),
            TensorRule(down, f"{source}.down_proj", (count, self.width, hidden)),
        ]
