import gguf
import numpy as np
import pytest

from ggjit.conformance.formats import BLOCKS, COMMON


@pytest.mark.parametrize("name", COMMON)
def test_the_reference_decodes_as_the_gguf_package_does(name):
    raw = BLOCKS[name].random(np.random.default_rng(0), 8 * 512)
    expected = gguf.dequantize(np.frombuffer(raw, np.uint8).reshape(8, -1), gguf.GGMLQuantizationType[name.upper()])
    assert len(np.unique(expected)) > 500
    assert BLOCKS[name].decode(raw, (8, 512)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", BLOCKS)
def test_random_blocks_are_finite_and_varied(name):
    values = BLOCKS[name].decode(BLOCKS[name].random(np.random.default_rng(0), 8 * 512), (8, 512))
    assert np.isfinite(values).all()
    assert len(np.unique(values)) > 20
