"""Variables that always hold the same value become one, since a GPU's compiler may give each a register."""

from functools import partial

import numpy as np
import pytest
from support import kernels

from ggjit import dtypes, lang
from ggjit.kernels import dispatch
from ggjit.kernels.core.sources import Arg, Carried, Stored
from ggjit.kernels.matmul import matmul_gpu
from ggjit.kernels.matmul.activations import q8_layout_for
from ggjit.lang import I32
from ggjit.lang.ir import Op, walk

GPU = lang.Capabilities(I32, workgroup=256, shared_bytes=32 << 10, subgroup=32, features=frozenset({Op.DOT}))


def variables(kernel):
    return sum(node.op is Op.VAR for node in walk(kernel.body))


@pytest.mark.parametrize(
    ("between", "count", "expected"),
    [("nothing", 1, [7, 7, 0]), ("a read", 2, [7, 7, 3]), ("a block's end", 2, [3, 7, 0]), ("a value", 2, [7, 8, 0])],
)
def test_only_variables_that_never_differ_are_merged(between, count, expected):
    def body():
        lang.tasks(1)
        old, new, out = lang.param(0, I32), lang.param(1, I32), lang.argument(0, constant=False)
        other, a, b = new + 1, lang.Var(old), lang.Var(old)
        if between == "a block's end":
            with lang.when(new < old):
                a.value = new
        else:
            a.value = new
        if between == "a read":
            out.store(8, b.value)
        b.value = other if between == "a value" else new
        out.store(0, a.value)
        out.store(4, b.value)

    assert variables(lang.build("twins", GPU, body)) == count
    assert kernels.run("cpu", body, np.zeros(3, np.int32), scalars=[3, 7]).tolist() == expected


@pytest.mark.parametrize(("columns", "words"), [(4096, 0), (14336, 16 + 3 + 2)])
def test_a_token_of_q4_k_holds_each_prefetched_word_once(columns, words):
    """Half a block is 16 words of codes, 3 of subscales and 2 scales. A row of 4,096 has no second run to fetch."""
    format, layout = dtypes.dtype("q4_k"), dispatch.weight_layout(GPU, columns)
    width = q8_layout_for(format, layout, routed=False, caps=GPU).words
    sources = (
        Stored(0, dtypes.F32, None, (Arg(0), 4096), (4096, 1), 0),
        Carried(dtypes.F32, (Arg(0), 4096)),
        Stored(1, format, layout, (4096, columns), (columns, 1), 0),
        Stored(2, dtypes.I32, None, (Arg(0), width), (width, 1), 0),
    )
    assert variables(lang.build("gemv", GPU, partial(matmul_gpu.GEMVS[0], *sources))) == words + 1  # and the sum
