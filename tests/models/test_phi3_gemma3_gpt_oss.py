"""Settings of Phi-3, Gemma 3 and gpt-oss that their tiny variants cannot show, and checkpoints that are refused."""

import json

import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.executor import LocalExecutor, load_network
from ggjit.weights.checkpoint import ModelFile, read_checkpoint

VARIANTS = variants.everything()


def checkpoint(folder, name, shapes=None, **changes):
    variants.build(folder, name, shapes)
    tiny.write_json(folder / "config.json", {**VARIANTS[name].config, **changes})
    return read_checkpoint(folder)


def network(file, context=None, **settings):
    prefix = file.metadata["general.architecture"]
    metadata = {**file.metadata, **{f"{prefix}.{key}": value for key, value in settings.items()}}
    return load_network(ModelFile(metadata, file.tensors), get_device("cpu"), repack=False, context=context)


def test_layers_with_divided_frequencies_share_one_table_of_angles(tmp_path):
    executor = LocalExecutor(network(checkpoint(tmp_path, "phi3-long")))
    assert str(gg.Program._of([executor.runner.program])).count("rope_angles(") == 1


def test_gemmas_score_divisor_goes_into_the_queries_norm(tmp_path):
    usual, other = (checkpoint(tmp_path / str(n), "gemma3", query_pre_attn_scalar=n).tensors for n in (32, 128))
    for name, ratio in (("blk.0.attn_q_norm.weight", 0.5), ("blk.0.attn_k_norm.weight", 1)):
        np.testing.assert_array_equal(other[name].numpy(), usual[name].numpy() * ratio)


def test_gemmas_newer_names_for_a_nested_checkpoint(tmp_path):
    shapes = variants.reference("gemma3-nested")["shapes"]
    renamed = {
        f"model.{name}".replace("language_model.model.", "language_model."): each for name, each in shapes.items()
    }
    assert "model.language_model.norm.weight" in renamed
    assert set(checkpoint(tmp_path, "gemma3-nested", renamed).tensors) == set(
        variants.reference("gemma3-nested")["prints"]
    )


@pytest.mark.parametrize(
    ("changes", "settings", "slides"),
    [
        ({"sliding_window_pattern": 3}, {}, [1, 1, 0, 1, 1, 0]),
        ({"sliding_window_pattern": 1}, {}, [0] * 6),
        ({"layer_types": ["full_attention"] + ["sliding_attention"] * 5}, {}, [0, 1, 1, 1, 1, 1]),
        ({"layer_types": ["sliding_attention"] * 6}, {}, [1] * 6),
        ({}, {"attention.sliding_window_pattern": 2}, [1, 0] * 3),
        ({}, {"attention.sliding_window": None}, [0] * 6),
    ],
)
def test_which_layers_slide(tmp_path, changes, settings, slides):
    states = network(checkpoint(tmp_path, "gemma3", **changes), **settings).states
    assert [state.window for state in states] == [21 * each for each in slides]


def test_yarns_gain_from_mscale(tmp_path):
    scaling = {**VARIANTS["gpt-oss"].config["rope_scaling"], "mscale": 2.0, "mscale_all_dim": 0.5}
    metadata = checkpoint(tmp_path, "gpt-oss", rope_scaling=scaling).metadata
    assert metadata["gpt-oss.rope.scaling.yarn_attn_factor"] == pytest.approx(1.277259 / 1.069315)


def test_mxfp4_keeps_its_bits(tmp_path):
    tensors, raw = checkpoint(tmp_path, "gpt-oss-mxfp4").tensors, (tmp_path / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    entries = [
        json.loads(raw[8:start])[f"model.layers.1.mlp.experts.gate_up_proj_{each}"] for each in ("blocks", "scales")
    ]
    pairs, exponents = (
        np.frombuffer(raw[start:][slice(*each["data_offsets"])], np.uint8).reshape(each["shape"]) for each in entries
    )
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*exponents.shape, 32)
    blocks = np.concatenate([exponents[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
    for first, part in enumerate(("gate", "up")):
        tensor = tensors[f"blk.1.ffn_{part}_exps.weight"]
        assert (tensor.dtype.name, tensor.tobytes()) == ("mxfp4", blocks[:, first::2].tobytes())


def test_mxfp4_exponents_that_are_missing_or_misshapen(tmp_path):
    shapes, name = variants.reference("gpt-oss-mxfp4")["shapes"], "model.layers.0.mlp.experts.down_proj_scales"
    for changed in ({**shapes, name: [6, 64, 4]}, {key: shape for key, shape in shapes.items() if key != name}):
        with pytest.raises(gg.FormatError, match=name):
            checkpoint(tmp_path, "gpt-oss-mxfp4", changed)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("phi3-long", {"rope_scaling": {"type": "longrope", "short_factor": [1] * 6}}, "lacks long_factor"),
        ("phi3-long", {"partial_rotary_factor": 0.5}, "short_factor .* 4 numbers"),
        ("phi3-long", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 6}, "layer_types"),
        (
            "gemma3",
            {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}},
            "sliding_attention .* 'linear'",
        ),
        ("gpt-oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_options_that_are_refused(tmp_path, name, changes, message):
    with pytest.raises(gg.Error, match=message):
        checkpoint(tmp_path, name, **changes)
