"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and beside them a shared one that has a gate of its own."""

from dataclasses import replace

from ggjit.models import qwen2
from ggjit.nn.decoder import Map
from ggjit.nn.experts import Mixture, load_weighted_shared_expert
from ggjit.nn.sliding_window import sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, linear


def load(weights: Weights) -> Network:
    settings = weights.settings
    hidden = settings.count("expert_shared_feed_forward_length", settings.get("feed_forward_length"))

    def mlp(weights: Weights, layer: str) -> Map:
        routed = Mixture.load(weights, layer, normalized=settings.flag("expert_weights_norm"))
        return replace(routed, shared=load_weighted_shared_expert(weights, layer, hidden))

    return qwen2.load(weights, mlp=mlp)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    config.choice("decoder_sparse_step", 1)
    config.choice("mlp_only_layers", [])
    model, hidden = (
        DecoderMapper.of_text(config, {"num_key_value_heads": 16}),
        config.count("moe_intermediate_size", 1408),
    )
    experts = config.count("num_experts", 60, most=MAX_EXPERTS)
    shared = config.count("shared_expert_intermediate_size", 5632)
    settings = {
        "feed_forward_length": config.count("intermediate_size", 5632),
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": shared,
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 4, most=experts),
        "expert_weights_norm": config.flag("norm_topk_prob"),
    }
    layer = [
        *model.attention(config.flag("qkv_bias", True), output_bias=False),
        *model.experts(experts, hidden),
        *linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, model.width)),
        *model.mlp(shared, "mlp.shared_expert", suffix="_shexp"),
    ]
    last = config.count("max_window_layers", 28, least=0) if qwen2.has_window(config) else 0
    slides = sliding_layers(config, [index % 2 == 0 and index < last for index in range(model.depth)])
    return qwen2.map_layers(model, slides, settings, layer)


ARCHITECTURE = Architecture("qwen2moe", {"Qwen2MoeForCausalLM": "qwen2_moe"}, map_checkpoint)
