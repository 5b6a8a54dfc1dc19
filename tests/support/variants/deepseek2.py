from support.variants import SIZES, Variant

YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
V2 = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    **{key: value for key, value in SIZES.items() if key != "head_dim"},
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_theta": 5000,
    "rope_scaling": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.7,
}
# llama.cpp gives the model's epsilon to the low-rank norms too, so it agrees with transformers only at this one.
EPS = {"rms_norm_eps": 1e-6}
LITE = {"num_hidden_layers": 27, "first_k_dense_replace": 25, "q_lora_rank": None, "n_group": 1, "topk_group": 1}
V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
# With few heads, ReLU leaves many keys a score of exactly 0, and transformers breaks ties in no set order.
SPARSE = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 40, "num_nextn_predict_layers": 0}
GLM = {"rope_scaling": None, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
MISTRAL_ROPE = {"rope_theta": 5000, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}


def _named(name, model_type):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type}


def _gentle(random, shape):
    """Small steps, as in a trained model: 27 layers of full-sized ones would magnify the cache's rounding."""
    return random.normal(0, 0.3 * shape[-1] ** -0.5, shape)


def _with_prediction_layer(shapes):
    extra = {
        name.replace(".1.", ".2.", 1): shape for name, shape in shapes.items() if name.startswith("model.layers.1.")
    }
    return {**shapes, **extra, "model.layers.2.eh_proj.weight": [64, 128], "model.layers.2.enorm.weight": [64]}


VARIANTS = {
    "deepseek-v2-lite": Variant(
        {**V2, **EPS, **LITE, "topk_method": "greedy", "intermediate_size": 32},
        fills={"*.o_proj.*": _gentle, "*.down_proj.*": _gentle},
        seed=1,  # with 0, two experts all but tie for one token, and the cache's rounding decides
    ),
    "deepseek-v2": Variant(
        {**V2, "rope_scaling": {**YARN, "mscale": 1.2, "mscale_all_dim": 1.2}},
        peer_differs="llama.cpp judges a group of experts by its best two, as V3 does, and V2 by its best",
    ),
    "deepseek-v3": Variant(
        {**V2, **EPS, **V3}, published=_with_prediction_layer, optional=("exp_probs_b.bias",), on_gpus=True
    ),
    "deepseek-v32": Variant(
        {**V2, **EPS, **V3, **SPARSE, **_named("DeepseekV32", "deepseek_v32")},
        optional=("exp_probs_b.bias",),
        seed=1,  # with many, two keys all but tie for the last pick, and the cache's rounding decides
    ),
    "glm-dsa": Variant(
        {**V2, **EPS, **V3, **SPARSE, **GLM, **_named("GlmMoeDsa", "glm_moe_dsa")}
        | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        seed=5,
        optional=("exp_probs_b.bias",),
        on_gpus=True,
    ),
    "glm-dsa-mixed": Variant(
        {**V2, **V3, **SPARSE, **GLM, **_named("GlmMoeDsa", "glm_moe_dsa")}
        | {"mlp_layer_types": ["sparse", "dense"], "attention_bias": True, "index_topk": 128},
        optional=("exp_probs_b.bias", "attn_q_a.bias", "attn_kv_a_mqa.bias", "attn_output.bias"),
        converted=False,
        peer_runs=False,
    ),
    "glm4-moe-lite": Variant(
        {**V2, **EPS, **V3, **GLM, **_named("Glm4MoeLite", "glm4_moe_lite")}, optional=("exp_probs_b.bias",)
    ),
    "mistral4": Variant(
        {key: value for key, value in V2.items() if key not in ("rope_scaling", "rope_theta", "topk_method")}
        | {**EPS, **_named("Mistral4", "mistral4"), "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
        | {"rope_parameters": {**YARN, **MISTRAL_ROPE, "original_max_position_embeddings": 32, "factor": 8}},
        converted=False,
    ),
}
