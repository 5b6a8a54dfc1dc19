import gc
import json
import os
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.raw_gguf import entry, key, pack, string, write

from ggjit.errors import ArgumentError, DTypeError, Error, FileError, FormatError, NotFoundError, UnsupportedError
from ggjit.gguf import GGUF, spec

Type = gguf.GGMLQuantizationType
MATRIX = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float32)


def fill(writer):
    writer.add_uint8("u8", 200)
    writer.add_int16("i16", -300)
    writer.add_uint32("u32", 4_000_000_000)
    writer.add_int64("i64", -(2**40))
    writer.add_float32("f32", 0.5)
    writer.add_float64("f64", 0.1)
    writer.add_bool("flag", True)
    writer.add_string("text", "naïve 🦙")
    writer.add_array("words", ["a", "", "ü"])
    writer.add_array("numbers", [1, -2, 3])
    writer.add_array("nested", [[1, 2], [3]])


def opened(tmp_path, content):
    (tmp_path / "x.gguf").write_bytes(content)
    return GGUF(tmp_path / "x.gguf")


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_metadata_in_either_byte_order(tmp_path, order):
    file = GGUF(write(tmp_path / "x.gguf", {"w": MATRIX.copy()}, fill, endianess=order))
    expected = {
        "general.architecture": "llama",
        "u8": 200,
        "i16": -300,
        "u32": 4_000_000_000,
        "i64": -(2**40),
        "f32": 0.5,
        "f64": 0.1,
        "flag": True,
        "text": "naïve 🦙",
        "words": ["a", "", "ü"],
        "numbers": [1, -2, 3],
        "nested": [[1, 2], [3]],
    }
    assert json.dumps(file.metadata) == json.dumps(expected)
    assert file.version == 3
    assert (file.infos["w"].shape, file.infos["w"].type, file.infos["w"].nbytes) == ((3, 64), "f32", 768)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
@pytest.mark.parametrize("kind", ["f2", "f4", "f8", "i1", "i2", "i4", "i8"])
def test_scalar_tensors(tmp_path, kind, order):
    array = (MATRIX * 20).astype(kind).reshape(3, 2, 32)
    values = GGUF(write(tmp_path / "x.gguf", {"w": array.copy()}, endianess=order)).tensors["w"].numpy()
    np.testing.assert_array_equal(values, array, strict=True)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_1, Type.Q8_0, Type.BF16])
def test_packed_tensors(tmp_path, kind):
    packed = gguf.quantize(MATRIX, kind)
    tensor = GGUF(write(tmp_path / "x.gguf", {"first": MATRIX, "w": (packed, kind)})).tensors["w"]
    assert (tensor.shape, str(tensor.dtype), tensor.tobytes()) == ((3, 64), kind.name.lower(), packed.tobytes())
    np.testing.assert_allclose(tensor.numpy().astype(np.float32), gguf.dequantize(packed, kind), atol=1e-6)


def test_big_endian_blocks(tmp_path):
    packed = gguf.quantize(MATRIX, Type.Q8_0)
    swapped = packed.reshape(-1, 34)[:, [1, 0, *range(2, 34)]].reshape(packed.shape)
    path = write(tmp_path / "x.gguf", {"w": (swapped, Type.Q8_0)}, endianess=gguf.GGUFEndian.BIG)
    assert GGUF(path).tensors["w"].tobytes() == packed.tobytes()


def test_type_sizes_match_the_gguf_package():
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        ours = spec.TENSOR_TYPES[kind]
        # The package still gives Q8_1 the two f32 fields that ggml has since made f16.
        assert (ours.name, ours.block, ours.size) == (kind.name.lower(), block, size - 4 * (kind == Type.Q8_1))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [1, 8, 24, 4096])
def test_versions_and_alignments(tmp_path, version, alignment):
    keys = [key(b"general.alignment", 4, struct.pack("<I", alignment))]
    entries = [entry(b"byte", [1], Type.I8), entry(b"w", [64, 3], offset=alignment)]
    file = opened(tmp_path, pack(keys, entries, bytes(alignment) + MATRIX.tobytes(), version, alignment))
    assert file.version == version
    np.testing.assert_array_equal(file.tensors["w"].numpy(), MATRIX)


