"""An image encoder in the model's own file, under the names that Ollama's converter gives a checkpoint's tensors."""

import re

import numpy as np
import pytest
from support import towers, variants

import ggjit as gg
from ggjit.errors import UnsupportedError
from ggjit.weights.convert import open_model
from ggjit.weights.safetensors import read_safetensors

NAMES = {
    r"^model\.|vision_model\.|embeddings\.|encoder\.|transformer\.|\.linear(?=\.)": "",
    r"^(vision_tower|visual)": "v",
    "multi_modal_projector": "mm",
    r"layers|blocks": "blk",
    r"(self_attn|attention)\.([qkv])_proj": r"attn_\2",
    r"(self_attn|attention)\.(o|out)_proj": "attn_output",
    r"(mlp|feed_forward)\.(gate|up|down)_proj": r"ffn_\2",
    "projection_weight": "projection.weight",
    "ln_pre": "encoder_norm",
    r"\.attention_norm": ".attn_norm",
    r"attn\.proj": "attn_out",
    r"patch_embed\.proj": "patch_embed",
    "merger_list": "merger",
}
SIZES = {"vision.embedding_length": 64, "vision.feed_forward_length": 160, "vision.attention.head_count": 2}
QWEN = {"vision.block_count": 3, "vision.patch_size": 16, "vision.shortest_edge": 1 << 16, "vision.longest_edge": 0}
KEYS = {
    "qwen3vl": QWEN | {"vision.deepstack_visual_indexes": [0, 1], "rope.mrope_section": [6, 5, 5]},
    "gemma3": {"vision.block_count": 2, "vision.patch_size": 4, "vision.image_size": 50}
    | {"vision.attention.layer_norm_epsilon": 1e-2, "vision.projector.scale_factor": 2},
    "gemma4": {"vision.block_count": 2, "vision.patch_size": 4, "vision.attention.layer_norm_epsilon": 1e-6},
    "mistral3": {"vision.block_count": 3, "vision.patch_size": 4, "vision.image_size": 96, "spatial_merge_size": 2},
}


def embedded(folder):
    for source, stored in read_safetensors(folder).items():
        name, array = source, stored.load().numpy()
        for pattern, theirs in NAMES.items():
            name = re.sub(pattern, theirs, name)
        if ".attn.qkv." in name:
            yield from zip((name.replace("attn.qkv", f"attn_{x}") for x in "qkv"), np.split(array, 3), strict=True)
        elif name.startswith(("v.", "mm.")):
            array = array.reshape(-1, *array.shape[2:]) if array.ndim == 5 else array
            yield name, array + name.endswith("emb_norm.weight")


def write(folder, name):
    model, prefix = open_model(towers.build(folder / "checkpoint", name)), f"{name}."
    if name == "gemma4":  # it has llama.cpp's names, and the clamps' bounds a second time
        tower = {**model.mmproj().tensors, "v.clamp_data": gg.tensor(np.ones(60, np.float32))}
    else:
        tower = {key: gg.tensor(array) for key, array in embedded(folder / "checkpoint")}
    colours = {f"vision.{key}": value for key, value in towers.COLOURS.items() if name != "gemma4"}
    metadata = {key: value for key, value in model.metadata.items() if not key.endswith("dimension_sections")}
    metadata |= {prefix + key: value for key, value in (SIZES | KEYS[name] | colours).items()}
    gg.save_gguf(folder / "model.gguf", {**model.tensors, **tower}, metadata)
    return folder / "model.gguf"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "gemma4")) for x in KEYS])
def test_logits_match_transformers(tmp_path, name):
    with gg.load(write(tmp_path, name), device="cpu", threads=1) as model:
        assert variants.error(towers.answer(model, "first")[0], towers.reference(name)["first"]) < variants.TOLERANCE


def test_the_tower_of_another_architecture_is_refused_by_name(tmp_path):
    tensors = {"v.blk.0.attn_q.weight": gg.tensor(np.ones((8, 8), np.float32))}
    gg.save_gguf(tmp_path / "model.gguf", tensors, {"general.architecture": "llama4"})
    with pytest.raises(UnsupportedError, match="Ollama's files of the architecture 'llama4'"):
        open_model(tmp_path / "model.gguf").mmproj()
