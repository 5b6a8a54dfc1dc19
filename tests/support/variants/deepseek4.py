import numpy as np

from support.variants import SIZES, Variant

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    **{key: value for key, value in SIZES.items() if key != "intermediate_size"},
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 48,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 11,
    "compress_ratios": [4, 0, 128, 0],
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 7,
    "rope_theta": 5000,
    "compress_rope_theta": 20000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 64,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-2,
    "num_hash_layers": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "swiglu_limit": 1.2,
}
FILLS = {
    "*.tid2eid": lambda random, shape: np.argsort(random.rand(shape[0], 12))[:, : shape[1]].astype(np.int64),
    "*.ape": lambda random, shape: random.normal(0, 1, shape),
}

# llama.cpp's converter takes only experts in FP4.
# llama.cpp runs only groups of 4 and of 128, more than the test's text.
VARIANTS = {
    "deepseek-v4": Variant({**CONFIG, "compress_rate_hca": 12}, FILLS, converted=False, peer_runs=False, on_gpus=True),
    "deepseek-v4-128": Variant({**CONFIG, "hc_mult": 4}, FILLS, converted=False),
}
