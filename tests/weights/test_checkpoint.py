import json

import numpy as np
import pytest
from support import numpy_llama, tiny
from support.raw_gguf import string

from ggjit.errors import DTypeError, FormatError, NotFoundError, UnsupportedError
from ggjit.models import llama
from ggjit.weights import registry
from ggjit.weights.checkpoint import read_checkpoint

NORM = "model.norm.weight"
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}


def error_against_transformers(folder, variant):
    model = read_checkpoint(folder)
    arrays = {name: tensor.numpy() for name, tensor in model.tensors.items()}
    return tiny.logits_error(numpy_llama.logits(model.metadata, arrays, tiny.IDS), variant)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_the_mapped_model_computes_what_transformers_does(tmp_path, variant):
    assert error_against_transformers(tiny.build(tmp_path, variant), variant) < 1e-5


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("untied", {"head_dim": None, "architectures": None}),
        ("untied", {**MISTRAL, "sliding_window": None}),
        ("untied", {**MISTRAL, "sliding_window": tiny.CONTEXT}),
        ("untied", {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5000}}),
        ("linear", {"rope_theta": None, "rope_parameters": {"rope_type": "linear", "rope_theta": 5000, "factor": 4}}),
        ("llama3", {"rope_parameters": tiny.VARIANTS["llama3"].config["rope_scaling"]}),
    ],
)
def test_other_spellings_of_the_same_model(tmp_path, variant, config):
    assert error_against_transformers(tiny.build(tmp_path, variant, config=config), variant) < 1e-5


def test_shards_and_a_config_from_windows(tmp_path):
    path = tiny.build(tmp_path, shards=3) / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_text().replace("\n", "\r\n").encode())
    assert error_against_transformers(tmp_path, "untied") < 1e-5


def test_data_that_is_not_aligned(tmp_path):
    path = tiny.build(tmp_path) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(string(content[8:end] + b" ") + content[end:])
    assert error_against_transformers(tmp_path, "untied") < 1e-5


@pytest.mark.parametrize(("stored", "kept"), [("BF16", "bf16"), ("F16", "f16"), ("F64", "f32")])
def test_matrices_keep_their_type_and_vectors_are_f32(tmp_path, stored, kept):
    tensors = read_checkpoint(tiny.build(tmp_path, "biases", dtype=stored)).tensors
    assert {(len(tensor.shape), str(tensor.dtype)) for tensor in tensors.values()} == {(1, "f32"), (2, kept)}
    assert tensors["output.weight"] is not tensors["output.weight"]


def test_metadata(tmp_path):
    model = read_checkpoint(tiny.build(tmp_path / "models--owner--Tiny-1" / "snapshots" / "abc", "tied"))
    assert "output.weight" not in model.tensors
    assert model.metadata["general.name"] == "Tiny-1"
    assert model.metadata["llama.context_length"] == tiny.CONTEXT
    assert len(model.metadata["tokenizer.ggml.tokens"]) == tiny.VOCAB
    assert model.metadata["tokenizer.chat_template"] == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"architectures": ["MadeUpForCausalLM"]}, UnsupportedError, "MadeUpForCausalLM.*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedError, "SequenceClassification"),
        ({"architectures": None, "model_type": "convert"}, UnsupportedError, "architecture 'convert'"),
        ({"architectures": "LlamaForCausalLM"}, FormatError, "list of names"),
        ({"hidden_act": "gelu"}, UnsupportedError, "hidden_act to 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, UnsupportedError, "'dynamic'"),
        ({"rope_parameters": {"full_attention": {}}}, UnsupportedError, "full_attention"),
        ({"rope_scaling": {"type": "linear"}}, FormatError, "lacks factor"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, UnsupportedError, "gptq"),
        ({"hidden_size": None}, FormatError, "lacks hidden_size"),
        ({"hidden_size": "64"}, FormatError, "hidden_size.*integer"),
        ({"num_attention_heads": 0}, FormatError, "num_attention_heads"),
        ({"num_key_value_heads": 3}, FormatError, "num_key_value_heads.*divisor"),
        ({"num_hidden_layers": 10**9}, FormatError, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, FormatError, "rms_norm_eps"),
        ({"head_dim": 15}, FormatError, "even"),
        ({"intermediate_size": 32}, FormatError, r"gate_proj.*\(160, 64\).*\(32, 64\)"),
        ({"num_hidden_layers": 3}, FormatError, "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, UnsupportedError, "has the tensor 'model.layers.1"),
        ({"attention_bias": True}, FormatError, "q_proj.bias"),
    ],
)
def test_configs_that_are_refused(tmp_path, config, error, message):
    with pytest.raises(error, match=message):
        read_checkpoint(tiny.build(tmp_path, config=config))


