from support import tiny
from support.variants import Variant

GPT2 = {
    "architectures": ["GPT2LMHeadModel"],
    "model_type": "gpt2",
    "vocab_size": tiny.VOCAB,
    "n_embd": 64,
    "n_head": 2,
    "n_layer": 2,
    "n_ctx": tiny.CONTEXT,
    "n_positions": tiny.CONTEXT,
    "layer_norm_epsilon": 1e-2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def as_openai_published(shapes):
    """With no prefix, and with each layer's causal mask."""
    masks = {f"h.{layer}.attn.bias": [1, 1, tiny.CONTEXT, tiny.CONTEXT] for layer in range(2)}
    return {name.removeprefix("transformer."): shape for name, shape in shapes.items()} | masks


# These are stored as (inputs, outputs).
FILLS = {"*.c_*.weight": lambda random, shape: random.normal(0, shape[0] ** -0.5, shape)}

VARIANTS = {
    "gpt2": Variant(GPT2, FILLS, as_openai_published),
    "gpt2-untied": Variant({**GPT2, "tie_word_embeddings": False}, FILLS, seed=1),
}
