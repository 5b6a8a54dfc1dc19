"""Phi-3, and the models that share its name in GGUF: Phi-3.5-mini, Phi-4, Phi-4-mini."""

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.linear import GatedMlp, Linear, Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight


def load(weights: Weights) -> Network:
    settings = weights.settings
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_rms_epsilon")
    rotary, window = Rotary.load(weights, shape.size, "neox"), settings.count("attention.sliding_window", 0, least=0)

    def layer(name: str) -> DecoderLayer:
        if f"{name}.attn_q.weight" not in weights:
            weights.require(f"{name}.attn_qkv.weight")
        weights.require(f"{name}.ffn_up.weight")  # the gate's rows, and then its partner's
        gate_up = Linears.load_fused(weights, f"{name}.ffn_up", {"gate": hidden, "up": hidden}, width)
        return DecoderLayer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            Attention.load(weights, name, width, shape, rotary, window=window),
            Norm.load(weights, f"{name}.ffn_norm", width, eps),
            GatedMlp(gate_up, Linear.load(weights, f"{name}.ffn_down", width, hidden), ops.swiglu),
        )

    return decoder(weights, width, eps, [layer(name) for name in weights.layer_names()])


def _translate(config: Config) -> CheckpointMapping:
    model, hidden = DecoderConfig.read(config), config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    scaling = mapping.rope_section(config)
    part = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    if part > 1:
        raise config.invalid("partial_rotary_factor", part, "at most 1")
    key, size = "original_max_position_embeddings", int(model.head * part)
    original = config.count(key, scaling.get(key, 4096), least=2)
    # The first releases called LongRoPE "su" or "yarn".
    kind = scaling.choice("rope_type" if scaling.get("rope_type") else "type", "default", "longrope", "su", "yarn")
    rope, computed = mapping.rope(config, size) if kind == "default" else mapping.longrope(config, size, original)
    settings = {
        **model.settings(context=4096, eps=1e-5),
        "feed_forward_length": hidden,
        "attention.sliding_window": config.count("sliding_window", 0, least=0),
        "rope.scaling.original_context_length": original,
        **rope,
    }

    weights, width, queries = model.ends(), model.width, model.heads * model.head
    matrices = {
        "attn_qkv": ("self_attn.qkv_proj", (queries + 2 * model.kv_heads * model.head, width)),
        "attn_output": ("self_attn.o_proj", (width, queries)),
        "ffn_up": ("mlp.gate_up_proj", (2 * hidden, width)),
        "ffn_down": ("mlp.down_proj", (width, hidden)),
    }
    for block, layer in model.layers():
        weights += model.norms(block, layer)
        for name, (source, shape) in matrices.items():
            weights.append(Weight(f"{block}.{name}.weight", f"{layer}.{source}.weight", shape))
    return CheckpointMapping(settings, weights, computed, ignored=["*.rotary_emb.inv_freq"])


CHECKPOINT = Architecture("phi3", {"Phi3ForCausalLM": "phi3"}, _translate)
