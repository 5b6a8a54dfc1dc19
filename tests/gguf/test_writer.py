import copy
import struct
import weakref

import gguf
import ml_dtypes
import numpy as np
import pytest
from support.raw_gguf import key, pack, string, write

from ggjit.errors import ArgumentError, DTypeError, FileError, NotFoundError, ShapeError
from ggjit.gguf import GGUF, LazyTensors, save_gguf

Value = gguf.GGUFValueType
MATRIX = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.gguf"


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (7, [Value.UINT32]),
        (2**32 - 1, [Value.UINT32]),
        (-7, [Value.INT32]),
        (2**32, [Value.UINT64]),
        (-(2**31) - 1, [Value.INT64]),
        (0.25, [Value.FLOAT32]),
        (True, [Value.BOOL]),
        ("ü", [Value.STRING]),
        (np.uint16(7), [Value.UINT16]),
        (np.float64(0.1), [Value.FLOAT64]),
        (np.array(3, np.int8), [Value.INT8]),
        ([1, 2], [Value.ARRAY, Value.INT32]),
        ((1, -(2**40)), [Value.ARRAY, Value.INT64]),
        ([1, 0.5], [Value.ARRAY, Value.FLOAT32]),
        ([True, False], [Value.ARRAY, Value.BOOL]),
        (["a", "é"], [Value.ARRAY, Value.STRING]),
        (np.array(["a", "é"]), [Value.ARRAY, Value.STRING]),
        ([np.uint8(1), np.uint8(2)], [Value.ARRAY, Value.UINT8]),
        (np.arange(6, dtype=">u2")[::-2], [Value.ARRAY, Value.UINT16]),
    ],
)
def test_metadata_types(path, value, types):
    save_gguf(path, {}, {"k": value})
    field = gguf.GGUFReader(path).fields["k"]
    assert field.types == types
    assert field.contents() == np.asarray(value).tolist()


def test_what_was_read_is_saved_byte_for_byte(tmp_path, path):
    keys = [key(b"empty", 9, struct.pack("<IQ", Value.STRING, 0)), key(b"raw", 8, string(b"\xff\xfe"))]
    for kind, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True):
        items = struct.pack(f"<IQ2{code}", kind, 2, 1, 0)
        keys += [
            key(b"one.%d" % kind, kind, struct.pack("<" + code, 1)),
            key(b"many.%d" % kind, 9, items),
            key(b"nested.%d" % kind, 9, struct.pack("<IQ", 9, 1) + items),
        ]
    (tmp_path / "in.gguf").write_bytes(pack(keys))
    save_gguf(path, {}, {**copy.deepcopy(GGUF(tmp_path / "in.gguf").metadata)})
    assert path.read_bytes() == pack(keys)


@pytest.mark.parametrize("alignment", [32, 256])
def test_the_file_is_the_one_that_the_gguf_package_writes(tmp_path, path, alignment):
    tensors = {"a": MATRIX, "b": np.arange(5, dtype=np.int8), "c": MATRIX.astype(np.float16).reshape(2, 3, 4, 8)}
    theirs = write(tmp_path / "theirs.gguf", tensors, lambda writer: writer.add_custom_alignment(alignment))
    save_gguf(path, tensors, {"general.architecture": "llama", "general.alignment": np.int64(alignment)})
    assert path.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("array", [MATRIX.T, MATRIX[::-1, ::2], MATRIX.astype(">f4"), MATRIX.astype(">f8").T])
def test_arrays_in_any_layout(path, array):
    save_gguf(path, {"w": array}, {})
    np.testing.assert_array_equal(gguf.GGUFReader(path).tensors[0].data, array)


def test_bf16_arrays(path):
    save_gguf(path, {"w": MATRIX.astype(ml_dtypes.bfloat16)}, {})
    (stored,) = gguf.GGUFReader(path).tensors
    assert stored.tensor_type == gguf.GGMLQuantizationType.BF16
    assert stored.data.tobytes() == gguf.quantize(MATRIX, stored.tensor_type).tobytes()


