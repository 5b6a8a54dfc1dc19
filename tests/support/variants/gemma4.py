from support import tiny
from support.variants import SIZES, Variant

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {
    **SIZES,
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "sliding_window": 21,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
}
# Scores are not divided by the root of the head's size, so the published norms of queries and keys are small too.
FILLS = {"*.k_norm.weight": lambda random, shape: random.uniform(0.1, 0.3, shape)}
OPTIONAL = ("layer_output_scale.weight",)

VARIANTS = {
    "gemma4": Variant(  # like E2B
        {
            "architectures": ["Gemma4ForCausalLM"],
            **TEXT,
            "num_hidden_layers": 6,
            "layer_types": [SLIDING, FULL] * 3,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": tiny.VOCAB,
        },
        FILLS,
        optional=OPTIONAL,
    ),
    "gemma3n": Variant(
        {
            "architectures": ["Gemma3nForCausalLM"],
            **SIZES,
            "model_type": "gemma3n_text",
            "tie_word_embeddings": True,
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "sliding_window": 21,
            "rope_theta": 5000.0,
            "final_logit_softcapping": 3.0,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": tiny.VOCAB,
            "altup_num_inputs": 4,
            "altup_active_idx": 0,
            "laurel_rank": 32,
            "activation_sparsity_pattern": [0.8, 0.0, 0.0, 0.0],
        },
        {**FILLS, "*.router_norm.weight": lambda random, shape: random.uniform(10, 30, shape)},
        peer_runs=False,  # llama.cpp has the published sizes built in
    ),
    "gemma4-moe": Variant(  # like 26B-A4B
        {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            "text_config": {
                **TEXT,
                "layer_types": [SLIDING, FULL],
                "num_kv_shared_layers": 0,
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
                "use_bidirectional_attention": "vision",
                "enable_moe_block": True,
                "num_experts": 6,
                "top_k_experts": 2,
                "moe_intermediate_size": 32,
            },
            "vision_config": {
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "position_embedding_size": 4,
            },
        },
        {**FILLS, "*.router.scale": lambda random, shape: random.uniform(8, 24, shape)},
        optional=(*OPTIONAL, "ffn_gate_up_exps.weight"),  # which a file may hold as two
    ),
}
