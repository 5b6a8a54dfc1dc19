"""ERNIE 4.5: Llama's layers, whose checkpoints already rotate neighbouring elements."""

from ggjit.models import llama
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer

load = llama.load
BASE = 500_000.0


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"head_dim": 128, "num_key_value_heads": 2}, tied=True)
    config, hidden, bias = model.config, model.config.count("intermediate_size"), model.config.flag("use_bias")
    config.choice("hidden_act", "silu", "swish")
    rope, computed = model.full_rope(BASE)
    settings = {**model.settings(131_072, 1e-5), "feed_forward_length": hidden, **rope}
    layer = model.norms() + model.attention(bias, bias) + model.mlp(hidden, bias=bias)
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


_CLASSES = {"Ernie4_5ForCausalLM": "ernie4_5", "Ernie4_5_ForCausalLM": "ernie4_5"}
ARCHITECTURE = Architecture("ernie4_5", _CLASSES, map_checkpoint)
