"""Random files from the `gguf` package are read exactly, and random damage to them is refused or harmless."""

import math

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.raw_gguf import write

import ggjit as gg

Kind, Type = gguf.GGUFValueType, gguf.GGMLQuantizationType
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

SCALARS = {
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(max_size=12),
    Kind.FLOAT32: st.floats(width=32, allow_nan=False),
    Kind.FLOAT64: st.floats(allow_nan=False),
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
VALUES = st.one_of(
    *(st.tuples(each, st.just(kind)) for kind, each in SCALARS.items()),
    *(st.tuples(st.lists(e, min_size=1, max_size=4), st.just(Kind.ARRAY), st.just(k)) for k, e in SCALARS.items()),
)
NAMES = st.text(min_size=1, max_size=10)  # too short to be one of the format's own keys
ARRAYS = st.builds(
    lambda shape, kind: (np.arange(math.prod(shape)) % 100 - 50).astype(kind).reshape(shape),
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.sampled_from(["f2", "f4", "f8", "i1", "i2", "i4", "i8"]),
)
FILES = st.tuples(
    st.dictionaries(NAMES.map("k{}".format), VALUES, max_size=5),
    st.dictionaries(NAMES, ARRAYS, min_size=1, max_size=4),
    st.sampled_from(list(gguf.GGUFEndian)),
    st.sampled_from([1, 2, 8, 32, 64, 1024]),
)


def written(folder, keys, tensors, order, alignment, **options):
    def fill(writer):
        writer.add_custom_alignment(alignment)
        for name, value in keys.items():
            writer.add_key_value(name, *value)

    write(folder / "x.gguf", {name: each.copy() for name, each in tensors.items()}, fill, endianess=order, **options)
    return sorted(folder.iterdir())


@seeded
@given(FILES, st.integers(0, 2), st.booleans(), st.integers(0, 9))
def test_what_was_written_is_read_and_saved_again(tmp_path_factory, content, per_shard, small_first, opened):
    keys, tensors, _, alignment = content
    folder = tmp_path_factory.mktemp("x")
    paths = written(folder, *content, split_max_tensors=per_shard, small_first_shard=small_first and per_shard > 0)
    file = gg.GGUF(paths[opened % len(paths)])
    gg.save_gguf(folder / "copy.gguf", file.tensors, file.metadata)
    expected = {"general.architecture": "llama", "general.alignment": alignment} | {k: v[0] for k, v in keys.items()}
    for each in (file, gg.GGUF(folder / "copy.gguf")):
        assert each.metadata == expected
        assert list(each.tensors) == list(tensors)
        for name, array in tensors.items():
            assert (each.infos[name].shape, each.tensors[name].tobytes()) == (array.shape, array.tobytes())


@seeded
@given(FILES, st.data())
def test_a_cut_is_refused_unless_only_padding_is_lost(tmp_path_factory, content, data):
    (path,) = written(tmp_path_factory.mktemp("x"), *content)
    whole, last = path.read_bytes(), list(content[1].values())[-1]
    needed = len(whole) - -last.nbytes % content[3]
    path.write_bytes(whole[:needed])
    assert list(gg.GGUF(path).infos) == list(content[1])
    path.with_name("cut.gguf").write_bytes(whole[: data.draw(st.integers(1, needed - 1))])
    with pytest.raises(gg.FormatError, match=r"cut off.*missing; download it again"):
        gg.GGUF(path.with_name("cut.gguf"))


@seeded
@given(FILES, st.data())
def test_an_extreme_number_anywhere_is_refused_or_leaves_tensors_within_the_file(tmp_path_factory, content, data):
    (path,) = written(tmp_path_factory.mktemp("x"), *content[:3], 8)
    whole = path.read_bytes()
    for attempt in range(8):
        at = data.draw(st.integers(4, len(whole) - 8))
        number = data.draw(st.sampled_from([0, 1, 9, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 8, 2**64 - 1]))
        (path := path.with_name(f"{attempt}")).write_bytes(whole[:at] + number.to_bytes(8, "little") + whole[at + 8 :])
        try:
            file = gg.GGUF(path)
            sizes = {name: len(tensor.tobytes()) for name, tensor in file.tensors.items()}
        except gg.Error as error:
            message = str(error)
            assert message.isprintable()
        else:
            assert sizes == {name: info.nbytes for name, info in file.infos.items()}
            assert all(info.offset + info.nbytes <= len(whole) for info in file.infos.values() if info.nbytes)


# ggml's structs, with the fields that a big-endian machine stores in its own order.
STRUCTS = {
    Type.Q4_0: "f2,16u1",
    Type.Q4_1: "f2,f2,16u1",
    Type.Q5_0: "f2,u4,16u1",
    Type.Q5_1: "f2,f2,u4,16u1",
    Type.Q8_0: "f2,32u1",
    Type.Q2_K: "16u1,64u1,f2,f2",
    Type.Q3_K: "32u1,64u1,12u1,f2",
    Type.Q4_K: "f2,f2,12u1,128u1",
    Type.Q5_K: "f2,f2,12u1,32u1,128u1",
    Type.Q6_K: "128u1,64u1,16u1,f2",
    Type.Q8_K: "f4,256u1,16i2",
    Type.IQ4_NL: "f2,16u1",
    Type.IQ4_XS: "f2,u2,4u1,128u1",
    Type.TQ1_0: "48u1,4u1,f2",
    Type.TQ2_0: "64u1,f2",
    Type.MXFP4: "u1,16u1",
}


@pytest.mark.parametrize("kind", STRUCTS, ids=lambda kind: kind.name)
def test_big_endian_blocks_give_the_little_endian_bytes(tmp_path, kind):
    packed = np.random.default_rng(0).integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    swapped = packed.view(STRUCTS[kind]).byteswap().view(np.uint8)
    path = write(tmp_path / "x.gguf", {"w": (swapped, kind)}, endianess=gguf.GGUFEndian.BIG)
    assert gg.GGUF(path).tensors["w"].tobytes() == packed.tobytes()


def test_big_endian_codebook_formats_are_refused(tmp_path):
    path = write(tmp_path / "x.gguf", {"w": (np.zeros((1, 66), np.uint8), Type.IQ2_XXS)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(gg.UnsupportedError, match="get the little-endian file"):
        gg.GGUF(path).tensors["w"]
