"""LFM2 with a mixture of experts in all but its first layers."""

from ggjit.models import lfm2
from ggjit.nn.experts import SIGMOID, Mixture, or_dense
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule


def load(weights: Weights) -> Network:
    return lfm2.load(weights, or_dense(Mixture.load_grouped, gating=SIGMOID, normalized=True, eps=1e-6))


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.read(config.with_defaults({"num_key_value_heads": 8}))
    count, dense = config.count("num_experts", 32, most=MAX_EXPERTS), config.count("num_dense_layers", 2, least=0)
    hidden, each_hidden = config.count("intermediate_size", 7168), config.count("moe_intermediate_size", 1792)
    settings = {
        "feed_forward_length": hidden,
        "leading_dense_block_count": dense,
        "expert_count": count,
        "expert_used_count": config.count("num_experts_per_tok", 4, most=count),
        "expert_feed_forward_length": each_hidden,
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
    }
    experts = model.experts(count, each_hidden, "feed_forward", "w1 w3 w2")
    if config.flag("use_expert_bias", True):
        experts.append(TensorRule("exp_probs_b.bias", "feed_forward.expert_bias", (count,)))
    return lfm2.map_layers(model, settings, lambda n: lfm2.dense_mlp(model.width, hidden) if n < dense else experts)


ARCHITECTURE = Architecture("lfm2moe", {"Lfm2MoeForCausalLM": "lfm2_moe"}, map_checkpoint)