def test_text_that_is_not_utf8_is_kept(tmp_path):
    file = opened(tmp_path, pack([key(b"tokens", 9, struct.pack("<IQ", 8, 1) + string(b"a\xff\xc3"))]))
    assert file.metadata["tokens"][0].encode("utf-8", "surrogateescape") == b"a\xff\xc3"


def test_an_unknown_type_fails_only_when_asked_for(tmp_path):
    file = opened(tmp_path, pack([], [entry(b"fine", [8]), entry(b"odd", [32], 999, 32)], bytes(64)))
    assert list(file.tensors) == ["fine", "odd"]
    assert "odd" in file.tensors
    assert file.tensors["fine"].shape == (8,)
    with pytest.raises(DTypeError, match=r"'odd'.*999"):
        file.tensors["odd"]


def test_a_missing_tensor_is_a_key_error_of_ours(tmp_path):
    tensors = opened(tmp_path, pack()).tensors
    assert tensors.get("w") is None
    with pytest.raises(Error, match="no tensor named 'w'"):
        tensors["w"]


def test_a_tensor_outlives_its_file_object(tmp_path):
    tensor = GGUF(write(tmp_path / "x.gguf", {"w": MATRIX})).tensors["w"]
    gc.collect()
    np.testing.assert_array_equal(tensor.numpy(), MATRIX)


