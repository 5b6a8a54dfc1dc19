"""Tiny checkpoints that have a whole multi-token prediction layer, under the names of the published ones."""

import json

import numpy as np

from support import tiny, variants

NAMES = ["qwen35", "qwen35moe", "deepseek-v3"]
STORED = tiny.REFERENCE / "nextn.npz"
WIDTH = variants.SIZES["hidden_size"]


def shapes(name):
    """The variant's tensors, and a prediction layer that is shaped like its last layer with attention."""
    known = variants.reference(name)["shapes"]
    own = {key: shape for key, shape in known.items() if not key.startswith("mtp.")}
    if name == "deepseek-v3":
        extra = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (WIDTH,))
        extra |= dict.fromkeys(("embed_tokens", "shared_head.head"), (tiny.VOCAB, WIDTH))
        return own | {f"model.layers.2.{key}.weight": shape for key, shape in extra.items()}
    layer = next(key for key in own if key.endswith("self_attn.q_proj.weight")).removesuffix("self_attn.q_proj.weight")
    extra = {f"mtp.layers.0.{key.removeprefix(layer)}": shape for key, shape in own.items() if key.startswith(layer)}
    extra |= {f"mtp.{key}.weight": (WIDTH,) for key in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return own | extra | {"mtp.fc.weight": (WIDTH, 2 * WIDTH)}


def build(folder, name):
    return variants.build(folder, name, shapes(name))


def reference(name):
    """transformers' "logits", of the first guess and of a second; and llama.cpp's "metadata" and tensor "prints"."""
    with np.load(STORED) as stored:
        return {**json.loads(stored[f"{name}.json"].tobytes()), "logits": stored[name]}


def build_agreeing(folder, name, chain):
    """A model that repeats `chain`, a list of distinct tokens, and whose prediction layer knows it.

    The layer's guess comes half from the token and half from the state before it, so that both must be in place.
    """
    build(folder, name)
    arrays, qwen = variants.arrays(name, shapes(name)), name.startswith("qwen")
    for key, array in arrays.items():
        if any(
            part in key for part in ("o_proj", "out_proj", "down_proj", "embed_tokens", "head.weight", "fc.", "eh_")
        ):
            array[:] = 0
        elif "norm" in key and array.shape == (WIDTH,):
            array[:] = 0 if qwen else 1
    arrays.setdefault("lm_head.weight", np.zeros((tiny.VOCAB, WIDTH), np.float32))
    project = arrays["mtp.fc.weight" if qwen else "model.layers.2.eh_proj.weight"]
    for axis, token in enumerate(chain):
        following = (axis + 1) % len(chain)
        project[axis, axis], project[following, WIDTH + axis] = 1, 1.01
        for key, array in arrays.items():
            if "embed_tokens" in key:
                array[token, axis] = 1
            elif key.endswith("head.weight"):
                array[chain[following], axis] = 10
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    return folder
