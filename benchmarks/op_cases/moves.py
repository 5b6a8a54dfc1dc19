"""Ops that move elements. A view costs nothing on either side, so it is timed with the copy that reads it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ggjit as gg
from op_cases import Case, random, uniform

Function = Callable[..., Any]


def _case(op: str, what: str, ours: Function, theirs: Function, *shapes: Any, **options: Any) -> Case:
    """Each of `shapes` is a shape of f32, or a shape followed by a type, or a function that makes the input."""

    def make(shape: Any) -> gg.Tensor:
        if callable(shape):
            return shape()
        return random(*shape[:-1], dtype=shape[-1]) if isinstance(shape[-1], str) else random(*shape)

    return Case(op, what, lambda: list(map(make, shapes)), ours, theirs, **options)


def _backwards(result: gg.Tensor, gradient: gg.Tensor) -> gg.Tensor:
    """The op's own rule for its first operand, which is all that ggml's backward op does."""
    return result._origin.parents[0][1](gradient)


def _copies() -> Iterator[Case]:
    rows, heads = (256, 4096), (256, 32, 128)
    yield _case("DUP", "f32 256 x 4096", gg.dup, lambda g, x: g.dup(x), rows)
    yield _case(
        "RESHAPE",
        "f32 256 x 4096 to heads",
        lambda x: gg.dup(x.reshape(heads)),
        lambda g, x: g.dup(g.reshape_3d(x, *heads[::-1])),
        rows,
    )
    yield _case(
        "VIEW",
        "f32 256 x 4096, half of each row",
        lambda x: gg.cont(gg.view(x, (256, 2048), (4096, 1), 1024)),
        lambda g, x: g.cont(g.view_2d(x, 2048, 256, 4 * 4096, 4 * 1024)),
        rows,
    )
    yield _case(
        "PERMUTE",
        "f32 256 x 32 x 128, heads first",
        lambda x: gg.cont(x.permute(1, 0, 2)),
        lambda g, x: g.cont(g.permute(x, 0, 2, 1, 3)),
        heads,
    )
    for op, dtype in (("TRANSPOSE", "f32"), ("CONT", "f16")):
        yield _case(
            op,
            f"{dtype} 1024 x 1024, transposed",
            lambda x: gg.cont(x.T),
            lambda g, x: g.cont(g.transpose(x)),
            (1024, 1024, dtype),
        )
    yield _case(
        "CONT",
        "f32 8192 x 4, 3 of each row",
        lambda x: gg.cont(x[:, 1:]),
        lambda g, x: g.cont(g.view_2d(x, 3, 8192, 16, 4)),
        (8192, 4),
    )
    for source, target in (("f32", "f16"), ("f16", "f32"), ("f32", "q8_0"), ("q4_0", "f32")):
        yield _case(
            "CPY",
            f"{source} to {target} 256 x 4096",
            gg.cpy,
            lambda g, a, b: g.cpy(a, b),
            (*rows, source),
            (*rows, target),
            tolerance=1e-3,
        )
    for name in ("set", "acc"):
        yield _case(
            name.upper(),
            "f32 128 x 2048 in 256 x 4096",
            lambda a, b, name=name: getattr(gg, name)(a, b, offset=(3, 64)),
            lambda g, a, b, name=name: getattr(g, name)(a, b, 4 << 12, 4 << 20, 4 << 20, 4 * (3 * 4096 + 64)),
            rows,
            (128, 2048),
        )
    yield _case("REPEAT", "f32 4096 to 256 x 4096", gg.repeat, lambda g, x, like: g.repeat(x, like), (4096,), rows)
    yield _case(
        "REPEAT_4D",
        "f32 256 x 8 x 1 x 128, 4 times",
        lambda x: gg.repeat_4d(x, 128, 4, 8, 256),
        lambda g, x: g.repeat_4d(x, 128, 4, 8, 256),
        (256, 8, 1, 128),
    )
    yield _case(
        "REPEAT_BACK",
        "f32 256 x 4096 to 4096",
        lambda dy, x: _backwards(gg.repeat(x, dy), dy),
        lambda g, dy, x: g.repeat_back(dy, x),
        rows,
        (4096,),
    )
    for axis, first, second in ((0, (128, 4096), (128, 4096)), (1, (8192, 128), (8192, 64)), (1, (8192, 3), (8192, 1))):
        yield _case(
            "CONCAT",
            f"f32 {first} and {second}",
            lambda *xs, axis=axis: gg.concat(xs, axis),
            lambda g, a, b, axis=axis: g.concat(a, b, 1 - axis),
            first,
            second,
        )


def _frames() -> Iterator[Case]:
    image = (128, 64, 64)
    for circular, name in ((False, "pad_ext"), (True, "pad_ext_circular")):
        yield _case(
            "PAD",
            f"f32 128 x 64 x 64 by 1{', circular' * circular}",
            lambda x, circular=circular: gg.pad(x, [(1, 1), (1, 1)], circular),
            lambda g, x, name=name: getattr(g, name)(x, 1, 1, 1, 1, 0, 0, 0, 0),
            image,
        )
    yield _case(
        "PAD_REFLECT_1D",
        "f32 128 x 3000 by 200",
        lambda x: gg.pad_reflect_1d(x, 200, 100),
        lambda g, x: g.pad_reflect_1d(x, 200, 100),
        (128, 3000),
    )
    yield _case(
        "ROLL",
        "f32 64 x 64 x 192",
        lambda x: gg.roll(x, (-3, 2, 5)),
        lambda g, x: g.roll(x, 5, 2, -3, 0),
        (64, 64, 192),
    )
    yield _case(
        "WIN_PART",
        "f32 64 x 64 x 768 by 14",
        lambda x: gg.win_part(x, 14),
        lambda g, x: g.win_part(x, 14),
        (64, 64, 768),
    )
    yield _case(
        "WIN_UNPART",
        "f32 64 x 60 x 768 by 14",
        lambda x: gg.win_unpart(x, 60, 64, 14),
        lambda g, x: g.win_unpart(x, 60, 64, 14),
        (25, 14, 14, 768),
    )
    yield _case("DIAG", "f32 128 x 1 x 64", gg.diag, lambda g, x: g.diag(x), (128, 1, 64))
    yield _case("TRI", "f32 128 x 64 x 64", lambda x: gg.tri(x, "lower"), lambda g, x: g.tri(x, 3), image)
    yield _case("FILL", "f32 256 x 4096", lambda x: gg.fill(x, 1.5), lambda g, x: g.fill(x, 1.5), (256, 4096))
    yield _case("ARANGE", "f32 65536", lambda: gg.arange(1, 32769, 0.5), lambda g: g.arange(1.0, 32769.0, 0.5))


def _tables() -> Iterator[Case]:
    def ids(count: int) -> Function:
        return lambda: uniform(count, highest=2048, dtype="i32")

    def slots(count: int) -> Function:
        return lambda: gg.tensor(np.arange(count) * 7 % 2048, "i64")

    for dtype, count in (
        ("f32", 256),
        ("f16", 256),
        ("q8_0", 256),
        ("q4_0", 256),
        ("q4_k", 256),
        ("q6_k", 256),
        ("q4_k", 1),
    ):
        yield _case(
            "GET_ROWS",
            f"{dtype} 2048 x 4096, {count} ids",
            gg.get_rows,
            lambda g, *xs: g.get_rows(*xs),
            (2048, 4096, dtype),
            ids(count),
        )
    yield _case(
        "GET_ROWS_BACK",
        "f32 2048 x 1024, 512 ids",
        lambda dy, ids, table: _backwards(gg.get_rows(table, ids), dy),
        lambda g, *xs: g.get_rows_back(*xs),
        (512, 1024),
        ids(512),
        (2048, 1024),
    )
    for dtype, count in (("f16", 1), ("f16", 256), ("q8_0", 1), ("q8_0", 256), ("q4_0", 256)):
        yield _case(
            "SET_ROWS",
            f"{dtype} 2048 x 1024, {count} rows",
            gg.set_rows,
            lambda g, *xs: g.set_rows(*xs),
            (2048, 1024, dtype),
            (count, 1024),
            slots(count),
            donate=(0,),
            tolerance=1e-3,
        )


def cases() -> Iterator[Case]:
    for family in (_copies, _frames, _tables):
        yield from family()
