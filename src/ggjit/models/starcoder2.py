"""StarCoder2: GPT-2's layers with RoPE, grouped heads and a sliding window."""

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.gpt2_block import LayerNorm, Mlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import SIZE, layer_windows
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer, linear


def load(weights: Weights) -> Network:
    shape, windows = AttentionShape.read(weights.settings, weights.width), layer_windows(weights, 0, 0)
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        return DecoderLayer(
            LayerNorm.load(weights, f"{name}.attn_norm"),
            Attention.load(weights, name, weights.width, shape, rotary, window=windows[name]),
            LayerNorm.load(weights, f"{name}.ffn_norm"),
            Mlp.load(weights, name, ops.gelu),
        )

    biased = any(f"blk.0.{each}.bias" in weights for each in ("attn_output", "ffn_up"))
    return decoder(weights.requiring(".bias") if biased else weights, layer, LayerNorm.load)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"num_key_value_heads": 2}, tied=True)
    config, hidden, width = model.config, model.config.count("intermediate_size"), model.width
    config.choice("hidden_act", "gelu_pytorch_tanh", "gelu_new")
    (rope, computed), bias = model.full_rope(), config.flag("use_bias", True)
    settings = {**model.layer_norm_settings("norm_epsilon", 4096), "feed_forward_length": hidden, **rope}
    if window := config.count("sliding_window", 0, least=0):
        settings[SIZE] = window
    layer = [
        *model.attention(bias, bias),
        *linear("ffn_up", "mlp.c_fc", (hidden, width), bias),
        *linear("ffn_down", "mlp.c_proj", (width, hidden), bias),
        *mapping.with_norm_biases(model.norms()),
    ]
    weights = mapping.with_norm_biases(model.outer_weights()) + in_every_layer(model.depth, layer)
    return CheckpointMapping(settings, weights, computed)


ARCHITECTURE = Architecture("starcoder2", {"Starcoder2ForCausalLM": "starcoder2"}, map_checkpoint)
