"""SmolLM3: Llama, without RoPE in every fourth layer."""

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, periodic, sliding_layers, window_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer

_PERIOD, _BASE, _ROTATES = 4, 2e6, "attention.rope_pattern"


def load(weights: Weights) -> Network:
    shape, windows = AttentionShape.read(weights.settings, weights.width), layer_windows(weights)
    rotary, usual = Rotary.load(weights, shape.size, "normal"), periodic(_PERIOD, len(windows))

    def layer(weights: Weights, name: str) -> DecoderLayer:
        own = rotary if weights.settings.flag(_ROTATES, usual[weights.index]) else None
        attention = Attention.load(weights, name, weights.width, shape, own, window=windows[name])
        return DecoderLayer.load(weights, name, attention, GatedMlp.load(weights, name))

    return decoder(weights, layer)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"num_key_value_heads": 4}, tied=True)
    config, hidden, depth = model.config, model.config.count("intermediate_size"), model.depth
    config.choice("hidden_act", "silu", "swish")
    rotates = config.get("no_rope_layers", periodic(config.count("no_rope_layer_interval", _PERIOD), depth))
    if not isinstance(rotates, list) or len(rotates) < depth or any(each not in (0, 1) for each in rotates):
        raise config.invalid("no_rope_layers", rotates, f"1 or 0 for each of {depth} layers")
    rotates = [bool(each) for each in rotates[:depth]]  # despite the name, 1 is a layer with RoPE
    windowed = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    slides = sliding_layers(config, [windowed and not each for each in rotates])
    (rope, computed), bias = model.full_rope(_BASE), config.flag("attention_bias")
    settings = {**model.settings(32768), "feed_forward_length": hidden, **rope, **window_settings(config, slides)}
    if rotates != periodic(_PERIOD, depth):
        settings[_ROTATES] = rotates
    layer = model.norms() + model.attention(bias, bias, paired=True) + model.mlp(hidden, bias=config.flag("mlp_bias"))
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(depth, layer), computed)


ARCHITECTURE = Architecture("smollm3", {"SmolLM3ForCausalLM": "smollm3"}, map_checkpoint)
