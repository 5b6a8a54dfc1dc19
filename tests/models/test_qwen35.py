"""Qwen 3.5's other file layouts, the configs that it refuses, and the memory of a pass."""

import numpy as np
import pytest
from support import variants
from support.variants import COLUMNS, IDS, TOLERANCE

import ggjit as gg
from ggjit.backends import get_device
from ggjit.models import qwen35
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model
from ggjit.weights.mapping import Settings

CONFIG = variants.everything()["qwen35"].config
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    opened = open_model(variants.build(tmp_path_factory.mktemp("qwen35"), "qwen35"))
    return ModelFile(opened.metadata, dict(opened.tensors))


def executor_of(metadata, tensors):
    return LocalExecutor(load_network(ModelFile(metadata, tensors), get_device("cpu"), True))


def test_an_older_file_with_split_matrices_an_interval_and_a_prediction_layer(file):
    tensors = {**file.tensors, "blk.3.nextn.enorm.weight": gg.tensor(np.ones(64, np.float32))}
    for block in ("blk.0", "blk.1"):
        for joined, first, second, rows in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate", 320),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6),
        ):
            both = tensors.pop(f"{block}.{joined}.weight")
            tensors |= {f"{block}.{first}.weight": both[:rows], f"{block}.{second}.weight": both[rows:]}
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("recurrent_layers")}
    metadata |= {"qwen35.full_attention_interval": 3, "qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    logits = executor_of(metadata, tensors)([BatchEntry(SequenceState(), IDS, len(IDS))])
    assert variants.error(logits[:, COLUMNS], variants.reference("qwen35")["logits"]) < TOLERANCE


def test_a_layers_temporaries_do_not_outlive_it(file):
    def arena_bytes(layers):
        tensors = {name: x for name, x in file.tensors.items() if not name.startswith("blk.")}
        first = {name.removeprefix("blk.0."): x for name, x in file.tensors.items() if name.startswith("blk.0.")}
        tensors |= {f"blk.{number}.{name}": x for number in range(layers) for name, x in first.items()}
        settings = {"qwen35.block_count": layers, "qwen35.attention.recurrent_layers": [True] * layers}
        return sum(arena.nbytes for arena in executor_of(file.metadata | settings, tensors).runner.program.arenas)

    assert arena_bytes(8) < 1.5 * arena_bytes(2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("layer_types", ["linear_attention", "sliding_attention", "full_attention"]),
        ("layer_types", ["linear_attention"]),
        ("linear_num_key_heads", 4),
        ("linear_conv_kernel_dim", 1),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(key, value):
    with pytest.raises(gg.Error, match=key):
        qwen35.ARCHITECTURE.map_checkpoint(Settings({**CONFIG, "text_config": {**CONFIG["text_config"], key: value}}))
