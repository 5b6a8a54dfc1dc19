"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts and prediction layer, with plain attention and RoPE on half a head."""

from dataclasses import replace

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import Mixture, or_dense
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.deepseek_mapper import SIGMOID, map_layers
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings


def load(weights: Weights) -> Network:
    shape, mlp = AttentionShape.read(weights.settings, weights.width), or_dense(Mixture.load_grouped, gating=SIGMOID)
    rotary = Rotary.load(weights, shape.size, "neox")
    eps = weights.rms_eps if any(f"blk.0.attn_{x}_norm.weight" in weights for x in "qk") else None

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary, norm_eps=eps)
        return DecoderLayer.load(weights, name, attention, mlp(weights, name), "post_attention_norm")

    biases = [f"attn_{x}.bias" for x in "qkv"]
    biases = biases if any(f"blk.0.{each}" in weights for each in biases) else []
    return decoder(weights.requiring("exp_probs_b.bias", *biases), layer, nextn=True)


_DEFAULTS = {
    "num_key_value_heads": 8,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_mtp_layers": 1,
}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {**_DEFAULTS, "n_routed_experts": whole.get("num_local_experts", 128)})
    config, (rope, computed) = model.config, mapping.rope(model.config, model.rotated(0.5))
    attention = model.norms("post_attention_norm") + model.attention(config.flag("attention_bias"), output_bias=False)
    attention += model.head_norms() if config.flag("use_qk_norm") else []
    return replace(map_layers(model, model.settings(131_072, 1e-5) | rope, attention), computed=computed)


ARCHITECTURE = Architecture("glm4moe", {"Glm4MoeForCausalLM": "glm4_moe"}, map_checkpoint)
