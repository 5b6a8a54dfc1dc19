from support.variants import SIZES, Variant

COMMON = {
    **{key: value for key, value in SIZES.items() if key != "rms_norm_eps"},
    "norm_eps": 1e-3,
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_attention_heads": 2,  # llama.cpp takes all heads together to be as wide as the model
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "conv_bias": False,
    "rope_theta": 5000.0,
}
FILLS = {"*.conv.conv.weight": lambda random, shape: random.normal(0, 0.5, shape)}

VARIANTS = {
    "lfm2": Variant(
        {
            **COMMON,
            "architectures": ["Lfm2ForCausalLM"],
            "model_type": "lfm2",
            "block_ff_dim": 140,  # which becomes 160
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.5,
            "block_multiple_of": 32,
        },
        FILLS,
    ),
    "lfm2moe": Variant(
        {
            **COMMON,
            "architectures": ["Lfm2MoeForCausalLM"],
            "model_type": "lfm2_moe",
            "num_dense_layers": 1,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 160,
            "use_expert_bias": True,
        },
        FILLS,
        optional=("exp_probs_b.bias",),
    ),
}