def test_saved_rope_buffers_are_passed_over(tmp_path):
    arrays = {**tiny.weights(tiny.VARIANTS["untied"]), "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}
    tiny.write_safetensors(tiny.build(tmp_path) / "model.safetensors", arrays)
    assert len(read_checkpoint(tmp_path).tensors) == len(arrays) - 1


def test_integer_weights_are_refused(tmp_path):
    with pytest.raises(DTypeError, match=r"embed_tokens.*I8"):
        read_checkpoint(tiny.build(tmp_path, dtype="I8"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [-256, 0]}, "invalid"),
        ({"data_offsets": [256, 0]}, "invalid"),
        ({"data_offsets": [0, 256.0]}, "invalid"),
        ({"data_offsets": [0, 128]}, "takes 128 bytes"),
        ({"data_offsets": [0, 256]}, "overlap"),
        ({"data_offsets": [2**40, 2**40 + 256]}, "cut off"),
        ({"shape": [-8, -8]}, "invalid"),
        ({"shape": [2**62, 0]}, "invalid"),
        ({"dtype": None}, "invalid"),
    ],
)
def test_damaged_entries(tmp_path, change, message):
    path = tiny.build(tmp_path) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:end])
    entries[NORM] |= change
    path.write_bytes(string(json.dumps(entries).encode()) + content[end:])
    with pytest.raises(FormatError, match=message) as caught:
        read_checkpoint(tmp_path)
    assert NORM in str(caught.value)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda whole: whole[:-10], "'lm_head.weight': 10 bytes are missing"),
        ("model.safetensors", lambda whole: whole[:100], "cut off in its header"),
        ("model.safetensors", lambda whole: whole[:2], "cut off in its header"),
        ("model.safetensors", lambda whole: b"\xff" * 8 + whole[8:], "the limit"),
        ("model.safetensors", lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("config.json", lambda whole: whole[:-5], "valid JSON"),
        ("config.json", lambda whole: b"[" * 100_000, "limit of 64 levels"),
        ("config.json", lambda whole: b"[]", "JSON object"),
    ],
)
def test_damaged_files(tmp_path, name, damage, message):
    path = tiny.build(tmp_path) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FormatError, match=f"{name}.*{message}"):
        read_checkpoint(tmp_path)


def test_a_missing_shard(tmp_path):
    (tiny.build(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(NotFoundError, match="model-00002-of-00002"):
        read_checkpoint(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    tiny.build(tmp_path / "other")
    index = tiny.build(tmp_path / "model", shards=2) / "model.safetensors.index.json"
    tiny.write_json(index, {"weight_map": {NORM: "../other/model.safetensors"}})
    with pytest.raises(FormatError, match="not a safetensors file beside it"):
        read_checkpoint(index.parent)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ([], NotFoundError, "holds no model"),
        (["config.json"], NotFoundError, "has no weights"),
        (["config.json", "pytorch_model.bin"], UnsupportedError, "pickle"),
        (["adapter_config.json", "adapter_model.safetensors"], UnsupportedError, "an adapter, not a model"),
    ],
)
def test_folders_without_a_checkpoint(tmp_path, names, error, message):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(error, match=message):
        read_checkpoint(tmp_path)


def test_architectures_by_gguf_name():
    assert registry.architecture("llama") is llama
    for name in ("made-up", "sources", "..errors"):
        with pytest.raises(UnsupportedError, match=f"'{name}'; it has .*llama"):
            registry.architecture(name)


def test_token_ids_written_as_floats(tmp_path):
    folder = tiny.build(tmp_path)
    tiny.write_json(folder / "generation_config.json", {"suppress_tokens": [262.0], "bad_words_ids": [[7.0]]})
    suppressed = read_checkpoint(folder).metadata["tokenizer.ggml.suppress_tokens"]
    assert repr(suppressed) == "[262, 7]"
