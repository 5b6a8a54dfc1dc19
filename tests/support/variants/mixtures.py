from support.variants import SIZES, Variant


def named(architecture, model_type, **config):
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type, **SIZES, **config}


def without_head_dim(config):
    return {key: value for key, value in config.items() if key != "head_dim"}


def _as_ernie_is_published(shapes):
    renamed = {name.replace("gate.moe_statics", "moe_statics"): shape for name, shape in shapes.items()}
    return renamed | {"model.mtp_emb_norm.0.weight": [64]}


GLM = {
    "rope_theta": 5000.0,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.7,
}
EXPERTS = {"rope_theta": 5000.0, "num_experts": 6, "num_experts_per_tok": 2}
ERNIE = {"moe_num_experts": 6, "moe_k": 2, "moe_layer_start_index": 1, "moe_layer_interval": 1}
LLAMA4 = {
    "num_hidden_layers": 4,
    "intermediate_size_mlp": 96,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "interleave_moe_layer_step": 2,
    "rope_theta": 5000.0,
}
BIAS = {"*e_score_correction_bias": lambda random, shape: random.normal(0, 0.1, shape)}

VARIANTS = {
    "glm4moe": Variant(
        named(
            "Glm4Moe",
            "glm4_moe",
            **GLM,
            **{"n_group": 4, "topk_group": 2, "num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5},
            **{"attention_bias": True, "use_qk_norm": True},
        ),
        converter_flags=("--no-mtp",),
    ),
    "minimax-m2": Variant(
        named(
            "MiniMaxM2",
            "minimax_m2",
            **{"rope_theta": 5000.0, "rotary_dim": 16, "scoring_func": "sigmoid"},
            **{"num_local_experts": 6, "num_experts_per_tok": 2},
        )
    ),
    "qwen2moe": Variant(
        without_head_dim(
            named("Qwen2Moe", "qwen2_moe", **EXPERTS, moe_intermediate_size=160, shared_expert_intermediate_size=96)
        )
    ),
    "olmoe": Variant(
        without_head_dim(named("Olmoe", "olmoe", **EXPERTS, num_key_value_heads=4, rms_norm_eps=1e-5, clip_qkv=None)),
        seed=1,
    ),
    "ernie4_5": Variant(named("Ernie4_5", "ernie4_5", rope_theta=5000.0, tie_word_embeddings=True)),
    "ernie4_5-moe": Variant(
        named(
            "Ernie4_5_Moe",
            "ernie4_5_moe",
            **ERNIE,
            **{
                "rope_theta": 5000.0,
                "intermediate_size": 128,
                "moe_intermediate_size": 32,
                "moe_num_shared_experts": 2,
            },
        ),
        BIAS,
        published=_as_ernie_is_published,
        optional=("exp_probs_b.bias",),
    ),
    "hunyuan-dense": Variant(
        named(
            "HunYuanDenseV1",
            "hunyuan_v1_dense",
            **{"rope_theta": 10000.0, "rope_scaling": {"type": "dynamic", "alpha": 50.0, "factor": 1.0}},
            max_position_embeddings=32768,
        )
    ),
    "hunyuan-moe": Variant(
        named(
            "HunYuanMoEV1",
            "hunyuan_v1_moe",
            **{"rope_theta": 5000.0, "num_experts": 6, "moe_topk": [2, 2]},
            **{"moe_intermediate_size": [160, 160], "num_shared_expert": [1, 1]},
        )
    ),
    "llama4": Variant(
        named("Llama4", "llama4_text", **LLAMA4, attention_chunk_size=24, floor_scale=10, attn_scale=0.5),
        {"*experts.*_proj": lambda random, shape: random.normal(0, shape[1] ** -0.5, shape)},
        unwritten=("attention.chunk_size", "attention.temperature_scale", "attention.temperature_length"),
        peer_differs="llama.cpp has the published models' chunks and temperature built in",
    ),
}
