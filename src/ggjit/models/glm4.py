"""GLM-4-0414 and GLM-Z1: a norm on both sides of every block, and RoPE on half of each head."""

from ggjit.models import phi3
from ggjit.nn.attention import Attention, AttentionShape, with_all_biases_or_none
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer, linear


def load(weights: Weights) -> Network:
    shape = AttentionShape.read(weights.settings, weights.width)
    # For the text model of GLM-4V, llama.cpp's converter writes sections and reorders the rows of each head.
    rotary = Rotary.load(weights, shape.size, "neox" if weights.settings.get("rope.dimension_sections") else "normal")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary)
        return DecoderLayer.load(weights, name, attention, phi3.load_mlp(weights, name), post_norms=True)

    return decoder(with_all_biases_or_none(weights), layer)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"head_dim": 128, "num_key_value_heads": 2})
    config, hidden, width = model.config, model.config.count("intermediate_size"), model.width
    config.choice("hidden_act", "silu", "swish")
    rope, computed = mapping.rope(config, model.rotated(0.5))
    layer = [
        *model.norms(),
        TensorRule("post_attention_norm.weight", "post_self_attn_layernorm.weight", (width,)),
        TensorRule("post_ffw_norm.weight", "post_mlp_layernorm.weight", (width,)),
        *model.attention(config.flag("attention_bias", True), output_bias=False),
        *linear("ffn_up", "mlp.gate_up_proj", (2 * hidden, width)),
        *linear("ffn_down", "mlp.down_proj", (width, hidden)),
    ]
    settings = {**model.settings(131_072, 1.5625e-7), "feed_forward_length": hidden, **rope}
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("glm4", {"Glm4ForCausalLM": "glm4"}, map_checkpoint)
