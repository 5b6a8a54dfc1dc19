"""Phi-1.5 and Phi-2: attention and the MLP side by side after one LayerNorm, with biases everywhere."""

from dataclasses import replace

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import ParallelLayer, decoder
from ggjit.nn.gpt2_block import LayerNorm, Mlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import OUTPUT, Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer, linear


def load(weights: Weights) -> Network:
    shape = AttentionShape.read(weights.settings, weights.width)
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> ParallelLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary)
        return ParallelLayer(LayerNorm.load(weights, f"{name}.attn_norm"), attention, Mlp.load(weights, name, ops.gelu))

    plain = decoder(weights.requiring(".bias"), layer, LayerNorm.load)
    if OUTPUT not in weights and "output.bias" not in weights:  # saved without its head
        return plain
    bias = weights.at_output().vector("output.bias", plain.vocab)
    return replace(plain, head=lambda x: plain.head(x) + bias)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size")
    config.choice("hidden_act", "gelu_new", "gelu_pytorch_tanh")
    config.choice("qk_layernorm", False)
    (rope, computed), width = mapping.rope(config, model.rotated(0.5)), model.width
    layer = [
        *(each for each in model.attention(True, False) if each.name != "attn_output.weight"),
        *linear("attn_output", "self_attn.dense", (width, model.heads * model.head), True),
        *linear("ffn_up", "mlp.fc1", (hidden, width), True),
        *linear("ffn_down", "mlp.fc2", (width, hidden), True),
        *mapping.with_norm_biases(model.norms()[:1]),
    ]
    table, norm, output = model.outer_weights()
    outer = mapping.with_norm_biases([table, replace(norm, source="model.final_layernorm.weight"), output])
    outer.append(TensorRule("output.bias", "lm_head.bias", (model.vocab,), optional=True))
    settings = {**model.layer_norm_settings("layer_norm_eps", 2048), "feed_forward_length": hidden, **rope}
    return CheckpointMapping(settings, outer + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("phi2", {"PhiForCausalLM": "phi"}, map_checkpoint)
