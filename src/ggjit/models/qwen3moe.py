"""Qwen3 with a mixture of experts in every layer."""

from ggjit.models import qwen2
from ggjit.nn.experts import Mixture, or_dense
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings


def load(weights: Weights) -> Network:
    mixture = or_dense(Mixture.load, normalized=weights.settings.flag("expert_weights_norm", True))
    return qwen2.load(weights, head_norms=True, mlp=mixture)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(config, {"num_key_value_heads": 4})
    hidden = config.count("moe_intermediate_size", 768)
    key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    experts = config.count(key, 128, most=MAX_EXPERTS)
    settings = {
        "expert_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 8, most=experts),
        "expert_weights_norm": config.flag("norm_topk_prob"),
    }
    bias = config.flag("attention_bias")
    layer = model.attention(bias, bias) + model.head_norms() + model.experts(experts, hidden)
    return model.with_dense_layers(
        qwen2.map_layers(model, [qwen2.has_window(config)] * model.depth, settings, layer), 6144
    )


ARCHITECTURE = Architecture("qwen3moe", {"Qwen3MoeForCausalLM": "qwen3_moe"}, map_checkpoint)
