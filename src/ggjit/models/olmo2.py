"""OLMo 2 and 3: a norm after each block and none before, and norms over all queries and all keys."""

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, periodic, rope_of_each_kind, sliding_layers, window_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer

_PERIOD, _OLMO3_BASE = 4, 500_000.0


def load(weights: Weights) -> Network:
    settings, width, eps = weights.settings, weights.width, weights.rms_eps
    shape, windows = AttentionShape.read(settings, width), layer_windows(weights, _PERIOD, 0)
    full = Rotary.load(weights, shape.size, "neox")
    sliding = Rotary.sliding(settings, full.options["n_dims"], full.options["freq_base"])

    def layer(weights: Weights, name: str) -> DecoderLayer:
        window, rotary = windows[name], sliding if windows[name] else full
        attention = Attention.load(weights, name, width, shape, rotary, norm_eps=eps, whole_norms=True, window=window)
        return DecoderLayer.without_norms(attention, GatedMlp.load(weights, name)).with_post_norms(weights, name)

    return decoder(weights, layer)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, hidden, bias = DecoderMapper.read(config), config.count("intermediate_size"), config.flag("attention_bias")
    config.choice("hidden_act", "silu", "swish")
    computed: mapping.Computed = {}
    if config.get("model_type") == "olmo3":
        own = window_settings(config, sliding_layers(config, periodic(_PERIOD, model.depth)), 4096)
        own |= rope_of_each_kind(config, model.head, _OLMO3_BASE, _OLMO3_BASE)
    else:
        own, computed = model.full_rope()
    layer = model.norms_after() + model.attention(bias, bias) + model.whole_norms() + model.mlp(hidden)
    settings = {**model.settings(eps=1e-5), "feed_forward_length": hidden, **own}
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("olmo2", {"Olmo2ForCausalLM": "olmo2", "Olmo3ForCausalLM": "olmo3"}, map_checkpoint)
