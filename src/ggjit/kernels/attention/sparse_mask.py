"""Copies the picked cells of a mask, for sparse attention."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ggjit import lang
from ggjit.kernels.core.grid import per_thread
from ggjit.kernels.core.operands import LOWEST, Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import Value


@contextmanager
def _within(number: Value, limit: Value) -> Iterator[Value]:
    at = lang.saturate(number, lang.capabilities().index)
    with lang.when((at >= 0) & (at < limit)):
        yield at


def keep_cells(output: Source, *sources: Source, names: tuple[str, ...]) -> None:
    """`sources` are "mask" and "picks", and may be "score" and "blocks", in the order of `names`."""
    target, given = View(output, writable=True), dict(zip(names, map(Operand, sources), strict=True))
    mask, picks, score, blocks = given["mask"], given["picks"], given.get("score"), given.get("blocks")
    limit = blocks.shape[0] if blocks else score.shape[-1] if score else mask.shape[-1]
    with per_thread(picks.shape[:-1]) as outer:  # a row has one thread, because a cell may be picked twice
        cells = mask.row([at % size for at, size in zip(outer, mask.shape, strict=False)])

        def keep(number: Value) -> None:
            with _within(number, cells.size) as cell:
                target.store_bits((*outer, cell), cells.bits(cell))

        with lang.loop(picks.shape[-1]) as column, _within(picks[(*outer, column)], limit) as pick:
            its = score.row(outer).f32(pick) if score else None
            with nullcontext() if its is None else lang.when((its >= LOWEST) & ~lang.is_nan(its)):
                if blocks:
                    with lang.loop(blocks.shape[1]) as member:
                        keep(blocks[pick, member])
                else:
                    keep(pick)
