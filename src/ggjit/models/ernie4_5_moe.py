"""ERNIE 4.5 with experts, which are chosen by a biased softmax, after a few dense layers."""

from ggjit.models import ernie4_5, llama
from ggjit.nn.experts import Mixture, or_dense
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.deepseek_mapper import SOFTMAX
from ggjit.weights.mapping import (
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_every_layer,
    in_layer,
    to_f32,
)


def load(weights: Weights) -> Network:
    weights.settings.get("interleave_moe_layer_step")  # the tensors show which layers have experts
    return llama.load(weights, or_dense(Mixture.load_grouped, gating=SOFTMAX, normalized=True))


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"num_key_value_heads": 4}, tied=True)
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("use_bias", False)
    config.choice("hidden_act", "silu", "swish")
    config.choice("moe_norm_min", 1e-12)
    first, last = config.count("moe_layer_start_index", 1, least=0), config.count("moe_layer_end_index", -1, least=-1)
    last, step = model.depth if last < 0 else last, config.count("moe_layer_interval", 1)
    experts = config.count("moe_num_experts", config.get("num_experts", 64), most=MAX_EXPERTS)
    narrow, shared = config.count("moe_intermediate_size", 1536), config.count("moe_num_shared_experts", 2, least=0)
    rope, computed = model.full_rope(ernie4_5.BASE)
    settings = {
        **model.settings(131_072, 1e-5),
        **rope,
        "feed_forward_length": hidden,
        "leading_dense_block_count": first,
        "interleave_moe_layer_step": step,
        "expert_count": experts,
        "expert_used_count": config.count("moe_k", config.get("num_experts_per_tok", 6), most=experts),
        "expert_feed_forward_length": narrow,
        "expert_shared_count": shared,
        "expert_shared_feed_forward_length": shared * narrow,
    }
    mixture = model.experts(experts, narrow)
    for source in ("mlp", "mlp.gate"):  # the published name, and transformers'
        mixture.append(
            TensorRule("exp_probs_b.bias", f"{source}.moe_statics.e_score_correction_bias", (1, experts), to_f32)
        )
    if shared:
        mixture += model.mlp(shared * narrow, "mlp.shared_experts", suffix="_shexp")
    weights = model.outer_weights() + in_every_layer(model.depth, model.norms() + model.attention(False, False))
    for index in range(model.depth):
        weights += in_layer(index, mixture if first <= index <= last and (index + 1) % step == 0 else model.mlp(hidden))
    return CheckpointMapping(settings, weights, computed, ignored=["model.mtp_*"])


ARCHITECTURE = Architecture("ernie4_5-moe", {"Ernie4_5_MoeForCausalLM": "ernie4_5_moe"}, map_checkpoint)
