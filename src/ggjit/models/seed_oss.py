"""Seed-OSS: Qwen2's layers, with another name for the MLP's norm."""

from ggjit.nn.attention import Attention, AttentionShape, with_all_biases_or_none
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer


def load(weights: Weights) -> Network:
    shape = AttentionShape.read(weights.settings, weights.width)
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary)
        return DecoderLayer.load(weights, name, attention, GatedMlp.load(weights, name), "post_attention_norm")

    return decoder(with_all_biases_or_none(weights), layer)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"head_dim": 128, "num_key_value_heads": 8})
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    rope, computed = model.full_rope()
    layer = [
        *model.norms("post_attention_norm"),
        *model.attention(config.flag("attention_bias", True), config.flag("attention_out_bias")),
        *model.mlp(hidden, bias=config.flag("mlp_bias")),
    ]
    settings = {**model.settings(524_288), "feed_forward_length": hidden, **rope}
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("seed_oss", {"SeedOssForCausalLM": "seed_oss"}, map_checkpoint)
