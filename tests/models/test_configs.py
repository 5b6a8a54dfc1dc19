"""Configs that transformers reads otherwise than their keys suggest. Each pair means the same to it."""

import math

import numpy as np
import pytest
from support import tiny, variants
from support.variants import IDS

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.executor import load_network
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model
from ggjit.weights.mapping import Settings
from ggjit.weights.registry import architecture_for

pytestmark = pytest.mark.xdist_group("models")

ABSENT = object()
SHRUNK = {"rope_type": "yarn", "factor": 0.5, "original_max_position_embeddings": 32}


def mapped(name, changes):
    whole = variants.everything()[name].config
    text = {key: x for key, x in (whole.get("text_config", whole) | changes).items() if x is not ABSENT}
    config = Settings(whole | {"text_config": text} if "text_config" in whole else text)
    mapping = architecture_for(config)[0].map_checkpoint(config)
    return mapping.settings, {key: each.tolist() for key, each in mapping.computed.items()}


@pytest.mark.parametrize(
    ("name", "changes", "plain"),
    [
        ("gemma4", {"rope_parameters": None}, {"rope_parameters": ABSENT}),
        ("qwen2vl", {"rope_theta": None}, {"rope_theta": 1e6}),
        ("phi3-long", {"max_position_embeddings": ABSENT}, {"max_position_embeddings": 4096}),
        ("zaya1", {"num_key_value_heads": ABSENT}, {"num_key_value_heads": 2}),
        ("glm4moe", {"n_routed_experts": ABSENT, "num_local_experts": 12}, {"n_routed_experts": 12}),
        ("modern-bert", {"sliding_window": 5}, {"local_attention": 10}),
        ("smollm3", {"rope_scaling": SHRUNK}, {"rope_scaling": SHRUNK | {"attention_factor": 1}}),
        (
            "mistral3",
            {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
            {"sliding_window": 9},
        ),
    ],
)
def test_two_configs_of_one_model(name, changes, plain):
    assert mapped(name, changes) == mapped(name, plain)


def test_a_modern_bert_file_may_give_a_window_that_no_layer_has(tmp_path):
    file = open_model(variants.build(tmp_path, "modern-bert"))
    metadata = file.metadata | {"modern-bert.attention.sliding_window_pattern": 1}
    assert len(load_network(ModelFile(metadata, file.tensors), get_device("cpu"), repack=False).layers) == 3


@pytest.mark.exhaustive
@pytest.mark.slow
def test_gemma3_with_attention_biases(tmp_path):
    """Attention's weights sum to 1, so a bias on the output can cancel one on the values."""
    config, arrays = variants.everything()["gemma3"].config, variants.arrays("gemma3")
    for name in [name.removesuffix("o_proj.weight") for name in arrays if name.endswith("o_proj.weight")]:
        arrays |= {f"{name}{x}_proj.bias": np.zeros_like(arrays[f"{name}{x}_proj.weight"][:, 0]) for x in "qkv"}
        arrays[f"{name}v_proj.bias"] += math.pi
        arrays[f"{name}o_proj.bias"] = -math.pi * arrays[f"{name}o_proj.weight"].sum(1)
    tiny.write_json(variants.build(tmp_path, "gemma3") / "config.json", config | {"attention_bias": True})
    tiny.write_safetensors(tmp_path / "model.safetensors", arrays)
    with gg.load(tmp_path, device="cpu", threads=1) as model:
        logits = variants.sample(model.logits(IDS))
    assert variants.error(logits, variants.reference("gemma3")["logits"]) < variants.TOLERANCE
