"""The first Gemma, and CodeGemma: Llama's layers with GeGLU and scaled embeddings."""

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer, plus_one


def load(weights: Weights) -> Network:
    width = weights.width
    shape = AttentionShape.read(weights.settings, width)
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, width, shape, rotary)
        return DecoderLayer.load(weights, name, attention, GatedMlp.load(weights, name, ops.geglu))

    return decoder(weights, layer, embedding_scale=width**0.5)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"head_dim": 256, "num_key_value_heads": 16}, tied=True)
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("hidden_act", "gelu_pytorch_tanh", "gelu_new", "gelu")  # Google's configs mean tanh by the last too
    (rope, computed), bias = model.full_rope(), config.flag("attention_bias")
    layer = model.norms(norm=plus_one) + model.attention(bias, bias) + model.mlp(hidden)
    settings = {**model.settings(8192), "feed_forward_length": hidden, **rope}
    return CheckpointMapping(
        settings, model.outer_weights(norm=plus_one) + in_every_layer(model.depth, layer), computed
    )


ARCHITECTURE = Architecture("gemma", {"GemmaForCausalLM": "gemma"}, map_checkpoint)
