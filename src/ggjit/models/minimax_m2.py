"""MiniMax-M2: a norm over all queries and one over all keys, and experts that are chosen by biased sigmoids."""

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import Mixture
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.deepseek_mapper import SIGMOID
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer


def load(weights: Weights) -> Network:
    shape, eps = AttentionShape.read(weights.settings, weights.width), weights.rms_eps
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary, norm_eps=eps, whole_norms=True)
        return DecoderLayer.load(weights, name, attention, Mixture.load_grouped(weights, name, SIGMOID, True))

    return decoder(weights.requiring("exp_probs_b.bias"), layer)


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"head_dim": 128, "num_key_value_heads": 8})
    config, hidden = model.config, model.config.count("intermediate_size", 1536)
    config.choice("hidden_act", "silu", "swish")
    config.choice("scoring_func", "sigmoid")
    config.choice("sliding_window", None)
    experts = config.count("num_local_experts", config.get("num_experts", 256), most=MAX_EXPERTS)
    rotated = model.rotated(config.count("rotary_dim", model.head, most=model.head) / model.head)
    rope, computed = mapping.rope(config, rotated, 5e6)
    settings = {
        **model.settings(196_608),
        **rope,
        "feed_forward_length": hidden,
        "expert_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 8, most=experts),
        "expert_gating_func": SIGMOID,
    }
    layer = model.norms() + model.attention(bias=False, output_bias=False) + model.whole_norms()
    for source in ("block_sparse_moe", "mlp"):  # the published name, and transformers'
        layer += model.experts(experts, hidden, source, "w1 w3 w2")
        layer.append(TensorRule("exp_probs_b.bias", f"{source}.e_score_correction_bias", (experts,)))
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("minimax-m2", {"MiniMaxM2ForCausalLM": "minimax_m2"}, map_checkpoint)
