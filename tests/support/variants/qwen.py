from support.variants import SIZES, Variant

# As published: a window's size is given, and not used.
QWEN = {**SIZES, "rope_theta": 5000.0, "use_sliding_window": False, "sliding_window": 24, "max_window_layers": 1}
QWEN2 = {
    **{key: value for key, value in QWEN.items() if key != "head_dim"},
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
}
QWEN3 = {**QWEN, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
MOE = {
    **QWEN,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "intermediate_size": 96,
    "moe_intermediate_size": 160,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = ("attention.sliding_window", "attention.sliding_window_pattern")

VARIANTS = {
    "qwen2": Variant({**QWEN2, "rope_scaling": YARN}),
    "qwen3": Variant({**QWEN3, "tie_word_embeddings": True}),
    "qwen3-sliding": Variant(
        {**QWEN3, "use_sliding_window": True}, unwritten=WINDOW, peer_differs="llama.cpp has no sliding layers"
    ),
    "qwen3moe": Variant({**MOE, "norm_topk_prob": True}),
    "qwen3moe-unnormalized": Variant(
        {**MOE, "norm_topk_prob": False, "use_sliding_window": True},
        unwritten=(*WINDOW, "expert_weights_norm"),
        peer_differs="llama.cpp always normalizes the experts' shares, and has no sliding layers",
    ),
}
