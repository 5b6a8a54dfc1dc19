"""OLMoE: a norm over all queries and one over all keys, and experts in every layer."""

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import Mixture
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer


def load(weights: Weights) -> Network:
    shape, eps = AttentionShape.read(weights.settings, weights.width), weights.rms_eps
    rotary, normalized = Rotary.load(weights, shape.size, "neox"), weights.settings.flag("expert_weights_norm")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary, norm_eps=eps, whole_norms=True)
        return DecoderLayer.load(weights, name, attention, Mixture.load(weights, name, normalized=normalized))

    return decoder(weights, layer)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, hidden, bias = DecoderMapper.read(config), config.count("intermediate_size"), config.flag("attention_bias")
    config.choice("hidden_act", "silu", "swish")
    experts = config.count("num_experts", config.get("num_local_experts", 64), most=MAX_EXPERTS)
    rope, computed = model.full_rope()
    settings = {
        **model.settings(4096, 1e-5),
        **rope,
        "feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 8, most=experts),
        "expert_weights_norm": config.flag("norm_topk_prob"),
    }
    layer = model.norms() + model.attention(bias, bias) + model.whole_norms() + model.experts(experts, hidden)
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("olmoe", {"OlmoeForCausalLM": "olmoe"}, map_checkpoint)