def test_paths_with_a_tilde_spaces_and_accents(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    write(tmp_path / "mon modèle.gguf", {"w": MATRIX})
    assert list(GGUF("~/mon modèle.gguf").infos) == ["w"]


def test_reading_needs_neither_the_gguf_package_nor_rich(tmp_path):
    code = "import sys, ggjit.gguf; ggjit.gguf.GGUF(sys.argv[1]); sys.exit(bool({'gguf', 'rich'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code, write(tmp_path / "x.gguf", {"w": MATRIX})], check=True)


class TestShards:
    @pytest.fixture
    def shards(self, tmp_path):
        tensors = {f"w{index}": MATRIX + index for index in range(3)}
        write(tmp_path / "m.gguf", tensors, fill, split_max_tensors=2, small_first_shard=True)
        return [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]

    @pytest.mark.parametrize("index", range(3))
    def test_any_shard_opens_the_set(self, shards, index):
        file = GGUF(shards[index])
        assert file.metadata["text"] == "naïve 🦙"
        assert "split.count" not in file.metadata
        assert list(file.infos) == ["w0", "w1", "w2"]
        np.testing.assert_array_equal(file.tensors["w2"].numpy(), MATRIX + 2)

    @pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there, and Wine makes none")
    def test_through_a_link(self, shards, tmp_path):
        (tmp_path / "link.gguf").symlink_to(shards[1])
        assert len(GGUF(tmp_path / "link.gguf").infos) == 3

    def test_missing(self, shards):
        shards[2].unlink()
        with pytest.raises(NotFoundError, match=r"shard 3 of 3.*m-00003-of-00003"):
            GGUF(shards[0])

    def test_renamed(self, shards, tmp_path):
        with pytest.raises(FormatError, match="-00002-of-00003"):
            GGUF(shards[1].rename(tmp_path / "other.gguf"))

    def test_in_the_wrong_place(self, shards):
        shards[2].write_bytes(shards[1].read_bytes())
        with pytest.raises(FormatError, match="is not shard 3 of 3"):
            GGUF(shards[0])

    def test_repeating_a_tensor(self, shards):
        shards[2].write_bytes(shards[2].read_bytes().replace(string(b"w2"), string(b"w0")))
        with pytest.raises(FormatError, match="repeats the tensor 'w0'"):
            GGUF(shards[0])


ONE = struct.pack("<I", 1)
BROKEN = {
    "empty": (b"", FormatError, "is empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", FormatError, "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><html></html>", FormatError, "HTML page"),
    "ggjt": (b"tjgg" + bytes(60), UnsupportedError, "before GGUF"),
    "zip": (b"PK\3\4" + bytes(60), FormatError, "pickle"),
    "safetensors": (string(b'{"a":1}'), FormatError, "safetensors"),
    "other": (b"\x1b[2Jhello", FormatError, r"starts with b'\\x1b"),
    "version 1": (pack(version=1), UnsupportedError, "version 1"),
    "version 4": (pack(version=4), UnsupportedError, "version 4"),
    "tensor count": (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), FormatError, "tensors, and the limit"),
    "key count": (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63), FormatError, "keys, and the limit"),
    "string size": (pack([key(b"k", 8, struct.pack("<Q", 2**64 - 1))]), FormatError, "'k'.*limit"),
    "array size": (pack([key(b"k", 9, struct.pack("<IQ", 4, 2**62))]), FormatError, "'k'.*limit"),
    "token size": (pack([key(b"k", 9, struct.pack("<IQQ", 8, 1, 2**64 - 8))]), FormatError, "'k'.*limit"),
    "nesting": (pack([key(b"k", 9, struct.pack("<IQ", 9, 1) * 2000)]), FormatError, "nested"),
    "value type": (pack([key(b"k", 13, b"")]), FormatError, "unknown value type 13"),
    "same key": (pack([key(b"\x1b[0m", 4, ONE)] * 2), FormatError, r"'\\x1b\[0m' appears twice"),
    "alignment 0": (pack([key(b"general.alignment", 4, bytes(4))]), FormatError, "general.alignment is 0"),
    "alignment text": (pack([key(b"general.alignment", 8, string(b"32"))]), FormatError, "general.alignment"),
    "split": (pack([key(b"split.no", 4, ONE), key(b"split.count", 4, ONE)]), FormatError, "split.no is 1"),
    "same tensor": (pack([], [entry(b"w", [1]), entry(b"w", [1], 0, 32)], bytes(64)), FormatError, "'w' appears twice"),
    "axes": (pack([], [entry(b"w", [1] * 7)], bytes(4)), FormatError, "7 axes"),
    "wrapping size": (pack([], [entry(b"w", [2**32, 2**32])]), FormatError, "impossible shape"),
    "empty but huge": (pack([], [entry(b"w", [0, 2**63])]), FormatError, "impossible shape"),
    "wrapping offset": (pack([], [entry(b"w", [8], 0, 2**64 - 32)], bytes(32)), FormatError, "cut off at tensor 'w'"),
    "unaligned": (pack([], [entry(b"w", [1], 0, 4)], bytes(32)), FormatError, "multiple of the alignment"),
    "half a block": (pack([], [entry(b"w", [16, 2], Type.Q4_0)], bytes(32)), FormatError, "rows of 16"),
    "overlap": (pack([], [entry(b"a", [16]), entry(b"b", [8], 0, 32)], bytes(64)), FormatError, "'a' and 'b' overlap"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_files_are_named(tmp_path, case):
    content, error, message = BROKEN[case]
    with pytest.raises(error, match=r"x\.gguf.*" + message):
        opened(tmp_path, content)


def test_things_that_are_not_files(tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.gguf"):
        GGUF(tmp_path / "absent.gguf")
    with pytest.raises(FileError, match="is a folder"):
        GGUF(tmp_path)
    with pytest.raises(ArgumentError, match="expected a path"):
        GGUF(None)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(FileError, match="not a regular file"):
            GGUF(tmp_path / "pipe")


def test_a_cut_names_the_tensor_and_the_missing_bytes(tmp_path):
    whole = write(tmp_path / "whole.gguf", {"a": MATRIX, "b": MATRIX, "c": MATRIX}).read_bytes()
    with pytest.raises(FormatError, match="at tensor 'b': 1,000 bytes are missing"):
        opened(tmp_path, whole[:-1000])


def test_every_cut_is_noticed(tmp_path):
    whole = write(tmp_path / "whole.gguf", {"w": MATRIX[0, :8]}, fill).read_bytes()
    for size in range(1, len(whole)):
        (tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(FormatError, match="cut off"):
            GGUF(tmp_path / f"{size}.gguf")


def test_any_damage_gives_our_error_or_tensors_within_the_file(tmp_path):
    whole = write(tmp_path / "whole.gguf", {"a": MATRIX[0, :8], "b": MATRIX[:2, :4].copy()}, fill).read_bytes()

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, len(whole) - 65), st.integers(0, 255), min_size=1, max_size=4))
    def check(changes):
        try:
            file = opened(tmp_path, bytes(changes.get(at, byte) for at, byte in enumerate(whole)))
        except Error:
            return
        assert all(info.offset + info.nbytes <= len(whole) for info in file.infos.values() if info.nbytes)

    check()
