"""Checkpoints that say what a test tells them to. They have the "untied" variant's shapes, and so share its kernels."""

from itertools import pairwise

import numpy as np

from support import tiny

END = 2
LONG = {"max_position_embeddings": 1 << 20}


def byte_ids(text):
    return [len(tiny.SPECIALS) + byte for byte in text.encode()]


def build(folder, answer, endless=False):
    """After a newline, which ends a chat's prompt, it says `answer` a byte at a time: once, or again and again.

    Each token alone decides the next, so no byte may occur twice.
    """
    tiny.build(folder, config=LONG)
    chain = byte_ids("\n" + answer)
    assert len(set(chain)) == len(chain)
    arrays = tiny.weights(tiny.VARIANTS["untied"])
    for name, array in arrays.items():
        if any(part in name for part in ("o_proj", "down_proj", "embed_tokens", "lm_head")):
            array[:] = 0
    arrays["model.norm.weight"][:] = 1
    for axis, (token, following) in enumerate(pairwise([*chain, chain[1] if endless else END])):
        arrays["model.embed_tokens.weight"][token, axis] = 1
        arrays["lm_head.weight"][following, axis] = np.float32(10)
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    return folder
