"""Caches of 8 or 4 bits a number: their layout, and the kernels that write them.

A token's dimensions are cut into blocks. Each block is rotated by a Hadamard matrix, which spreads an outlier over all
of it, and stored as signed codes with one f16 scale. Queries are rotated likewise, so scores do not change, and
attention's result is rotated back.

A page's keys, values or latents are first the codes, in the order that paged_cache.py gives floats, and then the scales
as (blocks, PAGE). Eight 4-bit codes of one token, for adjacent dimensions, share a word.

Most of a key is the same from token to token, and would use up the 4 bits. So the first key of a page is its anchor,
and each later block stores what is left after subtracting a share of the anchor's. The share, in twelfths, replaces
the last 4 bits of the scale. docs/architecture.md gives what each of these steps gains.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ggjit import lang
from ggjit.dtypes import F16
from ggjit.dtypes.encoding import Run, reciprocal, rounded_codes
from ggjit.kernels.attention.paged_cache import KEY, PAGE, VALUE, Pages, storable
from ggjit.kernels.core.grid import gather, is_gpu, row_slices
from ggjit.kernels.core.operands import Column, Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, I32, U32, Index, Value

BLOCKS = (32, 16, 8)  # dimensions that share a scale: the largest that divides a head's
NIBBLES = 8  # in a word
SHARES = 12  # in a whole anchor; 4 bits then reach a quarter more


@dataclass(frozen=True)
class Coding:
    bits: int
    block: int

    @property
    def nbytes(self) -> int:
        """Of one block of every token of a page."""
        return PAGE * (self.block * self.bits // 8 + 2)


def rotated(row: Column, first: Value, size: int) -> Run:
    """A block of a row times the normalized Hadamard matrix, which is its own inverse."""
    x = Run(gather(row, first, size), size)
    if is_gpu():
        with lang.rolled(size.bit_length() - 1) as stage, lang.rolled(size // 2) as pair:
            apart = lang.index(1) << stage
            low = pair * 2 - (pair & apart - 1)
            a, b = x[low], x[low + apart]
            x[low], x[low + apart] = a + b, a - b
    else:
        every = x[lang.ramp(0, size)]
        for bit in (1 << stage for stage in range(size.bit_length() - 1)):
            signs = lang.const([-1.0 if at & bit else 1.0 for at in range(size)], F32)
            every = lang.fma(every, signs, lang.shuffle(every, [at ^ bit for at in range(size)]))
        x[lang.ramp(0, size)] = every
    return x.fill(lambda at: x[at] * size**-0.5)


def rotate(output: Source, source: Source, *, block: int) -> None:
    """Rotates each block of each row."""
    out, x = View(output, writable=True), Operand(source)
    with row_slices((*x.shape[:-1], x.shape[-1] // block), x.reduces, run=1024 // block) as mine:
        row = x.row(mine.outer)
        with mine.loop() as number:
            result, start = rotated(row.f32, number * block, block), number * block
            lanes = 1 if is_gpu() else block
            with lang.rolled(0, block, lanes) as at:
                out[*mine.outer, lang.ramp(start + at, lanes)] = result[lang.ramp(at, lanes)]


class CodedPage:
    """The keys or the values of one head in one page, or a page of latents. A slot or a dimension may be a vector."""

    def __init__(self, view: View, at: tuple[Index, ...], coding: Coding, size: Index, transposed: bool) -> None:
        self._buffer, self._start = view.buffer, view.place((*at, 0, 0)) * view.dtype.size
        self._coding, self._size, self._transposed = coding, lang.index(size), transposed
        self.anchored = transposed and coding.bits == 4

    def _code_at(self, slot: Index, d: Index) -> Value:
        codes, width = (NIBBLES, 4) if self._coding.bits == 4 else (1, 1)
        slot, unit = lang.index(slot), lang.index(d) // codes
        number = unit * PAGE + slot if self._transposed else slot * (self._size // codes) + unit
        return number * width + self._start

    def _scale_at(self, slot: Index, d: Value) -> Value:
        scales = self._start + self._size * (PAGE * self._coding.bits // 8)
        return (d // self._coding.block * PAGE + slot) * 2 + scales

    def code(self, slot: Index, d: Value) -> Value:
        """In f32."""
        if self._coding.bits == 8:
            return self._buffer.load(I32, self._code_at(slot, d), 1).cast(F32)
        if d.spread and d.lanes > NIBBLES:  # a word at a time, since x86 broadcasts one straight from memory
            base, steps = d.spread
            words = (lang.spread(base, steps[at : at + NIBBLES]) for at in range(0, d.lanes, NIBBLES))
            return lang.pack([self.code(slot, each) for each in words])
        word = self._buffer.load(I32, self._code_at(slot, d))
        return (word << d % NIBBLES * 4 >> 28).cast(F32)  # the first dimension has the highest bits

    def scale(self, slot: Index, d: Value) -> Value:
        bits = self._buffer.load(U32, self._scale_at(slot, d), 2)
        return lang.from_half(bits & 0xFFF0 if self.anchored else bits)

    def share(self, slot: Index, d: Value) -> Value:
        return (self._buffer.load(U32, self._scale_at(slot, d), 2) & 15).bitcast(I32).cast(F32) * (1 / SHARES)

    def decoder(self, slot: Index, block: Value) -> Column:
        """The numbers of the block that has this dimension, still rotated."""
        scale = self.scale(slot, block)
        if not self.anchored:
            return lambda d: self.code(slot, d) * scale
        share = self.share(slot, block) * self.scale(0, block)
        return lambda d: lang.fma(self.code(0, d), share, self.code(slot, d) * scale)

    def prefetch(self, part: Value) -> None:
        """Hints at one of as many equal parts as there are dimensions."""
        self._buffer.prefetch(self._start + part * (self._coding.nbytes // self._coding.block))

    def store(self, slot: Value, first: Value, x: Run, after_anchor: bool = False) -> None:
        """Stores a rotated block, whose first dimension is `first`."""
        if self._coding.bits == 8:
            self._store_bytes(slot, first, x)
        else:
            self._store_nibbles(slot, first, x, self._subtract_anchor(first, x) if after_anchor else 0)

    def _store_bytes(self, slot: Value, first: Value, x: Run) -> None:
        """Rounds as Q8_0 does."""
        scale, lanes = storable(x.magnitude(), F16) / 127.0, min(lang.capabilities().lanes, x.size)
        codes = rounded_codes(x, scale)
        self._buffer.store(self._scale_at(slot, first), lang.to_half(scale), 2)
        with lang.rolled(0, x.size, lanes) as at:
            some = lang.ramp(at, lanes)
            self._buffer.store(self._code_at(slot, some + first), codes[some], 1)

    def _subtract_anchor(self, first: Value, x: Run) -> Value:
        """Takes the share of the anchor that leaves least, and returns it."""
        scale = self.scale(0, first)
        anchor = Run.empty(x.size).fill(lambda at: self.code(0, at + first) * scale)
        best = _dot(x, anchor) * reciprocal(_dot(anchor, anchor))
        share = lang.clamp(lang.rint(best * SHARES), 0.0, 15.0)
        x.fill(lambda at: x[at] - anchor[at] * (share * (1 / SHARES)))
        return share.cast(I32).bitcast(U32) & 15

    def _store_nibbles(self, slot: Value, first: Value, x: Run, share: Index) -> None:
        """The codes are Q4_0's. The scale leaves an error at right angles to the block, so that no score shrinks."""
        inverse = reciprocal(x.extreme() / -8.0)
        codes = Run.empty(x.size).fill(lambda at: lang.clamp(lang.rint(x[at] * inverse), -8.0, 7.0))
        half = lang.to_half(storable(_dot(x, x) * reciprocal(_dot(x, codes)) * 8.0, F16) / 8.0)
        if self.anchored:  # a GPU's NaN may be 0x7FFF, which rounding up would carry into a zero
            half = lang.select((half & 0x7FFF) > 0x7C00, 0x7E00, half + 8 & 0xFFF0) | share
        self._buffer.store(self._scale_at(slot, first), half, 2)
        with lang.rolled(0, x.size, NIBBLES) as at:
            nibbles = codes[lang.ramp(at, NIBBLES)].cast(I32) & 15
            word = lang.across_lanes(nibbles << lang.const(range(28, -1, -4), I32), lambda a, b: a | b)
            self._buffer.store(self._code_at(slot, first + at), word)


