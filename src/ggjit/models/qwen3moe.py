"""Qwen3 with a mixture of experts in every layer."""

from ggjit.models import qwen
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.experts import MAX_EXPERTS, Mixture
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight


def _mixture(weights: Weights, layer: str, width: int) -> Mixture:
    return Mixture.load(weights, layer, width, normalized=weights.settings.flag("expert_weights_norm", True))


def load(weights: Weights) -> Network:
    return qwen.network(weights, head_norms=True, mlp=_mixture)


def _translate(config: Config) -> CheckpointMapping:
    config.choice("decoder_sparse_step", 1)
    config.choice("mlp_only_layers", [])
    model, hidden = DecoderConfig.read(config), config.count("moe_intermediate_size", 768)
    key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    experts = config.count(key, 128, most=MAX_EXPERTS)
    settings = {
        "feed_forward_length": config.count("intermediate_size", 6144),
        "expert_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 8, most=experts),
        "expert_weights_norm": config.flag("norm_topk_prob"),
    }
    weights = []
    for block, layer in model.layers():
        weights += [
            *qwen.normed_attention(model, block, layer),
            Weight(f"{block}.ffn_gate_inp.weight", f"{layer}.mlp.gate.weight", (experts, model.width)),
            *model.experts(block, f"{layer}.mlp.experts", experts, hidden),
        ]
    return qwen.translation(model, [qwen.has_window(config)] * model.depth, settings, weights)


CHECKPOINT = Architecture("qwen3moe", {"Qwen3MoeForCausalLM": "qwen3_moe"}, _translate)
