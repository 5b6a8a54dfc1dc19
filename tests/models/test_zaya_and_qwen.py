"""What the tiny variants of ZAYA1 and Qwen leave out: refusals, other spellings, longer convolutions, the tokenizer."""

import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.text import Tokenizer
from ggjit.weights.checkpoint import ModelFile, map_config
from ggjit.weights.convert import open_model

VARIANTS = variants.everything()
PATTERN = "attention.sliding_window_pattern"


def settings(folder, name, **changes):
    tiny.write_json(folder / "config.json", VARIANTS[name].config | changes)
    return map_config(folder)[1].settings


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("zaya1", "attention_bias", True),
        ("zaya1", "lm_head_bias", True),
        ("zaya1", "num_experts_per_tok", 2),
        ("zaya1", "layer_types", ["hybrid"]),
        ("zaya1-sliding", "sliding_window", None),
        ("qwen2", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "hidden_act", "gelu"),
        ("qwen3moe", "mlp_only_layers", 0),
        ("qwen3moe", "decoder_sparse_step", 0),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(gg.Error, match=key):
        settings(tmp_path, name, **{key: value})


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"]}, [True, False]),
        ({"max_window_layers": 0}, [True, True]),
        ({"max_window_layers": 2}, None),
        ({"sliding_window": None}, None),
    ],
)
def test_which_of_qwens_layers_slide(tmp_path, changes, pattern):
    assert settings(tmp_path, "qwen3-sliding", **changes).get(PATTERN) == pattern


def test_zayas_rope_as_published_and_by_default(tmp_path):
    stray = VARIANTS["zaya1"].config["rope_parameters"] | {"rope_type": "default"}
    for given, base in ((stray, 5000), (None, 5e6)):
        found = settings(tmp_path, "zaya1", rope_parameters=given)
        assert (found["rope.freq_base"], found["rope.dimension_count"]) == (base, 16)


def test_zayas_convolutions_may_be_longer(tmp_path):
    """Taps of zero at the far end change nothing."""
    file = open_model(variants.build(tmp_path, "zaya1"))
    tensors = dict(file.tensors)
    for ending, padding in (("ssm_conv1d.weight", [(0, 0), (1, 0)]), ("cca_conv_grp.weight", [(2, 0)] + [(0, 0)] * 3)):
        tensors |= {key: gg.tensor(np.pad(x.numpy(), padding)) for key, x in tensors.items() if key.endswith(ending)}
    longer, cpu, sequence = (
        ModelFile(file.metadata | {"zaya1.ssm.conv_kernel": 3}, tensors),
        get_device("cpu"),
        SequenceState(),
    )
    executor = LocalExecutor(load_network(longer, cpu, repack=True))
    logits = np.concatenate([executor([BatchEntry(sequence, variants.IDS[at : at + 2], 2)]) for at in range(0, 20, 2)])
    assert variants.error(logits[:, variants.COLUMNS], variants.reference("zaya1")["logits"][:20]) < variants.TOLERANCE


def test_zayas_tokenizer_is_of_the_gemma4_kind(tmp_path):
    tokens = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), *"ab▁\n", "ab", "▁ab", "\n\n"]
    spec = {
        "added_tokens": [{"id": token, "content": tokens[token], "special": True} for token in range(3)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: token for token, text in enumerate(tokens)},
            "merges": [["\n", "\n"], ["a", "b"], ["▁", "ab"]],
        },
    }
    single = [{"SpecialToken": {"id": "<bos>"}}, {"Sequence": {"id": "A"}}]
    bos = {"<bos>": {"ids": [tokens.index("<bos>")]}}
    spec["post_processor"] = {"type": "TemplateProcessing", "single": single, "special_tokens": bos}
    tiny.write_json(variants.build(tmp_path, "zaya1") / "tokenizer.json", spec)
    tiny.write_json(tmp_path / "tokenizer_config.json", {"bos_token": "<bos>", "add_bos_token": True})
    metadata = open_model(tmp_path).metadata
    assert metadata["tokenizer.ggml.model"] == "gemma4"
    ids = Tokenizer(metadata).encode("ab ab\n\nc")
    assert [tokens[token] for token in ids] == ["<bos>", "ab", "▁ab", "\n\n", "<0x63>"]
