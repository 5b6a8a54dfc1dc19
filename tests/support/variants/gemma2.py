from support.variants import SIZES, Variant
from support.variants.gemma3 import FILLS

GEMMA = {**SIZES, "tie_word_embeddings": True}

VARIANTS = {
    "gemma": Variant(
        {"architectures": ["GemmaForCausalLM"], "model_type": "gemma", **GEMMA, "hidden_act": "gelu"}, FILLS
    ),
    "gemma2": Variant(
        {
            "architectures": ["Gemma2ForCausalLM"],
            "model_type": "gemma2",
            **GEMMA,
            "query_pre_attn_scalar": 32,
            "sliding_window": 21,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 3.0,
        },
        FILLS,
    ),
}
