"""What the hybrids' tiny models do not show: other layouts and spellings, and the configs that are refused."""

import math

import pytest
from support import variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model
from ggjit.weights.mapping import Settings
from ggjit.weights.registry import architecture_for

pytestmark = pytest.mark.xdist_group("models")


def mapped(name, **changes):
    config = Settings({**variants.everything()[name].config, **changes})
    return architecture_for(config)[0].map_checkpoint(config)


def error(name, metadata, tensors):
    executor = LocalExecutor(load_network(ModelFile(metadata, tensors), get_device("cpu"), True))
    logits = executor([BatchEntry(SequenceState(), IDS, len(IDS))])
    return variants.error(variants.sample(logits), variants.reference(name)["logits"])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_older_qwen3_next_file_has_the_checkpoints_own_input_matrix(tmp_path):
    file, arrays = open_model(variants.build(tmp_path, "qwen3next")), variants.arrays("qwen3next")
    tensors = dict(file.tensors)
    for index in (0, 2):
        del tensors[f"blk.{index}.attn_qkv.weight"], tensors[f"blk.{index}.attn_gate.weight"]
        source = arrays[f"model.layers.{index}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{index}.ssm_in.weight"] = gg.tensor(source)
    assert error("qwen3next", file.metadata, tensors) < TOLERANCE


@pytest.mark.exhaustive
def test_a_nemotron_file_that_gives_its_mlps_no_size(tmp_path):
    file = open_model(variants.build(tmp_path, "nemotron-h"))
    metadata = {**file.metadata, "nemotron_h.feed_forward_length": [0] * 4, "nemotron_h.expert_count": 8}
    assert error("nemotron-h", metadata, file.tensors) < TOLERANCE


@pytest.mark.parametrize(("experts", "name"), [(0, "granite"), (6, "granitemoe")])
def test_a_granite_4_without_mamba_takes_the_name_that_llama_cpp_gives_it(experts, name):
    changes = {"layer_types": ["attention"] * 3, "num_local_experts": experts, "num_experts_per_tok": 2}
    assert mapped("granitehybrid", **changes).architecture == name


@pytest.mark.parametrize("infinity", [math.inf, 1e308, "Infinity", {"__float__": "Infinity"}])
def test_each_spelling_of_an_unlimited_step(infinity):
    settings = mapped("mamba2", time_step_limit=[0.01, infinity]).settings
    assert (settings["ssm.time_step_min"], settings.get("ssm.time_step_max")) == (0.01, None)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "conv_L_cache", 1),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("granite", "hidden_act", "gelu"),
        ("granitehybrid", "layer_types", ["mamba"]),
        ("granitehybrid", "mamba_d_head", 16),
        ("granitehybrid", "mamba_n_groups", 3),
        ("granitehybrid", "position_embedding_type", "alibi"),
        ("nemotron-h", "hybrid_override_pattern", "M*X-"),
        ("nemotron-h", "mlp_hidden_act", "silu"),
        ("mamba2", "time_step_limit", [0, "none"]),
        ("mamba2", "num_heads", 5),
        ("falcon-h1", "ssm_multipliers", [1, 1]),
        ("qwen3next", "mlp_only_layers", 0),
        ("qwen4exp", "ple_layer_ids", [1, 2]),
        ("qwen4exp", "indexer_compress_ratio", 3),
        ("kimi-linear", "mla_use_nope", False),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(name, key, value):
    with pytest.raises(gg.Error, match=key):
        mapped(name, **{key: value})


@pytest.mark.exhaustive
def test_several_residual_streams_have_only_the_last_hidden_states(tmp_path):
    with gg.load(variants.build(tmp_path, "qwen4exp"), device="cpu") as model:
        with pytest.raises(gg.UnsupportedError, match="several residual streams"):
            model.hidden_states(IDS)
        logits = model.hidden_states(IDS, -1)[0] @ variants.arrays("qwen4exp")["lm_head.weight"].T
    assert variants.error(variants.sample(logits), variants.reference("qwen4exp")["logits"]) < TOLERANCE
