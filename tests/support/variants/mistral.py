from support.variants import SIZES, Variant

MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", **SIZES, "rope_theta": 5000.0}

VARIANTS = {
    "mistral": Variant(
        {**MISTRAL, "sliding_window": 11},
        unwritten=("attention.sliding_window",),
        peer_differs="llama.cpp ignores Mistral's sliding window, and its converter does not record it",
    )
}
