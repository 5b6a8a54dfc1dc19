import numpy as np

from support.variants import IDS, SIZES, Variant

ROPE = {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
TEXT = {
    **SIZES,
    "rms_norm_eps": 1e-6,  # llama.cpp uses this for DeltaNet's queries and keys too, where transformers has 1e-6
    "num_hidden_layers": 3,
    "rope_parameters": {**ROPE, "mrope_interleaved": True},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
EXPERTS = {
    "full_attention_interval": 2,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 160,
    "shared_expert_intermediate_size": 96,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}


def _taps(random, shape):
    """The first key head's are so small that its eps shows."""
    taps = random.normal(0, 0.5, shape)
    taps[64:96] *= 4e-4
    return taps


FILLS = {
    "*.A_log": lambda random, shape: random.uniform(-4, 0, shape),  # slow decays, so that the distant past shows
    "*.conv1d.weight": _taps,
    "*linear_attn.norm.weight": lambda random, shape: random.uniform(0.5, 1.5, shape),
    "*norm.weight": lambda random, shape: random.uniform(-0.5, 0.5, shape),  # stored less one
}

QWEN3_NEXT = {
    **{key: value for key, value in TEXT.items() if key != "rope_parameters"},
    **EXPERTS,
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "rope_theta": 5000.0,
    "partial_rotary_factor": 0.5,
}
QWEN4 = {
    **TEXT,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # so many that no two blocks tie at a score of 0
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}

VARIANTS = {
    "qwen35": Variant(
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "tie_word_embeddings": True,
            "text_config": {
                **TEXT,
                "model_type": "qwen3_5_text",
                "tie_word_embeddings": True,
                "layer_types": ["linear_attention", "linear_attention", "full_attention"],
                "mtp_num_hidden_layers": 1,
            },
            "vision_config": {**VISION, "num_position_embeddings": 4},
        },
        FILLS,
        published=lambda shapes: {**shapes, "mtp.fc.weight": [64, 128], "mtp.norm.weight": [64]},
        converter_flags=("--no-mtp",),
        on_gpus=True,
    ),
    "qwen35moe": Variant(
        {
            **TEXT,
            "architectures": ["Qwen3_5MoeForCausalLM"],
            "model_type": "qwen3_5_moe_text",
            **EXPERTS,
        },
        FILLS,
        converter_flags=("--no-mtp",),
    ),
    "qwen3next": Variant(QWEN3_NEXT, FILLS, converter_flags=("--no-mtp",)),
    "qwen3next-mixed": Variant(  # of four layers, only the second has experts
        {**QWEN3_NEXT, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"linear_value_head_dim": 48, "attention_bias": True},
        FILLS,
        optional=tuple(f"attn_{x}.bias" for x in ("q", "k", "v", "output")),
        converted=False,
        peer_runs=False,
    ),
    "qwen4": Variant(
        {**QWEN4, "architectures": ["Qwen4ForCausalLM"], "model_type": "qwen4_text"},
        FILLS,
        converted=False,
        peer_runs=False,
    ),
    "qwen4exp": Variant(
        {
            **QWEN4,
            **EXPERTS,
            "architectures": ["Qwen4ExpForCausalLM"],
            "model_type": "qwen4_exp_text",
            "ple_layer_ids": [2],
            "ple_embed_dim": 64,
            "ple_conv_kernel_size": 4,
            "ngram_size": 3,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": 3,
            "eos_token_id": IDS[30],  # n-grams do not reach past it
        },
        {
            "*.layer_multipliers": lambda random, shape: random.randint(1 << 53, 1 << 54, shape, np.int64),
            "*.ngram_heads_vocab_sizes": lambda random, shape: np.array([53, 59, 61, 67], np.int64),
            "*.ngram_heads_offsets": lambda random, shape: np.array([0, 53, 112, 173], np.int64),
            "*.ple.conv1d.weight": lambda random, shape: random.normal(0, 0.5, shape),
            **FILLS,
        },
        converter_flags=("--no-mtp",),
    ),
}
