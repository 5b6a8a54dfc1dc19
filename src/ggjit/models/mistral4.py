"""Mistral Small 4: DeepSeek-V3 with a softmax router, and with queries that grow slowly with their position."""

from dataclasses import replace

from ggjit.models.deepseek2 import load as load
from ggjit.nn import latent_mapper
from ggjit.weights import mapping
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

_YARN = {"type": "yarn", "factor": 128, "original_max_position_embeddings": 8192, "mscale": 1, "mscale_all_dim": 1}
_DEFAULTS = {
    **latent_mapper.V3,
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.1},
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "first_k_dense_replace": 0,
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1,
    "num_mtp_layers": 0,
}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = latent_mapper.read(whole, _DEFAULTS)
    config, rope = model.config, mapping.rope_section(model.config)
    config.choice("topk_group", config.count("n_group"))  # GGUF cannot say that two softmax scores judge a group
    rotated, plain = (config.count(f"qk_{part}_head_dim") for part in ("rope", "nope"))
    mapped = latent_mapper.map_layers(model, sigmoid=False, rotated_share=rotated / (rotated + plain))
    settings = dict(mapped.settings)
    if beta := rope.optional_number("llama_4_scaling_beta"):
        length = rope.count("original_max_position_embeddings")
        settings |= {"attention.temperature_scale": beta, "attention.temperature_length": length}
    ignored = [*mapped.ignored, "*vision_tower.*", "*multi_modal_projector.*"]
    return replace(mapped, settings=settings, ignored=ignored, architecture="mistral4")


ARCHITECTURE = Architecture("mistral4", {"Mistral4ForCausalLM": "mistral4"}, map_checkpoint)
