"""Checkpoints as people have them: saved another way, in odd places, broken, or past a limit."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny, variants

import ggjit as gg
from ggjit import convert
from ggjit.text import json_files
from ggjit.weights.checkpoint import map_config
from ggjit.weights.convert import open_model

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's names, links and limits")
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
JSON_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", INDEX]
OPTIONAL_FILES = ["generation_config.json", "chat_template.jinja", "chat_template.json", "modules.json"]


def seen(source):
    model = open_model(source)
    return model.metadata | {"general.name": ""}, {name: tensor.tobytes() for name, tensor in model.tensors.items()}


def edit(path, **changes):
    tiny.write_json(path, json.loads(path.read_bytes()) | changes)


@pytest.fixture
def folder(tmp_path):
    return tiny.build(tmp_path / "model", shards=2)


@pytest.mark.parametrize(
    "saved",
    [
        lambda arrays: arrays | {HEAD: arrays[TABLE]},
        lambda arrays: {HEAD if name == TABLE else name: array for name, array in arrays.items()},
        lambda arrays: {name.removeprefix("model."): array for name, array in arrays.items()},
    ],
    ids=["both", "only the head", "no prefix"],
)
def test_tied_weights_under_any_names(tmp_path, saved):
    clean = seen(tiny.build(tmp_path / "clean", "tied"))
    arrays = saved(tiny.weights(tiny.VARIANTS["tied"]))
    tiny.write_safetensors(tiny.build(tmp_path, "tied") / "model.safetensors", arrays)
    assert seen(tmp_path) == clean


def test_a_stored_head_that_differs_is_used(tmp_path):
    arrays = tiny.weights(tiny.VARIANTS["tied"])
    arrays[HEAD] = arrays[TABLE].copy()
    arrays[HEAD][-1, -1] += 1
    tiny.write_safetensors(tiny.build(tmp_path, "tied") / "model.safetensors", arrays)
    np.testing.assert_array_equal(open_model(tmp_path).tensors["output.weight"].numpy(), arrays[HEAD])


def respelt(config):
    """The config with its RoPE settings in each of the spellings that transformers reads alike."""
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    rope = {key: config.pop(key) for key in outer if key in config}
    rope |= {**(config.pop("rope_scaling", None) or {}), **config.pop("rope_parameters", {})}
    rope["rope_type"] = rope.pop("type", rope.get("rope_type", "default"))
    inner = {"type" if key == "rope_type" else key: value for key, value in rope.items() if key not in outer}
    yield config | {"rope_parameters": rope, "rope_scaling": None}
    yield config | {key: rope[key] for key in outer if key in rope} | {"rope_scaling": inner}
    if rope["rope_type"] == "yarn" and rope["factor"] * rope[outer[2]] == config["max_position_embeddings"]:
        yield config | {"rope_parameters": rope | {"factor": None}}


@pytest.mark.parametrize(
    "name", ["llama3", "llama-yarn", "mixtral", "qwen2", "qwen3moe", "qwen35", "phi3-long", "gpt-oss", "deepseek-v3"]
)
def test_older_and_newer_spellings_of_rope(tmp_path, name):
    def read():
        mapping = map_config(tmp_path)[1]
        return mapping.settings, {key: array.tolist() for key, array in mapping.computed.items()}

    config = dict(variants.everything()[name].config)
    config = config.pop("text_config", {}) | config
    tiny.write_json(tmp_path / "config.json", config)
    clean = read()
    for spelling in respelt(config):
        tiny.write_json(tmp_path / "config.json", spelling)
        assert read() == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_from_windows(folder, encoding):
    clean = seen(folder)
    for name in JSON_FILES:
        text = json.dumps(json.loads((folder / name).read_bytes()), indent=4, ensure_ascii=False)
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert seen(folder) == clean


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "\ufeff" + tiny.CHAT_TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": tiny.CHAT_TEMPLATE})),
        ("chat_template.json", json.dumps({"chat_template": {"default": tiny.CHAT_TEMPLATE}})),
        ("chat_template.json", json.dumps({"chat_template": [{"name": "default", "template": tiny.CHAT_TEMPLATE}]})),
    ],
    ids=["jinja", "json", "by name", "list"],
)
def test_a_template_in_its_own_file(folder, name, content):
    clean = seen(folder)
    edit(folder / "tokenizer_config.json", chat_template="stale")
    (folder / name).write_text(content, "utf-8")
    assert seen(folder) == clean


@linux
@pytest.mark.parametrize("name", ["my modèl [1]*", "caf\udce9"])
def test_any_spelling_of_a_path(folder, tmp_path, monkeypatch, name):
    clean, moved = seen(folder), folder.rename(tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(name)
    output = convert(f"~/{name}", os.fsencode(f"~/{name}.gguf"))
    assert gg.GGUF(os.fsencode(output)).metadata["general.name"] == name.replace("\udce9", "\ufffd")
    for source in (moved, os.fsencode(moved), f"~/{name}/", "~/link"):
        assert seen(source) == clean


def test_the_files_that_macos_adds_are_not_models(folder, tmp_path):
    output = convert(folder, tmp_path / "m.gguf")
    (tmp_path / "._m.gguf").write_bytes(b"\0\5\x16\7")
    assert seen(tmp_path) == seen(output)


@linux
@pytest.mark.parametrize("name", [*JSON_FILES, *OPTIONAL_FILES, SHARD, None])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("<!-- saved from url -->\n<!DOCTYPE html>"), "HTML page"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.symlink_to("../blobs/\x1b"), r"link to '../blobs/\\x1b', which does not exist"),
        (lambda path: path.symlink_to(path.name), "symbolic links"),
        (lambda path: os.mkfifo(path), "not a regular file"),
    ],
    ids=["pointer", "page", "empty", "dangling", "loop", "pipe"],
)
def test_a_stand_in_for_any_file_is_named(folder, name, make, message):
    path = folder / (name or "m.gguf")
    path.unlink(missing_ok=True)
    make(path)
    with pytest.raises(gg.Error, match=f"{path.name}.*{message}"):
        open_model(folder if name else path)


@pytest.mark.parametrize(
    ("names", "given", "message"),
    [
        (["params.json", "consolidated.00.pth"], "", "pickle.*never loaded"),
        (["config.json", "pytorch_model.bin"], "pytorch_model.bin", "pickle.*never load"),
        (["config.json", "model.safetensors"], "", "pickle under another name"),
        (["config.json", "adapter_config.json", "adapter_model.bin"], "", "an adapter"),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter_model.safetensors", "an adapter"),
        (["config.json", SHARD], "", f"no {INDEX}; download"),
        (["model.safetensors"], "", "no config.json; download"),
        (["config.json", "model.safetensors"], "config.json", "give its folder"),
        (["config.json", INDEX, SHARD], "", "missing 1 of its 2 shards: download 'model-00001"),
    ],
)
def test_what_is_no_whole_checkpoint_is_named(folder, tmp_path, names, given, message):
    for name in names:
        if name in JSON_FILES:
            shutil.copy(folder / name, tmp_path)
        else:
            (tmp_path / name).write_bytes(b"PK\3\4" + bytes(60))
    with pytest.raises(gg.Error, match=message):
        open_model(tmp_path / given)


@pytest.mark.parametrize("name", ["/etc/a", "..\\a", "C:a", "\x1b[2J", "\u202ea", "\ud800", "a\0"])
def test_a_shards_name_must_be_plain(folder, name):
    edit(folder / INDEX, weight_map={TABLE: f"{name}.safetensors"})
    with pytest.raises(gg.FormatError, match="not a safetensors file beside it") as caught:
        open_model(folder)
    assert str(caught.value).isprintable()


def test_a_key_from_a_config_is_spelt_out(tmp_path):
    edit(variants.build(tmp_path, "gemma3") / "config.json", rope_parameters={"\x1b": {}})
    with pytest.raises(gg.UnsupportedError, match=r"\\x1b"):
        open_model(tmp_path)


@linux
def test_folders_that_are_read_only_or_shut(folder, tmp_path, monkeypatch):
    clean, root = seen(folder), os.geteuid() == 0
    shutil.copytree(folder, tmp_path / "shut" / "model")
    monkeypatch.chdir(tmp_path)
    for path, mode in ((tmp_path, 0o555), (folder, 0o555), (tmp_path / "shut", 0)):
        path.chmod(mode)
    try:
        os.seteuid(65534 if root else os.geteuid())
        assert seen("model") == clean
        with pytest.raises(gg.FileError, match="Permission denied"):
            open_model("./shut/model")
        with pytest.raises(gg.FileError, match="cannot write"):
            convert("model", "model/out.gguf")
    finally:
        os.seteuid(0 if root else os.geteuid())
        for path in (tmp_path, folder, tmp_path / "shut"):
            path.chmod(0o700)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


TEXTS = st.text('\\"[]{},\u225b\u5c22', max_size=8)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(VALUES, st.integers(1, 9), st.sampled_from(["utf-8", "utf-16"]))
def test_nesting_is_measured_exactly_whatever_strings_hold(value, chunk, encoding):
    data = json.dumps([value], ensure_ascii=False).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK", chunk)
        patch.setattr(json_files, "MAX_NESTING", depth([value]))
        assert json_files.parse_json(data, 0, len(data), "x", kind=list) == [value]
        patch.setattr(json_files, "MAX_NESTING", depth([value]) - 1)
        with pytest.raises(gg.FormatError, match="nests"):
            json_files.parse_json(data, 0, len(data), "x", kind=list)


def sparse(path, start=b"{"):
    path.write_bytes(start)
    os.truncate(path, 1 << 27)


def sentencepiece(path, data):
    (path / "tokenizer.json").unlink()
    (path / "tokenizer.model").write_bytes(data)


def templates(path):
    edit(path / "tokenizer_config.json", chat_template=[{"name": str(n), "template": ""} for n in range(65)])


CROWDED = b'{"a":[' + b"[]," * 3_000_000 + b"0]}"
EXPERTS = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_hidden_layers": 1024,
    "num_local_experts": 4096,
}
PAST_A_LIMIT = [
    (lambda path: sparse(path / "config.json"), "bytes of JSON"),
    (lambda path: sparse(path / "tokenizer.json"), "bytes of JSON"),
    (lambda path: sparse(path / "modules.json"), "bytes of JSON"),
    (lambda path: sparse(path / "chat_template.jinja"), "the limit is 1,048,576"),
    (lambda path: sparse(path / SHARD, (1 << 26).to_bytes(8, "little") + b"{"), "bytes of JSON"),
    (lambda path: (path / "config.json").write_bytes(CROWDED), "more JSON values"),
    (lambda path: (path / "tokenizer.json").write_bytes(CROWDED), "more JSON values"),
    (lambda path: (path / SHARD).write_bytes(len(CROWDED).to_bytes(8, "little") + CROWDED), "more JSON values"),
    (lambda path: (path / "tokenizer.json").write_bytes(CROWDED[:-3_000_001] + b"[" * 65), "64 levels"),
    (lambda path: edit(path / INDEX, weight_map={n: f"{n}.safetensors" for n in range(4097)}), "4,097 shards"),
    (lambda path: edit(path / "config.json", vocab_size=2**31 - 1), "vocab_size.*1,048,576"),
    (lambda path: edit(path / "config.json", **EXPERTS), "experts in all"),
    (lambda path: edit(path / "tokenizer.json", model={"vocab": {"a": 2**40}}), "vocab_size is 320"),
    (lambda path: sentencepiece(path, b"\n\3\n\1a" * 2_000_000), "more tokens"),
    (lambda path: sentencepiece(path, b"\x20\0" * 2_000_000), "too many sections"),
    (lambda path: (path / "config.json").write_bytes(b'{"' + b"\\" * 9_000_000), "more backslashes"),
    (templates, "65 chat templates"),
]
CAPPED = """
import json, re, resource, sys
sys.path.insert(0, sys.argv[1])
import ggjit
from support.work import count_lines
from ggjit.weights.convert import open_model

def status(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

def refusal(folder):
    try:
        open_model(folder)
    except ggjit.FormatError as error:
        return str(error)

resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 200_000_000,) * 2)
for folder in sys.argv[2:]:
    print(json.dumps([*count_lines(refusal, folder), status("VmHWM")]))
"""


@linux
def test_past_a_limit_the_refusal_is_quick_and_small(folder, tmp_path):
    copies = [shutil.copytree(folder, tmp_path / str(number)) for number in range(len(PAST_A_LIMIT))]
    for copy, (damage, _) in zip(copies, PAST_A_LIMIT, strict=True):
        damage(copy)
    tests = os.path.dirname(os.path.dirname(__file__))
    reports = subprocess.check_output([sys.executable, "-c", CAPPED, tests, *copies], timeout=600).splitlines()
    for (message, lines, peak), (_, expected) in zip(map(json.loads, reports), PAST_A_LIMIT, strict=True):
        assert re.search(expected, message)
        assert lines < 1_000_000, message  # of Python executed
        assert peak < 200_000_000, message
