"""Phi-3, and the models that share its name in GGUF: Phi-3.5-mini, Phi-4, Phi-4-mini."""

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp, Linear, Linears
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer, linear


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    shape = AttentionShape.read(settings, width)
    rotary, window = Rotary.load(weights, shape.size, "neox"), settings.count("attention.sliding_window", 0, least=0)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, width, shape, rotary, window=window)
        return DecoderLayer.load(weights, name, attention, load_mlp(weights, name))

    return decoder(weights, layer)


def load_mlp(weights: Weights, name: str) -> GatedMlp:
    """`ffn_up` is (2 * hidden, width): the gate's rows, then up's."""
    width, hidden = weights.width, weights.settings.count("feed_forward_length")
    gate_up = Linears.load_fused(
        weights.requiring(".ffn_up.weight"), f"{name}.ffn_up", {"gate": hidden, "up": hidden}, width
    )
    return GatedMlp(gate_up, Linear.load(weights, f"{name}.ffn_down", width, hidden), ops.swiglu)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    config = config.with_defaults({"max_position_embeddings": 4096})
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    scaling = mapping.rope_section(config)
    key, size = "original_max_position_embeddings", model.rotated(1.0)
    original = config.count(key, scaling.get(key, 4096), least=2)
    # The first releases called LongRoPE "su" or "yarn".
    kind = mapping.rope_type(scaling, "longrope", "su", "yarn")
    rope, computed = mapping.rope(config, size) if kind == "default" else mapping.longrope(config, size, original)
    settings = {
        **model.settings(eps=1e-5),
        "feed_forward_length": hidden,
        "attention.sliding_window": config.count("sliding_window", 0, least=0),
        "rope.scaling.original_context_length": original,
        **rope,
    }

    width, queries = model.width, model.heads * model.head
    layer = [
        *model.norms(),
        *linear("attn_qkv", "self_attn.qkv_proj", (queries + 2 * model.kv_heads * model.head, width)),
        *linear("attn_output", "self_attn.o_proj", (width, queries)),
        *linear("ffn_up", "mlp.gate_up_proj", (2 * hidden, width)),
        *linear("ffn_down", "mlp.down_proj", (width, hidden)),
    ]
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("phi3", {"Phi3ForCausalLM": "phi3"}, map_checkpoint)
