"""EXAONE 4: a norm after each block and none before. In a model with a window, only the sliding layers have RoPE."""

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import SIZE, layer_windows, periodic_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer

_PERIOD, _WINDOW = 4, 4096


def load(weights: Weights) -> Network:
    settings, width, eps = weights.settings, weights.width, weights.rms_eps
    shape, windows = AttentionShape.read(settings, width), layer_windows(weights, _PERIOD, 0)
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        own = rotary if windows[name] or not settings.get(SIZE) else None
        attention = Attention.load(weights, name, width, shape, own, norm_eps=eps, window=windows[name])
        return DecoderLayer.without_norms(attention, GatedMlp.load(weights, name)).with_post_norms(weights, name)

    return decoder(weights, layer)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"num_key_value_heads": 32, "sliding_window": _WINDOW})
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    rope, computed = model.full_rope()
    settings = {**model.settings(eps=1e-5), "feed_forward_length": hidden, **rope}
    if config.get("sliding_window") is not None:  # beside layer_types, published configs have a pattern such as "LLLG"
        period = _PERIOD if config.get("layer_types") else config.count("sliding_window_pattern", _PERIOD)
        settings |= periodic_settings(config, model.depth, period)
    layer = model.norms_after() + model.attention(False, False) + model.head_norms() + model.mlp(hidden)
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("exaone4", {"Exaone4ForCausalLM": "exaone4"}, map_checkpoint)
