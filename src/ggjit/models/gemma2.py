"""Gemma 2: sliding and full layers in turn, a norm on both sides of every block, and caps on scores and logits."""

from dataclasses import replace

from ggjit import ops
from ggjit.kernels.attention.scoring import SoftCap
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, periodic_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer, plus_one

_PERIOD, _WINDOW = 2, 4096
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": _WINDOW,
    **_CAPS,
}


def _score_divisor(depth: int, width: int, heads: int, head: int) -> int:
    """Attention's scores are divided by the root of this. No file has it, so the 27B model is known by its depth."""
    return max(width // heads, 1) if depth == 46 else head


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    shape, windows = AttentionShape.read(settings, width), layer_windows(weights, _PERIOD, _WINDOW)
    rotary = Rotary.load(weights, shape.size, "neox")
    scale = _score_divisor(len(windows), width, shape.heads, shape.size) ** -0.5
    settings.expect("attention.scale", scale)
    of_scores, of_logits = (settings.number(key, cap) if settings.get(key, cap) else 0.0 for key, cap in _CAPS.items())
    mods = [SoftCap(of_scores)] if of_scores else []

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(
            weights, name, width, shape, rotary, window=windows[name], scale=scale, score_mods=mods
        )
        return DecoderLayer.load(weights, name, attention, GatedMlp.load(weights, name, ops.geglu), post_norms=True)

    return decoder(weights, layer, embedding_scale=width**0.5, soft_cap=of_logits)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, _DEFAULTS, tied=True)
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    (rope, computed), bias = model.full_rope(), config.flag("attention_bias")
    settings = {
        **model.settings(8192),
        "feed_forward_length": hidden,
        **periodic_settings(config, model.depth, _PERIOD),
        **rope,
        **{key: config.optional_number(key) for key in _CAPS},
    }
    attention, inferred = model.attention(bias, bias), _score_divisor(model.depth, model.width, model.heads, model.head)
    if (gain := (inferred / config.number("query_pre_attn_scalar")) ** 0.5) != 1:  # never in Google's models
        attention = [
            replace(each, transform=lambda x: x.astype("f32") * gain) if each.name.startswith("attn_q") else each
            for each in attention
        ]
    layers = in_every_layer(model.depth, model.norms_on_both_sides(plus_one) + attention + model.mlp(hidden))
    return CheckpointMapping(settings, model.outer_weights(norm=plus_one) + layers, computed)


ARCHITECTURE = Architecture("gemma2", {"Gemma2ForCausalLM": "gemma2"}, map_checkpoint)
