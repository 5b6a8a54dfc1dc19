import re

import numpy as np
import pytest

import ggjit as gg
from ggjit import ArgumentError, DTypeError, ShapeError, UnsupportedError


def ones(*shape, dtype="f32"):
    return gg.tensor(np.ones(shape), dtype)


def attend(q=(4, 2, 8), k=(2, 3, 8), v=(2, 3, 5), **options):
    return gg.flash_attn_ext(ones(*q), ones(*k), ones(*v), **options)


def turn(positions=2, **options):
    return gg.rope(ones(2, 1, 8), ones(positions, dtype="i32"), **options)


ERRORS = [
    (lambda: attend(k=(3, 3, 8)), ShapeError, "keys (3, 3, 8)"),
    (lambda: attend(v=(2, 4, 5)), ShapeError, "values (2, 4, 5)"),
    (lambda: attend(q=(4, 2, 7)), ShapeError, "queries (4, 2, 7)"),
    (lambda: attend(mask=ones(2, 4)), ShapeError, "mask of shape (2, 4)"),
    (lambda: attend(mask=ones(3, 2, 3)), ShapeError, "mask of shape (3, 2, 3)"),
    (lambda: attend(sinks=ones(2)), ShapeError, "sinks (2,)"),
    (lambda: attend(max_bias=8), ArgumentError, "max_bias"),
    (lambda: attend(kv_rows=ones(3)), DTypeError, "integer"),
    (lambda: attend(kv_rows=ones(2, 3, dtype="i32")), ShapeError, "kv_rows (2, 3)"),
    (lambda: attend(v=(2, 3, 9000)), UnsupportedError, "9000"),
    (lambda: turn(n_offs=2, n_dims=8), ShapeError, "8 from element 2"),
    (lambda: turn(mode="mrope", sections=(2, 2)), ShapeError, "four positions"),
    (lambda: turn(8, mode="mrope"), ArgumentError, "needs sections"),
    (lambda: turn(8, mode="imrope", sections=(2, -1)), ArgumentError, "(2, -1)"),
    (lambda: turn(8, mode="vision", sections=(2, 2), n_dims=8), ShapeError, "half"),
    (lambda: turn(sections=(2, 2)), ArgumentError, "no sections"),
    (lambda: turn(ext_factor=1.0, freq_scale=0.0), ArgumentError, "freq_scale"),
    (lambda: turn(freq_factors=ones(3)), ShapeError, "freq_factors"),
    (lambda: gg.get_rel_pos(ones(5, 2), 3, 2), ShapeError, "qh = kh"),
    (lambda: gg.add_rel_pos(ones(4, 8), ones(2, 2, 3), ones(2, 2, 3)), ShapeError, "(4, 8)"),
    (lambda: gg.timestep_embedding(ones(2), 4, 0), ArgumentError, "max_period"),
]


@pytest.mark.parametrize(("act", "error", "words"), ERRORS, ids=[words for _, _, words in ERRORS])
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


def test_layers_with_equal_settings_share_their_angles():
    def layers(x, positions):
        for _ in range(3):
            x = gg.rope(x, positions, mode="imrope", sections=[2, 1, 1], n_ctx_orig=64, ext_factor=1.0, freq_scale=0.5)
        return x

    program = gg.compile(layers).program(ones(2, 1, 8), ones(8, dtype="i32"))
    assert str(program).count("rope_angles(") == 1
