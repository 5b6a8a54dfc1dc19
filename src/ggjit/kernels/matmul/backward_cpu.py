"""A matmul's gradient by its input, (T, M) times repacked quantized weights (M, K), in int8 on a CPU.

The sum runs down the weights' rows, each of which has scales of its own, so the stored codes cannot be summed as they
are. A task decodes a tile of RUN rows, rounds it again to int8 with a scale for each column, and multiplies it by
every token. The decoder's lanes are rows, which leaves each column's bytes side by side, ready to be broadcast. So the
product's lanes are tokens, and only the gradient and the result are transposed, once each.
"""

from __future__ import annotations

import operator

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.blocks import Block
from ggjit.kernels.core.grid import task_at
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK
from ggjit.kernels.matmul.packed_cpu import CACHE_LINE, JoinedBlock
from ggjit.kernels.matmul.vec_dot import QUADS
from ggjit.lang import F32, I32, U32, Capabilities, Value

RUN = 128  # rows that share a scale: the floats' work is then a sixteenth of the integers', and each side errs by 1%
SCALE, START, WORDS = range(RUN // 4, RUN // 4 + 3)  # a token's run is its codes, its scale, and a sum to start from
COLUMNS, TOKENS = 64, 1024  # of a task, whose sums take 256 KiB
LEAST_SCALE = 1e-18  # keeps the product of two scales from being subnormal, which is slow
ROUNDER = 3.0 * (1 << 22)  # adding it leaves the nearest integer in a float's low bits


def panel_size(caps: Capabilities) -> int:
    """The tokens whose words lie side by side: two vectors."""
    return 2 * caps.lanes


def _weight_bias() -> int:
    """VNNI wants codes unsigned. pmaddubsw could take only 7 bits so, which would nearly double the error."""
    return 128 if lang.has("dot_u8") else 0


def _rounded(vectors: list[Value], bias: int = 0) -> tuple[list[Value], Value]:
    """Integers whose low bytes are the codes, and their scale. Comparing bits lets a NaN reach the result."""
    peak, *others = (abs(each).bitcast(I32) for each in vectors)
    for each in others:
        peak = lang.maximum(peak, each)
    scale = lang.fma(lang.across_lanes(peak, lang.maximum).bitcast(F32), 1 / 127, LEAST_SCALE)
    return [lang.fma(each, 1.0 / scale, ROUNDER + bias).bitcast(I32) for each in vectors], scale


def quantize(output: Source, source: Source) -> None:
    """(T, M) to (runs, panels, WORDS, panel) of i32. Rows past the end are zeros, and tokens repeat the last."""
    out, g, lanes = View(output, writable=True), Operand(source), lang.capabilities().lanes
    (tokens, rows), panel = g.shape, panel_size(lang.capabilities())
    number, run = task_at((lang.ceil_div(tokens, panel), lang.ceil_div(rows, RUN)))
    values, words, count = lang.array(F32, RUN), lang.array(I32, panel * WORDS), lang.minimum(rows - run * RUN, RUN)
    values[lang.ramp(0, RUN)] = lang.const(0.0, F32)
    with lang.loop(panel) as token:
        row = g.row([lang.minimum(number * panel + token, tokens - 1)]).part(run * RUN, count)
        lang.strips(0, count, lanes, row.f32, values.__setitem__)
        codes, scale = _rounded([values[lang.ramp(at, lanes)] for at in range(0, RUN, lanes)])
        for at, each in enumerate(codes):
            words.buffer.store(token * WORDS * 4 + at * lanes, each, 1)
        words[token * WORDS + SCALE] = scale.bitcast(I32)
        total = lang.across_lanes(sum(codes[1:], codes[0]), operator.add) << 16 >> 16  # without ROUNDER's bits
        words[token * WORDS + START] = total * -_weight_bias()
    with lang.loop(WORDS) as word, lang.loop(0, panel, 4) as token:
        four = lang.pack([words[(token + n) * WORDS + word] for n in range(4)])
        out.buffer.store((_panel_start(tokens, run, number) + word * panel + token) * 4, four)


def _panel_start(tokens: Value, run: Value, number: Value) -> Value:
    panel = panel_size(lang.capabilities())
    return (run * lang.ceil_div(tokens, panel) + number) * (WORDS * panel)


def _round_tile(w: View, run: Value, chunk: Value, codes: lang.Array, scales: lang.Array, at: Value) -> None:
    """Rounds one chunk of a run's rows, as the columns of `codes` from `at` on."""
    format, layout, lanes = w.dtype, w.source.layout, lang.capabilities().lanes
    assert isinstance(format, BlockFormat)
    assert layout is not None
    values, (rows, _), chunks = lang.array(F32, CHUNK * RUN), w.shape, format.block // CHUNK
    size, part = format.size * layout.rows, chunk % chunks

    def stored(row: Value) -> dtypes.StoredBlock:
        group = lang.minimum(row, rows - 1) // layout.rows
        return dtypes.interleaved_block(w.buffer, format, layout, group, lang.ramp(0, layout.rows), chunk // chunks)

    with lang.loop(0, RUN, lanes) as row:
        firsts = [run * RUN + row + offset for offset in range(0, lanes, layout.rows)]
        block: Block = JoinedBlock([stored(first) for first in firsts])
        # Rows are a stride apart that no processor follows. Each of a task's chunks fetches a share of the next run.
        share = -(-size * CHUNK // min(COLUMNS, format.block))
        for first in firsts:
            for line in range(0, share, CACHE_LINE):
                w.buffer.prefetch(stored(first + RUN).start + at % format.block // CHUNK * share + line)
        exists = lang.ramp(firsts[0], lanes).cast(I32) < rows.cast(I32)  # a last group's padding may hold anything
        for quad in range(QUADS):
            word, group = format.codes(block, part * QUADS + quad), (part * CHUNK + quad * 4) // format.group
            step, offset = format.step(block, group), format.offset(block, group)
            offset = step * float(-format.zero) + (0.0 if offset is None else offset)
            step, offset = (lang.select(exists, each, 0.0) for each in (step, offset))
            for n in range(4):
                code = lang.byte(word, n, format.lowest < 0).cast(F32)
                values[lang.ramp((quad * 4 + n) * RUN + row, lanes)] = lang.fma(code, step, offset)
    with lang.loop(CHUNK) as column:
        vectors = [values[lang.ramp(column * RUN + row, lanes)] for row in range(0, RUN, lanes)]
        rounded, scales[at + column] = _rounded(vectors, _weight_bias())
        for number, each in enumerate(rounded):
            codes.buffer.store((at + column) * RUN + number * lanes, each, 1)


def multiply(output: Source, weights: Source, gradient: Source) -> None:
    """(M, K) weights and what `quantize` made of (T, M), to (T, K)."""
    out, w, g, caps = View(output, writable=True), View(weights), View(gradient).buffer, lang.capabilities()
    (tokens, columns), lanes, panel = out.shape, caps.lanes, panel_size(caps)
    batch, strip = task_at((lang.ceil_div(tokens, TOKENS), lang.ceil_div(columns, COLUMNS)))
    count, width = lang.minimum(tokens - batch * TOKENS, TOKENS), lang.minimum(columns - strip * COLUMNS, COLUMNS)
    panels, together = lang.ceil_div(count, panel), caps.registers // 4  # columns in a tile: its sums take half
    bias = _weight_bias()
    codes, scales = lang.array(U32, COLUMNS * RUN // 4), lang.array(F32, COLUMNS)
    totals = lang.array(F32, TOKENS * COLUMNS)  # (panels, COLUMNS, panel)
    with lang.loop(0, panels * COLUMNS * panel, lanes) as at:
        totals[lang.ramp(at, lanes)] = lang.const(0.0, F32)

    def tile(start: Value, number: Value, column: Value) -> None:
        def word(number: Value | int, type: lang.Type) -> list[Value]:
            return [g.load(type.vector(lanes), (start + number * panel + half) * 4) for half in (0, lanes)]

        sums = [[lang.Var(each) for each in word(START, I32)] for _ in range(together)]
        with lang.loop(RUN // 4) as quad:
            halves = word(quad, U32)
            g.prefetch((start + (WORDS + quad) * panel + column // together % 2 * lanes) * 4)
            for n, pair in enumerate(sums):
                own = codes[(column + n) * (RUN // 4) + quad]
                for total, half in zip(pair, halves, strict=True):
                    total.value = lang.in_order(lang.dot([own], [half], bias - 127, bias + 127, total.value))
        for n, pair in enumerate(sums):
            for first, total, scale in zip((0, lanes), pair, word(SCALE, F32), strict=True):
                slot = lang.ramp((number * COLUMNS + column + n) * panel + first, lanes)
                totals[slot] = lang.fma(total.value.cast(F32), scale * scales[column + n], totals[slot])

    with lang.loop(lang.ceil_div(w.shape[0], RUN)) as run:
        with lang.loop(0, width, CHUNK) as at:
            _round_tile(w, run, (strip * COLUMNS + at) // CHUNK, codes, scales, at)
        with lang.loop(panels) as number, lang.loop(0, width, together) as column:
            tile(_panel_start(tokens, run, batch * (TOKENS // panel) + number), number, column)
    with lang.loop(count) as token, lang.loop(0, width, 4) as column:
        four = [totals[(token // panel * COLUMNS + column + n) * panel + token % panel] for n in range(4)]
        out[batch * TOKENS + token, lang.ramp(strip * COLUMNS + column, 4)] = lang.pack(four)
