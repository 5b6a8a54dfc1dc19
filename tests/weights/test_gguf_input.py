"""One model, written by the `gguf` package in each ordinary way and broken in each usual one."""

import gzip
import json
import pickle
import sys

import gguf
import numpy as np
import pytest
from support import adapters, tiny, variants
from support.raw_gguf import entry, key, pack, string, write

import ggjit as gg
from ggjit import convert
from ggjit.cli import main
from ggjit.weights.convert import open_model

Kind, Type = gguf.GGUFValueType, gguf.GGMLQuantizationType
pytestmark = pytest.mark.xdist_group("models")
BIG, TOKENS = gguf.GGUFEndian.BIG, "tokenizer.ggml.tokens"
HOSTILE = '"); call void @abort() \x1b[2J ../../x {{ 7 }} %s\0'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its settings, and its tensors as arrays."""
    file = open_model(tiny.build(tmp_path_factory.mktemp("clean")))
    return file.metadata, {name: tensor.numpy() for name, tensor in file.tensors.items()}


def saved(folder, model, changes=(), integers=Kind.UINT32, alignment=None, version=3, **options):
    """The files, with one matrix in blocks. A change to None drops its key."""
    metadata, arrays = model[0] | dict(changes), {name: array.copy() for name, array in model[1].items()}
    packed = gguf.quantize(arrays["output.weight"], Type.Q8_0)
    if options.get("endianess") == BIG:
        packed = packed.view("f2,32u1").byteswap().view(np.uint8)

    def fill(writer):
        if alignment:
            writer.add_key_value("general.alignment", alignment, integers)
            writer.data_alignment = alignment
        for name, value in metadata.items():
            if value is not None and name != "general.architecture":
                kind = integers if type(value) is int else Kind.get_type(value)
                writer.add_key_value(name, value, kind)

    folder.mkdir(exist_ok=True)
    write(folder / "m.gguf", arrays | {"output.weight": (packed, Type.Q8_0)}, fill, **options)
    for path in folder.iterdir() if version != 3 else ():
        path.write_bytes(path.read_bytes().replace(b"\3", bytes([version]), 1))
    return sorted(folder.iterdir())


def results(path):
    with gg.load(path, device="cpu") as loaded:
        return loaded.logits(tiny.IDS[:9]).tobytes(), loaded.generate("Hello world", 6, temperature=0).text


@pytest.fixture(scope="module")
def clean(tmp_path_factory, model):
    return saved(tmp_path_factory.mktemp("gguf"), model)[0]


def inspected(path, capsys):
    for flags in ([], ["--json"]):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["inspect", str(path), *flags])
        assert not ended.value.code
    return json.loads(capsys.readouterr().out)["tensors"]


ORDINARY = {
    "version 2": {"version": 2},
    "big-endian": {"endianess": BIG},
    "big-endian version 2 in shards": {"endianess": BIG, "version": 2, "split_max_tensors": 11},
    "alignment 1": {"alignment": 1},
    "alignment 24": {"alignment": 24},
    "alignment 4096": {"alignment": 4096, "integers": Kind.UINT64},
    "shards": {"split_max_tensors": 11, "small_first_shard": True},
    "aligned shards": {"split_max_tensors": 11, "alignment": 256},
    "int16": {"integers": Kind.INT16},
    "int64": {"integers": Kind.INT64},
    "flags as integers": {"changes": {"tokenizer.ggml.add_bos_token": 0}, "integers": Kind.UINT16},
    "per layer": {
        "changes": {
            "llama.attention.head_count": [4, 4],
            "llama.attention.head_count_kv": [2, 2],
            "llama.feed_forward_length": [160, 160],
            "llama.rope.freq_base": [5000.0, 5000.0],
        }
    },
    "unknown keys": {"changes": {"general.new": [[1], [2, 3]], "tokenizer.ggml.new": 1.5, "other.block_count": "x"}},
    "no template": {"changes": {"tokenizer.chat_template": None}},
}


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_file_is_as_good_as_a_clean_one(tmp_path, model, clean, capsys, case):
    paths, expected = saved(tmp_path / "in", model, **ORDINARY[case]), results(clean)
    for path in paths:
        assert results(path) == expected
    assert inspected(paths[-1], capsys) == inspected(clean, capsys)
    assert results(convert(paths[-1], tmp_path / "out.gguf")) == expected


def test_later_shards_with_the_default_alignment(tmp_path):
    """As llama.cpp splits a file that has an alignment of its own."""
    for number in range(2):
        keys = [key(b"split.no", 2, bytes([number, 0])), key(b"split.count", 2, b"\2\0")]
        keys += [key(b"general.alignment", 2, b"\0\1")] if number == 0 else []
        data = np.full(64, number + 1, np.float32).tobytes()
        content = pack(keys, [entry(b"w%d" % number, [64])], data, alignment=32 if number else 256)
        (path := tmp_path / f"m-0000{number + 1}-of-00002.gguf").write_bytes(content)
    assert [set(each.numpy().tolist()) for each in gg.GGUF(path).tensors.values()] == [{1}, {2}]


def test_tokens_that_are_not_utf8(tmp_path, model, clean, capsys):
    tokens = [*(token.encode() for token in model[0][TOKENS][:-1]), b"\xff\xc3"]
    (path,) = saved(tmp_path / "in", model, {TOKENS: tokens})
    assert inspected(path, capsys) == inspected(clean, capsys)
    assert results(path) == results(clean) == results(copy := convert(path, tmp_path / "out.gguf"))
    assert string(b"\xff\xc3") in copy.read_bytes()


@pytest.mark.parametrize("flag", [False, True])
def test_sliding_flags_of_any_type(tmp_path, flag):
    file, logits = open_model(variants.build(tmp_path, "qwen3-sliding")), []
    for kind in (np.bool_, np.uint8, np.int32):
        flags = np.full(file.metadata["qwen3.block_count"], flag, kind)
        gg.save_gguf(
            tmp_path / "m.gguf", file.tensors, file.metadata | {"qwen3.attention.sliding_window_pattern": flags}
        )
        with gg.load(tmp_path / "m.gguf", device="cpu") as loaded:
            logits.append(loaded.logits(tiny.IDS).tobytes())
    assert len(set(logits)) == 1


def test_sizes_that_differ_between_layers_are_named(tmp_path, model):
    with pytest.raises(gg.FormatError, match=r"head_count_kv.*differs between layers"):
        gg.load(*saved(tmp_path, model, {"llama.attention.head_count_kv": [2, 1]}), device="cpu")


def test_a_files_text_reaches_no_kernel_and_no_import(tmp_path, model, clean, monkeypatch):
    expected, modules = results(clean), set(sys.modules)
    changes = {"general.name": HOSTILE, HOSTILE: HOSTILE, f"llama.vision.{HOSTILE}": 1}
    monkeypatch.setattr("ggjit.backends.cpu.target.Target.assemble", lambda *_: pytest.fail("a new kernel"))
    assert results(*saved(tmp_path, model, changes)) == expected
    for name in ("this", "..this", "ggjit.models.llama", "../llama", "weights", HOSTILE):
        gg.save_gguf(tmp_path / "other.gguf", {}, {"general.architecture": name})
        with pytest.raises(gg.UnsupportedError, match="does not have the architecture"):
            gg.load(tmp_path / "other.gguf", device="cpu")
    assert all(name.startswith("ggjit.") for name in sys.modules.keys() - modules)


BROKEN = {
    "cut": (
        lambda whole: whole[:-100],
        r"at tensor 'blk\.1\.ffn_down\.weight': 100 bytes are missing; download it again",
    ),
    "cut in the header": (lambda whole: whole[:2000], r"cut off in the key 'tokenizer\.ggml\..*download it again"),
    "empty": (lambda _: b"", "is empty; download it again"),
    "zeros": (lambda whole: bytes(len(whole)), "unfinished download"),
    "lfs": (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "html": (lambda _: b"<!doctype html><title>404</title>", "HTML page; download the file itself"),
    "a server's answer": (lambda _: b"Entry not found", "Entry not found.*download it again"),
    "gzip": (gzip.compress, "unpack it"),
    "pickle": (pickle.dumps, "never loads.*get the model as GGUF or safetensors"),
    "safetensors": (lambda _: string(b"{}".ljust(0x80)), "looks like safetensors.*config.json"),
    "version 1": (lambda _: pack(version=1), "version 1.*get a newer conversion"),
    "ggml": (lambda whole: b"lmgg" + whole[4:], "before GGUF; get a GGUF version"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_named_with_its_remedy(tmp_path, clean, case):
    damage, message = BROKEN[case]
    (path := tmp_path / "x.gguf").write_bytes(damage(clean.read_bytes()))
    for use in (gg.load, gg.Tokenizer.from_gguf, lambda path: convert(path, tmp_path / "out.gguf")):
        with pytest.raises(gg.Error, match=r"x\.gguf.*" + message):
            use(path)


def test_a_path_in_place_of_metadata(clean):
    with pytest.raises(gg.ArgumentError, match="from_gguf"):
        gg.Tokenizer(str(clean))


def test_other_kinds_of_gguf_given_as_a_model(tmp_path):
    with pytest.raises(gg.UnsupportedError, match=r"is an adapter.*--lora"):
        gg.load(adapters.write(tmp_path / "a.gguf", "llama", {}))
    with pytest.raises(gg.UnsupportedError, match="projector; give the language model"):
        gg.load(write(tmp_path / "p.gguf", {}, architecture="clip"))
