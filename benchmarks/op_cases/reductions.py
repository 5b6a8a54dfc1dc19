"""Sums, sorting, norms and softmax."""

from collections.abc import Iterator
from functools import partial

import ggml
import numpy as np

import ggjit as gg
from op_cases import Case, random, uniform

VOCABULARY = 151936
_rng = np.random.default_rng(0)


def _of_one(op: str, shape: tuple[int, ...], *options: float, **more: object) -> Case:
    name, what = op.lower(), ", ".join([" x ".join(map(str, shape)), *(str(n) for n in options if n >= 1)])
    ours = getattr(gg, name)
    return Case(
        op,
        what,
        lambda: [random(*shape)],
        lambda x: ours(x, *options),
        lambda g, x: getattr(g, name)(x, *options),
        **more,
    )


def _distinct(rows: int, size: int) -> list[gg.Tensor]:
    """ggml's order of equal elements is unspecified."""
    return [gg.tensor([_rng.permutation(size) - size / 2 for _ in range(rows)], "f32")]


def _ids(*shape: int, limit: int) -> gg.Tensor:
    return gg.tensor(_rng.integers(0, limit, shape), "i32")


def _sums() -> Iterator[Case]:
    yield _of_one("SUM", (512, 4096), tolerance=1e-4)
    yield _of_one("SUM", (1, VOCABULARY), tolerance=1e-4)
    yield _of_one("SUM_ROWS", (512, 4096))
    yield _of_one("SUM_ROWS", (512, 8))
    yield _of_one("MEAN", (512, 4096))
    yield _of_one("CUMSUM", (1, VOCABULARY), tolerance=1e-4)
    yield _of_one("CUMSUM", (2048, 64))
    yield Case(
        "COUNT_EQUAL",
        "1000 x 500",
        lambda: [_ids(1000, 500, limit=10) for _ in range(2)],
        gg.count_equal,
        lambda g, a, b: g.count_equal(a, b),
    )


def _order() -> Iterator[Case]:
    yield _of_one("ARGMAX", (1, VOCABULARY))
    yield _of_one("ARGMAX", (1024, 10))
    for rows, size in ((512, 128), (1, VOCABULARY)):
        inputs = partial(_distinct, rows, size)
        yield Case(
            "ARGSORT", f"{rows} x {size}", inputs, partial(gg.argsort, order="desc"), lambda g, x: g.argsort(x, 1)
        )
    for rows, size, k in ((512, 128, 8), (1, VOCABULARY, 40), (8, 16384, 2048)):
        yield Case(
            "TOP_K",
            f"{k} of {rows} x {size}",
            partial(_distinct, rows, size),
            partial(gg.top_k, k=k),
            lambda g, x, k=k: g.top_k(x, k),
            canonical=lambda ids, k=k: np.sort(ids.reshape(-1, k)).ravel(),
        )
    for rows in (1, 64):
        yield Case(
            "TOP_K_MASK",
            f"f16, 2048 of {rows} x 16384",
            lambda rows=rows: [random(rows, 16384, dtype="f16"), _ids(rows, 2048, limit=16384)],
            gg.top_k_mask,
            lambda g, mask, picks: g.top_k_mask(mask, picks, None, None, None),
        )
    yield Case(
        "TOP_K_MASK",
        "f16, 512 blocks of 4 in 64 x 16384, scores, 3 extra",
        lambda: [
            random(64, 16384, dtype="f16"),
            _ids(64, 512, limit=4096),
            uniform(64, 4096),
            gg.tensor(np.arange(16384).reshape(-1, 4), "i32"),
            _ids(64, 3, limit=16384),
        ],
        gg.top_k_mask,
        lambda g, *inputs: g.top_k_mask(*inputs),
    )


def _norms() -> Iterator[Case]:
    for op in ("NORM", "RMS_NORM", "L2_NORM"):
        yield from (_of_one(op, (tokens, 4096), 1e-5) for tokens in (1, 512))
    yield _of_one("GROUP_NORM", (1, 320, 64, 64), 32, 1e-6)
    yield _of_one("SOFT_MAX", (1, VOCABULARY))
    yield _of_one("SOFT_MAX", (512, 128))

    def attending(g: ggml.Graph, x: ggml.Pointer, mask: ggml.Pointer, sinks: ggml.Pointer) -> ggml.Pointer:
        result = g.soft_max_ext(x, mask, 0.125, 8.0)
        ggml.call("soft_max_add_sinks", result, sinks)
        return result

    for tokens in (1, 64):
        yield Case(
            "SOFT_MAX",
            f"24 x {tokens} x 2048, f16 mask, ALiBi, sinks",
            lambda tokens=tokens: [random(24, tokens, 2048), random(tokens, 2048, dtype="f16"), random(24)],
            lambda x, mask, sinks: gg.soft_max(x, mask, 0.125, 8.0, sinks),
            attending,
        )


def cases() -> Iterator[Case]:
    for family in (_sums, _order, _norms):
        yield from family()
