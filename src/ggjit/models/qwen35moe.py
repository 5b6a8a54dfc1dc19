"""Qwen 3.5 with a mixture of experts, and beside it a shared expert that has a gate of its own."""

from dataclasses import replace
from typing import Any

from ggjit.models import qwen35
from ggjit.nn.delta_net import delta_weights
from ggjit.nn.experts import Mixture, load_weighted_shared_expert
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, linear


def load_mixture(weights: Weights, layer: str) -> Mixture:
    settings = weights.settings
    hidden = settings.count("expert_shared_feed_forward_length", settings.get("feed_forward_length"))
    routed = Mixture.load(weights, layer, normalized=settings.flag("expert_weights_norm", True))
    return replace(routed, shared=load_weighted_shared_expert(weights, layer, hidden))


def load(weights: Weights) -> Network:
    return qwen35.load(weights, load_mixture)


def map_mixture(model: DecoderMapper) -> tuple[dict[str, Any], list[TensorRule]]:
    text = model.config
    experts, hidden = text.count("num_experts", 256, most=MAX_EXPERTS), text.count("moe_intermediate_size", 512)
    shared = text.count("shared_expert_intermediate_size", 512)
    settings = {
        "expert_count": experts,
        "expert_used_count": text.count("num_experts_per_tok", 8, most=experts),
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": shared,
    }
    return settings, [
        *model.experts(experts, hidden),
        *linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, model.width)),
        *model.mlp(shared, "mlp.shared_expert", suffix="_shexp"),
    ]


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = qwen35.text_model(config, {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2})
    return qwen35.map_layers(model, *map_mixture(model), delta_weights)


_CLASSES = {"Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe", "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text"}
ARCHITECTURE = Architecture("qwen35moe", _CLASSES, map_checkpoint)
