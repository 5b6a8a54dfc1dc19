from support.variants import SIZES, Variant

ROPE = {
    "hybrid": {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5},
    "hybrid_sliding": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.75},
}
ZAYA = {
    "architectures": ["ZayaForCausalLM"],
    "model_type": "zaya",
    **{key: value for key, value in SIZES.items() if key != "intermediate_size"},
    "num_hidden_layers": 3,
    "tie_word_embeddings": True,
    "moe_intermediate_size": 160,
    "num_experts": 3,
    "num_experts_per_tok": 1,
    "router_hidden_size": 32,
    "cca_time0": 2,
    "cca_time1": 2,
    "rope_parameters": ROPE,
}
FILLS = {
    "*.balancing_biases": lambda random, shape: random.normal(0, 0.03, shape),  # small, so that every class is picked
    "*.conv_qk_grouped.weight": lambda random, shape: random.normal(0, 0.12, shape),
}

VARIANTS = {
    "zaya1": Variant(ZAYA, FILLS, on_gpus=True),
    "zaya1-sliding": Variant(
        {
            **ZAYA,
            "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
            "sliding_window": 24,
        },
        FILLS,
        unwritten=(
            "attention.sliding_window",
            "attention.sliding_window_pattern",
            "rope.freq_base_swa",
            "rope.dimension_count_swa",
        ),
        peer_differs="llama.cpp has no sliding layers",
    ),
}
