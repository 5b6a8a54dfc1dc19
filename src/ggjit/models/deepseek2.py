"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after a few dense layers."""

from ggjit.nn import latent_mapper
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import Mixture, or_dense
from ggjit.nn.latent_attention import LatentAttention
from ggjit.nn.latent_mapper import V3
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

load_mlp = or_dense(Mixture.load_grouped)


def load_layer(weights: Weights, name: str, attention: LatentAttention | None = None) -> DecoderLayer:
    attention = attention or LatentAttention.load(weights, name)
    return DecoderLayer.load(weights, name, attention, load_mlp(weights, name))


def load(weights: Weights) -> Network:
    return decoder(weights, load_layer, nextn=True)


GLM = {**V3, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256}
_FLASH = {"q_lora_rank": 768, "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
_V2 = {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407, "norm_topk_prob": False}
_V2 |= {"max_position_embeddings": 2048, "first_k_dense_replace": 0, "routed_scaling_factor": 1, "num_mtp_layers": 0}
_DEFAULTS = {
    "deepseek_v2": {**V3, **_V2, **dict.fromkeys(("num_experts_per_tok", "n_group", "topk_group"))},
    "deepseek_v3": V3,
    "glm4_moe_lite": {**GLM, **_FLASH, "first_k_dense_replace": 1, "routed_scaling_factor": 1.8},
}


def map_checkpoint(config: Settings) -> CheckpointMapping:
    kind = config.get("model_type")
    if kind == "deepseek_v2":  # DeepSeek's code, transformers and llama.cpp each do something different with it
        config.choice("norm_topk_prob", False)
    return latent_mapper.map_layers(latent_mapper.read(config, _DEFAULTS[kind]), sigmoid=kind != "deepseek_v2")


_CLASSES = {
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
}
ARCHITECTURE = Architecture("deepseek2", _CLASSES, map_checkpoint)
