"""The models and the text on which our importance matrices are compared with llama-imatrix's."""

import numpy as np

from ggjit import convert
from support import variants

VARIANTS = ("llama3", "mixtral", "qwen2moe", "deepseek-v3", "qwen35")
CONTEXT = 32
TEXT = "".join(np.random.RandomState(0).choice(list("BCDFGJKLMNPQVWXZ"), 5 * CONTEXT + 7))  # a token a letter


def build(folder, name):
    """The model's GGUF file, and the text's file."""
    model = convert(variants.build(folder / "checkpoint", name), folder / "model.gguf", "f32")
    (folder / "text.txt").write_text(TEXT)
    return model, folder / "text.txt"
