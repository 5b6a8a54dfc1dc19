"""Finds each row's top logits on the device, so that a sampler seldom has to fetch a whole row."""

import math
from collections.abc import Callable
from functools import partial

from ggjit import dtypes, lang, ops
from ggjit.backends import Device
from ggjit.graph import Node, dim, placeholder, trace_program
from ggjit.ops.core.define import elementwise
from ggjit.ops.core.tensor import of_node
from ggjit.ops.sorting import top_k
from ggjit.runtime.executor import Ranker, Rows
from ggjit.sampling.filters import Logits
from ggjit.sampling.sampler import SHORTLIST, Sampler, Shortlist

FEWEST_ROWS = 16  # that a program is planned for; its temporaries take about twice the bytes of that many rows

Source = Callable[[int, Sampler], Logits | Shortlist]


class _TopK:
    """(rows, columns) -> (rows, 2, k): each row's top ids, which f32 holds exactly, and their logits."""

    def __init__(self, device: Device, rows: int, columns: int) -> None:
        self.most, self.k = max(FEWEST_ROWS, 1 << (rows - 1).bit_length()), min(SHORTLIST, columns)
        self._count = count = dim("ranked_rows", self.most)
        argument = placeholder(Node(device, dtypes.F32, (count, columns)))
        logits = of_node(argument)
        # A NaN would sort last, but the sampler must see it.
        ranked = elementwise("nan_first", lambda x: lang.select(lang.is_nan(x), math.inf, x), dtypes.F32, logits)
        ids = top_k(ranked, self.k)
        chosen = ops.get_rows(logits.reshape(count, columns, 1), ids).reshape(count, self.k)
        both = ops.concat([ids.astype(dtypes.F32), chosen], axis=1)
        self._program = trace_program([argument], [both._ref.node], donated=[])
        self._result = device.allocate(8 * self.most * self.k)

    def __call__(self, rows: Rows, threads: int | None) -> memoryview:
        self._program.run([rows.buffer], {self._count.symbols[0]: rows.count}, threads, into=[self._result])
        return rows.device.floats(self._result, 0, 2 * rows.count * self.k)


class Candidates:
    """Belongs to one executor, and is not thread-safe."""

    def __init__(self, threads: int | None = None) -> None:
        self._top_k: _TopK | None = None
        self._threads = threads

    def prepare(self, device: Device, rows: int, columns: int) -> _TopK:
        if self._top_k is None or self._top_k.most < rows:
            self._top_k = _TopK(device, rows, columns)
        return self._top_k

    def ranker(self, device: Device, rows: int, columns: int) -> Ranker:
        return partial(self.prepare(device, rows, columns), threads=self._threads)

    def of(self, rows: Rows) -> Source:
        """Returns a function that gives a sampler its row. The results are valid until the next batch."""
        ranked = rows.ranked  # all rows at once, if any sampler can use it

        def given(row: int, sampler: Sampler) -> Logits | Shortlist:
            nonlocal ranked
            if sampler.needs_whole_row:
                return rows[row]
            program = self.prepare(rows.device, rows.count, rows.columns)
            if ranked is None:
                ranked = program(rows, self._threads)
            count = program.k
            both = ranked[2 * row * count : 2 * (row + 1) * count].tolist()
            return Shortlist(list(map(int, both[:count])), list(both[count:]), partial(rows.__getitem__, row))

        return given
