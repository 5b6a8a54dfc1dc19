import numpy as np
import pytest

import ggjit as gg
from ggjit import dtypes
from ggjit.conformance.formats import BLOCKS
from ggjit.gguf.spec import TENSOR_TYPES

FORMATS = [each for each in dtypes.ALL if isinstance(each, dtypes.BlockFormat)]


def test_every_type_that_a_file_can_hold_is_here():
    stored = {kind.name: (kind.block, kind.size) for kind in TENSOR_TYPES.values()}
    assert {each.name: (each.block, each.size) for each in dtypes.ALL} == stored


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_fields_tile_the_block(format):
    ends = np.cumsum([field.size for field in format.fields]).tolist()
    assert [field.start for field in format.fields] == [0, *ends[:-1]]
    assert ends[-1] == format.size


@pytest.mark.parametrize("name", ["q4_k", "q8_k", "mxfp4", "tq1_0", "iq1_m"])
def test_a_repacked_matrix_keeps_its_bytes_and_its_values(name):
    raw = BLOCKS[name].random(np.random.default_rng(0), 37 * 512)
    w = gg.from_bytes(raw, name, (37, 512))
    gg.mul_mat(w, gg.tensor(np.ones(512, np.float32))).numpy()
    assert w.tobytes() == raw
    assert gg.repeat(w, (74, 512)).tobytes() == 2 * raw
    assert w.numpy().tobytes() == BLOCKS[name].decode(raw, (37, 512)).tobytes()


@pytest.mark.parametrize(("name", "size"), [("mxfp4", 17), ("nvfp4", 36)])
def test_every_scale_of_a_four_bit_float_decodes(name, size):
    blocks = np.random.default_rng(0).integers(0, 256, (256, size), np.uint8)
    blocks[:, 0] = np.arange(256)
    shape = (256, BLOCKS[name].block)
    with np.errstate(over="ignore"):
        expected = BLOCKS[name].decode(blocks.tobytes(), shape)
    np.testing.assert_array_equal(gg.from_bytes(blocks.tobytes(), name, shape).numpy(), expected)


def test_f8_saturates_however_it_is_made():
    x = np.float32([1e6, -np.inf, 0.3])
    for made in (gg.tensor(x, "f8_e4m3"), gg.tensor(x).astype("f8_e4m3")):
        assert made.numpy().astype(np.float32).tolist() == [448, -448, 0.3125]
        assert gg.tensor(made.numpy()).tobytes() == b"\x7e\xfe\x2a"
