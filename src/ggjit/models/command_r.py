"""Command R and Aya: attention and the MLP side by side after one LayerNorm, and scaled logits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import ParallelLayer, decoder
from ggjit.nn.gpt2_block import LayerNorm
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer


def load(weights: Weights, windows: Mapping[str, int] | None = None) -> Network:
    """With `windows`, only the layers that have one have RoPE."""
    settings, width, load_norm = weights.settings, weights.width, partial(LayerNorm.load, bias=False)
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_epsilon")
    rotary = Rotary.load(weights, shape.size, "normal")

    def layer(weights: Weights, name: str) -> ParallelLayer:
        window = windows[name] if windows else 0
        attention = Attention.load(
            weights, name, width, shape, None if windows and not window else rotary, window=window
        )
        if "blk.0.attn_q_norm.weight" in weights:  # each head has weights of its own
            heads = {"q": shape.heads, "k": shape.kv_heads}
            gains = [weights.vector(f"{name}.attn_{each}_norm.weight", n, shape.size) for each, n in heads.items()]
            attention = replace(attention, norms=tuple(LayerNorm(each, None, eps) for each in gains))
        return ParallelLayer(load_norm(weights, f"{name}.attn_norm"), attention, GatedMlp.load(weights, name))

    return decoder(weights, layer, load_norm, logit_scale=settings.optional_number("logit_scale") or 1.0)


def map_layers(model: DecoderMapper, base: float, own: Mapping[str, Any], more: list[TensorRule]) -> CheckpointMapping:
    config, hidden, bias = model.config, model.config.count("intermediate_size"), model.config.flag("attention_bias")
    config.choice("hidden_act", "silu", "swish")
    rope, computed = model.full_rope(base)
    settings = {
        **model.layer_norm_settings("layer_norm_eps", 8192),
        "feed_forward_length": hidden,
        "logit_scale": config.number("logit_scale", 0.0625),
        **rope,
        **own,
    }
    layer = model.norms()[:1] + model.attention(bias, bias) + model.mlp(hidden) + more
    return CheckpointMapping(settings, model.outer_weights(tied=True) + in_every_layer(model.depth, layer), computed)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.read(config)
    heads = {"q": model.heads, "k": model.kv_heads} if config.flag("use_qk_norm") else {}
    norms = [
        TensorRule(f"attn_{x}_norm.weight", f"self_attn.{x}_norm.weight", (n, model.head), mapping.to_f32)
        for x, n in heads.items()
    ]
    # The first release gives its true context under this key alone.
    own = {"context_length": config.count("model_max_length")} if config.get("model_max_length") else {}
    return map_layers(model, 500_000.0, own, norms)


ARCHITECTURE = Architecture("command-r", {"CohereForCausalLM": "cohere"}, map_checkpoint)
