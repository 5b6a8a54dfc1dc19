"""DeepSeek-V4's attention: over a window of recent tokens, and over entries that each compress a group of tokens.

An entry is both key and value, for every head. A cache of them is (pages, entries in a page, D), and an entry lies in
the page of its group's last token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggjit import dtypes, lang
from ggjit.graph import Read, Schedule
from ggjit.kernels.attention import indexer, paged
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.attention.scoring import FLOOR
from ggjit.kernels.core.operands import Operand, checked
from ggjit.lang import F32, I32, Value
from ggjit.ops.copies import cont
from ggjit.ops.core.define import broadcast_to, elementwise, from_indices, index_map, overwrite
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.latent_attention import partial_results, splits_for
from ggjit.ops.paged_attention import NO_WINDOW, Paging, Picks


def entries_write(cache: Tensor, entries: Tensor, where: Paging, ratio: int) -> Tensor:
    """The cache with those of (T, D) entries stored whose tokens end a group of `ratio`."""
    op = Schedule("entries_write", indexer.write, (("ratio", ratio),), in_place=True)
    return overwrite(op, cont(cache).permute(0, 2, 1), [(entries, Read.ROW)], where.indices(entries.shape[0]))


def pool_groups(recent: Tensor, biases: Tensor, where: Paging, size: int) -> Tensor:
    """(T, size): for a token that ends a group, the mean of the group's values, weighted by a softmax of their gates.

    `recent` is a latent cache of each token's values and gates, and (ratio, W) `biases` are added to the gates. If W is
    twice `size`, a group takes the second half of its own tokens' and the first half of the previous group's.
    """
    ratio, width = biases.shape

    def element(at: Sequence[Value], recent: Operand, biases: Operand, *places: Operand) -> Value:
        (token, d), (positions, sequences, table) = at, places
        end = checked(positions[token], table.shape[1] * PAGE) + 1
        sequence, first = checked(sequences[token], table.shape[0]), lang.maximum(end - ratio * (width // size), 0)
        total, weight, peak = (lang.Var(lang.const(each, F32.vector(d.lanes))) for each in (0.0, 0.0, FLOOR))
        with lang.loop(first, lang.select((end % ratio).eq(0), end, 0)) as position:
            row = recent.row((checked(table[sequence, position // PAGE], recent.shape[0]), position % PAGE))
            column = d + lang.select(position < end - ratio, lang.index(0), width - size)
            gate = row.f32(column + width) + biases[position % ratio, column].cast(F32)
            highest = lang.maximum(peak.value, gate)
            shrink, share, peak.value = lang.exp(peak.value - highest), lang.exp(gate - highest), highest
            total.value = total.value * shrink + row.f32(column) * share
            weight.value = weight.value * shrink + share
        return total.value / lang.maximum(1.0, weight.value)  # the largest gate has a share of 1

    tokens = where.positions.shape[0]
    return index_map("pool_groups", element, (tokens, size), dtypes.F32, recent, biases, indices=where.indices(tokens))


def window_picks(positions: Tensor, window: int) -> Picks:
    def element(at: Sequence[Value], positions: Operand) -> Value:
        return lang.maximum(positions[at[0]] - (window - 1), 0) + at[1].cast(I32)

    listed = index_map("window", element, (positions.shape[0], window), dtypes.I32, indices=[positions])
    return Picks(listed, elementwise("last_pick", lambda at: lang.minimum(at, window - 1), dtypes.I32, positions))


def every_entry(positions: Tensor, count: int) -> Tensor:
    """(T, count) picks that leave out nothing."""
    numbers = from_indices("arange", lambda at: at[0].cast(I32), (count,), dtypes.I32, positions._ref.node.device)
    return broadcast_to(numbers, (positions.shape[0], count))


def compressed_attention(
    q: Tensor,
    sinks: Tensor,
    scale: float,
    recent: tuple[Tensor, Paging, Picks],
    compressed: tuple[Tensor, Paging, Tensor, int] | None,
) -> Tensor:
    """(T, H, D) -> (T, H, D), by one softmax over both caches and the (H,) sinks.

    `compressed` is a cache, its paging, (T, k) picks as `indexer_top_k` gives them, and the tokens in a group.
    """
    size, (cache, where, window) = q.shape[2], recent
    partials = [partial_results([q], cache, where, scale, paged.Heads(size, 1, rope=0, picked=1), window)]
    lasts = [window.last]
    if compressed:
        cache, where, listed, ratio = compressed
        most, heads = listed.shape[1], paged.Heads(size, splits_for(q), rope=0, picked=ratio)
        last = elementwise(
            "last_entry", lambda at: lang.minimum((at + 1) // ratio, most) - 1, dtypes.I32, where.positions
        )
        # A token before the end of the first group reads an entry that is not written, and the merge leaves that out.
        picks = Picks(listed, elementwise("last_pick", lambda at: lang.maximum(at, 0), dtypes.I32, last))
        partials, lasts = [*partials, partial_results([q], cache, where, scale, heads, picks)], [*lasts, last]
    count = len(partials)

    def merge(at: Sequence[Value], sinks: Operand, *rest: Any) -> Value:
        parts = [(rest[n], [rest[count + n]]) for n in range(count)]
        return paged.merge((at[0], at[1] * size + at[2]), parts, sinks, rest[-1], size)

    return index_map("merge", merge, q.shape, dtypes.F32, sinks, *partials, indices=lasts, scalars=[NO_WINDOW])