def test_scalar_and_empty_tensors(path):
    save_gguf(path, {"scalar": np.float32(2.5), "empty": np.zeros((0, 4), np.float32)}, {})
    tensors = GGUF(path).tensors
    np.testing.assert_array_equal(tensors["scalar"].numpy(), np.float32(2.5), strict=True)
    assert tensors["empty"].numpy().shape == (0, 4)


def test_saving_over_the_mapped_source(path):
    kind = gguf.GGMLQuantizationType.Q4_0
    packed = gguf.quantize(MATRIX, kind)
    source = GGUF(write(path, {"q": (packed, kind), "w": MATRIX}))
    save_gguf(path, source.tensors, {**source.metadata, "note": "x" * 1000})
    saved = gguf.GGUFReader(path).tensors
    assert (saved[0].tensor_type, saved[0].data.tobytes()) == (kind, packed.tobytes())
    np.testing.assert_array_equal(saved[1].data, MATRIX)
    np.testing.assert_array_equal(source.tensors["w"].numpy(), MATRIX)


def test_one_tensor_is_alive_at_a_time(path):
    made = []

    def make():
        assert all(earlier() is None for earlier in made)
        array = MATRIX.copy()
        made.append(weakref.ref(array))
        return array

    save_gguf(path, LazyTensors(dict.fromkeys("abc", make)), {})
    assert len(gguf.GGUFReader(path).tensors) == 3


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "No space left on device"), FileError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failure_leaves_the_old_file_and_nothing_else(path, fault, raised):
    class Failing(np.ndarray):
        def tobytes(self):
            raise fault

    path.write_bytes(b"old")
    with pytest.raises(raised):
        save_gguf(path, {"a": MATRIX, "b": MATRIX.view(Failing)}, {})
    assert [(each.name, each.read_bytes()) for each in path.parent.iterdir()] == [("out.gguf", b"old")]


@pytest.mark.parametrize("value", [None, {}, b"x", 2**64, 1e39, [1, "a"], [1, True], np.float16(1), "\ud800", [None]])
def test_values_that_cannot_be_stored(path, value):
    with pytest.raises(ArgumentError, match="the key 'k'"):
        save_gguf(path, {}, {"k": value})
    assert not path.exists()


@pytest.mark.parametrize("added", [300, 0.5, "a"])
def test_an_edited_list_must_still_fit_its_type(path, added):
    save_gguf(path, {}, {"k": np.zeros(2, np.uint8)})
    metadata = GGUF(path).metadata
    metadata["k"].append(added)
    with pytest.raises(ArgumentError, match="uint8"):
        save_gguf(path, {}, metadata)


def test_bad_arguments(tmp_path, path):
    with pytest.raises(DTypeError, match="'w' is uint8"):
        save_gguf(path, {"w": np.zeros(3, np.uint8)}, {})
    with pytest.raises(ArgumentError, match="'w' must be a Tensor"):
        save_gguf(path, {"w": "1.0"}, {})
    with pytest.raises(ShapeError, match="7 axes"):
        save_gguf(path, {"w": np.zeros((1,) * 7)}, {})
    with pytest.raises(ArgumentError, match="alignment is 3"):
        save_gguf(path, {}, {"general.alignment": 3})
    with pytest.raises(ArgumentError, match="expected a string"):
        save_gguf(path, {1: MATRIX}, {})
    with pytest.raises(NotFoundError, match="absent"):
        save_gguf(tmp_path / "absent" / "x.gguf", {}, {})
    with pytest.raises(FileError, match="is a folder"):
        save_gguf(tmp_path, {}, {})


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(path, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    save_gguf(path, {"a": MATRIX, "b": MATRIX}, {}, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("Writing out.gguf" in err and "100%" in err) if terminal else err == ""
    assert len(gguf.GGUFReader(path).tensors) == 2
