"""Qwen1.5, Qwen2, Qwen2.5 and QwQ: Llama's layers with biases on Q, K and V. Qwen3 builds on this file."""

from collections.abc import Callable
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape, with_all_biases_or_none
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, sliding_layers, window_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer

WINDOW = 4096  # where a config asks for one and gives no size


def load(weights: Weights, head_norms: bool = False, mlp: Callable[[Weights, str], Map] = GatedMlp.load) -> Network:
    shape, windows = AttentionShape.read(weights.settings, weights.width), layer_windows(weights)
    rotary, eps = Rotary.load(weights, shape.size, "neox"), weights.rms_eps if head_norms else None

    def layer(weights: Weights, name: str) -> DecoderLayer:  # (tokens, width) -> (tokens, width)
        attention = Attention.load(weights, name, weights.width, shape, rotary, norm_eps=eps, window=windows[name])
        return DecoderLayer.load(weights, name, attention, mlp(weights, name))

    return decoder(with_all_biases_or_none(weights), layer)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.read(config)
    return map_dense(model, model.attention(bias=True, output_bias=False))


def map_dense(model: DecoderMapper, attention: list[TensorRule]) -> CheckpointMapping:
    config, hidden = model.config, model.config.count("intermediate_size")
    first = config.count("max_window_layers", 28, least=0) if has_window(config) else model.depth
    slides = sliding_layers(config, [index >= first for index in range(model.depth)])
    return map_layers(model, slides, {"feed_forward_length": hidden}, attention + model.mlp(hidden))


def map_layers(
    model: DecoderMapper, slides: list[bool], own: dict[str, Any], layer: list[TensorRule]
) -> CheckpointMapping:
    """Adds what Qwen2, Qwen3 and Qwen3-MoE share to one's `own` settings and its rules for a layer."""
    config = model.config
    config.choice("hidden_act", "silu", "swish")
    if any(slides) and not has_window(config):
        raise config.invalid("layer_types", config.get("layer_types"), "all full_attention, as it has no window")
    rope, computed = model.full_rope()
    settings = {**model.settings(32768), **rope, **window_settings(config, slides, WINDOW), **own}
    layers = in_every_layer(model.depth, model.norms()) + in_every_layer(model.depth, layer)
    return CheckpointMapping(settings, model.outer_weights() + layers, computed)


def has_window(config: Settings) -> bool:
    return config.flag("use_sliding_window") and config.values.get("sliding_window", WINDOW) is not None


ARCHITECTURE = Architecture("qwen2", {"Qwen2ForCausalLM": "qwen2"}, map_checkpoint)
