"""Matrix tiles against NumPy: the instructions in the CUDA shim, and their fallbacks on the other GPUs."""

import ml_dtypes
import numpy as np
from support import kernels

from ggjit import lang
from ggjit.lang import F32, I32, U32

RANDOM = np.random.default_rng(0)
TYPES = {"i8": (np.int8, I32), "f16": (np.float16, F32), "bf16": (ml_dtypes.bfloat16, F32)}


def test_products_of_tiles(gpu):
    """Each matrix has rows of 32 bytes: 16 for a, 8 for b, and for f16 the transpose of b too, as rows of 16 bytes."""
    matrices = [
        RANDOM.integers(-128, 128, (24, 32 // np.dtype(kind).itemsize)).astype(kind) for kind, _ in TYPES.values()
    ]
    given = np.concatenate([each.view(np.uint8).ravel() for each in (*matrices, matrices[1][16:].T.copy())])

    def body():
        lang.tasks(1, lang.WARP)
        shared, (row, column) = lang.array(U32, given.size // 4, "shared").buffer, lang.tile_place()
        with lang.loop(lang.thread() * 4, given.size, lang.WARP * 4) as at:
            shared.store(at, lang.argument(1).load(U32, at))
        lang.barrier()
        a = [lang.load_tiles(shared, lambda t, r, n=n: n * 768 + (t % 2 * 8 + r) * 32 + t // 2 * 16) for n in range(3)]
        b = [lang.load_tiles(shared, lambda t, r, n=n: n * 768 + (16 + r) * 32 + t % 2 * 16)[:2] for n in range(3)]
        b[1] = lang.load_tiles(shared, lambda t, r: 3 * 768 + (t % 2 * 8 + r) * 16, transposed=True)[:2]
        problems = [*zip(TYPES, a, b, strict=True), ("i8", a[0][:2], b[0][:1])]
        for number, (element, left, right) in enumerate(problems):
            sums = lang.multiply_tiles(element, left, right, lang.const(7, TYPES[element][1].vector(4)))
            for i in range(4):
                place = (number * 16 + row + i // 2 * 8) * 8 + column * 2 + i % 2
                lang.argument(0, constant=False).store(place * 4, sums[i].cast(F32))

    expected = [each[:16].astype(float) @ each[16:].astype(float).T + 7 for each in (*matrices, matrices[0][:, :16])]
    assert np.array_equal(kernels.run(gpu, body, np.zeros((4, 16, 8), np.float32), given), expected)
