"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and beside them a shared one that has a gate of its own."""

from ggjit.models import qwen2, qwen35moe
from ggjit.nn.experts import or_dense
from ggjit.nn.sliding_window import sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

_DEFAULTS = {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
_DEFAULTS |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}


def load(weights: Weights) -> Network:
    weights.settings = weights.settings.with_defaults({"expert_weights_norm": False})
    return qwen2.load(weights, mlp=or_dense(qwen35moe.load_mixture))


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(config, _DEFAULTS)
    settings, mlp = qwen35moe.map_mixture(model)
    settings["expert_weights_norm"] = config.flag("norm_topk_prob")
    layer = model.attention(config.flag("qkv_bias", True), output_bias=False) + mlp
    last = config.count("max_window_layers", 28, least=0) if qwen2.has_window(config) else 0
    slides = sliding_layers(config, [index % 2 == 0 and index < last for index in range(model.depth)])
    return model.with_dense_layers(qwen2.map_layers(model, slides, settings, layer), 5632)


ARCHITECTURE = Architecture("qwen2moe", {"Qwen2MoeForCausalLM": "qwen2_moe"}, map_checkpoint)
