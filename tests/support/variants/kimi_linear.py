from support.variants import SIZES, Variant
from support.variants.mamba_hybrids import FILLS

CONFIG = {
    **SIZES,
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "rms_norm_eps": 1e-6,  # llama.cpp uses this for the latents, queries and keys too, where transformers has 1e-6
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "linear_attn_config": {
        "full_attn_layers": [2],
        "kda_layers": [1, 3],
        "head_dim": 32,
        "num_heads": 4,
        "short_conv_kernel_size": 4,
    },
    "mla_use_nope": True,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "num_experts": 6,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 160,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.446,
}
_TAPS = {"*_conv1d.weight": FILLS["*.conv1d.weight"]}


def _published(shapes):
    """transformers saves the dense MLP under the experts' name too."""
    return {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): shape for name, shape in shapes.items()}


VARIANTS = {"kimi-linear": Variant(CONFIG, {**FILLS, **_TAPS}, _published, optional=("exp_probs_b.bias",))}