def _dot(a: Run, b: Run) -> Value:
    return Run.empty(a.size).fill(lambda at: a[at] * b[at]).sum()


def write(output: Source, *sources: Source, coding: Coding, after_anchors: bool) -> None:
    """Stores (T, kv_heads, D) keys and values. Keys that need an anchor wait for a second launch, without values."""
    cache, parts, block = View(output, writable=True), [Operand(each) for each in sources[:-3]], coding.block
    tokens, heads, size = parts[0].shape
    with row_slices((tokens, heads, size // block), any(part.reduces for part in parts)) as mine:
        token, head = mine.outer
        pages = Pages(token, cache.shape[0], *sources[-3:])
        (page, good), slot = pages.own(), pages.position % PAGE
        for half, row in zip((KEY, VALUE), [part.row(mine.outer) for part in parts], strict=False):
            target = CodedPage(cache, (page, head, half), coding, size, half == KEY)
            due = (slot > 0 if after_anchors else slot.eq(0)) & good if target.anchored else good
            with lang.when(due), mine.loop() as number:
                target.store(slot, number * block, rotated(row.f32, number * block, block), after_anchors)


def write_latents(output: Source, latents: Source, keys: Source, *batch: Source, coding: Coding) -> None:
    """Stores (T, rank) latents and (T, rope) keys side by side."""
    cache, parts, block = View(output, writable=True), (Operand(latents), Operand(keys)), coding.block
    with row_slices((parts[0].shape[0], cache.shape[1]), whole_rows=True) as mine:
        pages = Pages(mine.outer[0], cache.shape[0], *batch)
        (page, good), slot = pages.own(), pages.position % PAGE
        rows = [part.row(mine.outer) for part in parts]
        target = CodedPage(cache, (page,), coding, cache.shape[1] * block, transposed=False)
        for row, start in zip(rows, (lang.index(0), rows[0].size), strict=True):
            with lang.when(good), replace(mine, stop=row.size // block).loop() as number:
                target.store(slot, number * block + start, rotated(row.f32, number * block, block))
