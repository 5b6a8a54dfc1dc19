"""Granite, Nemotron-H, Falcon-H1 and Mamba 2."""

from support.variants import SIZES, Variant

FILLS = {
    "*.A_log": lambda random, shape: random.uniform(-4, 1, shape),  # some decays are slow, so the distant past shows
    "*.conv1d.weight": lambda random, shape: random.normal(0, 0.5, shape),
}
CONV_BIAS = ("ssm_conv1d.bias",)
GRANITE = {
    **{key: value for key, value in SIZES.items() if key != "head_dim"},  # which llama.cpp's converter drops
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 5000.0,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
GRANITE_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "shared_intermediate_size": 96}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_n_groups": 1, "mamba_d_conv": 4}
GRANITE_4 = {
    **GRANITE,
    **MAMBA,
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "mamba_expand": 2,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 160,
    "tie_word_embeddings": True,
}
NEMOTRON = {
    **{key: value for key, value in SIZES.items() if key != "rms_norm_eps"},
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 32,
    "n_groups": 2,
    "conv_kernel": 4,
}

VARIANTS = {
    "granite": Variant({**GRANITE, "architectures": ["GraniteForCausalLM"], "model_type": "granite"}),
    "granitemoe": Variant(
        {
            **GRANITE,
            **GRANITE_EXPERTS,
            "architectures": ["GraniteMoeSharedForCausalLM"],
            "model_type": "granitemoeshared",
        }
    ),
    "granitehybrid": Variant(GRANITE_4, FILLS, optional=CONV_BIAS, on_gpus=True),
    # With transformers 5, llama.cpp's converter takes this for a model with experts, and gives its MLPs no size.
    "nemotron-h": Variant({**NEMOTRON, "hybrid_override_pattern": "M*M-"}, FILLS, optional=CONV_BIAS, converted=False),
    "nemotron-h-moe": Variant(
        {
            **NEMOTRON,
            "hybrid_override_pattern": "ME*E",
            "n_routed_experts": 6,
            "n_shared_experts": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 160,
            "moe_shared_expert_intermediate_size": 96,
            "moe_latent_size": 32,
            "routed_scaling_factor": 2.5,
            "norm_topk_prob": True,
            "n_group": 1,
            "topk_group": 1,
        },
        FILLS,
        optional=CONV_BIAS,
    ),
    "mamba2": Variant(
        {
            **{key: SIZES[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings")},
            "architectures": ["Mamba2ForCausalLM"],
            "model_type": "mamba2",
            "layer_norm_epsilon": 1e-3,
            "num_heads": 4,
            "head_dim": 32,
            "state_size": 32,
            "n_groups": 2,
            "time_step_limit": [0.0, float("inf")],
        },
        FILLS,
        optional=CONV_BIAS,
    ),
    "falcon-h1": Variant(
        {
            **SIZES,
            **MAMBA,
            "architectures": ["FalconH1ForCausalLM"],
            "model_type": "falcon_h1",
            "rope_theta": 5000.0,
            "mamba_d_ssm": 128,
            "mamba_n_groups": 2,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "embedding_multiplier": 3.0,
            "lm_head_multiplier": 0.4,
            "attention_in_multiplier": 1.3,
            "attention_out_multiplier": 0.7,
            "key_multiplier": 0.6,
            "ssm_in_multiplier": 1.2,
            "ssm_out_multiplier": 0.5,
            "ssm_multipliers": [0.8, 1.4, 0.6, 1.6, 0.5],
            "mlp_multipliers": [1.5, 0.6],
        },
        FILLS,
        optional=(*CONV_BIAS, "ssm_norm.weight"),
    ),
}
