"""How a pass's logits reach the samplers: as each row's likeliest tokens, which the device finds."""

import math
from collections.abc import Callable
from functools import partial

from ggjit import dtypes, lang, ops
from ggjit.backends import Device
from ggjit.graph import Node, dim, placeholder, trace_program
from ggjit.ops.core.define import elementwise
from ggjit.ops.core.tensor import of_node
from ggjit.ops.sorting import top_k
from ggjit.runtime.executor import Rows
from ggjit.sampling.filters import Logits
from ggjit.sampling.sampler import LEADERS, Sampler, Shortlist

FEWEST_ROWS = 16  # that a program is planned for; its temporaries take about twice the bytes of that many rows

Source = Callable[[int, Sampler], Logits | Shortlist]


class _Ranking:
    """(rows, columns) -> (rows, 2, leaders): the ids that lead each row, which f32 holds exactly, and their logits."""

    def __init__(self, device: Device, rows: int, columns: int) -> None:
        self.most, self.leaders = max(FEWEST_ROWS, 1 << (rows - 1).bit_length()), min(LEADERS, columns)
        self._count = count = dim("ranked_rows", self.most)
        argument = placeholder(Node(device, dtypes.F32, (count, columns)))
        logits = of_node(argument)
        # A NaN would come last, and the sampler must hear of it.
        ranked = elementwise("nan_first", lambda x: lang.select(lang.is_nan(x), math.inf, x), dtypes.F32, logits)
        ids = top_k(ranked, self.leaders)
        chosen = ops.get_rows(logits.reshape(count, columns, 1), ids).reshape(count, self.leaders)
        both = ops.concat([ids.astype(dtypes.F32), chosen], axis=1)
        self._program = trace_program([argument], [both._ref.node], donated=[])
        self._result = device.allocate(8 * self.most * self.leaders)

    def __call__(self, rows: Rows, threads: int | None) -> memoryview:
        self._program.run([rows.buffer], {self._count.symbols[0]: rows.count}, threads, into=[self._result])
        return rows.device.floats(self._result, 0, 2 * rows.count * self.leaders)


class Candidates:
    """For one model's passes, and not for two threads at once."""

    def __init__(self, threads: int | None = None) -> None:
        self._ranking: _Ranking | None = None
        self._threads = threads

    def prepare(self, device: Device, rows: int, columns: int) -> _Ranking:
        if self._ranking is None or self._ranking.most < rows:
            self._ranking = _Ranking(device, rows, columns)
        return self._ranking

    def of(self, rows: Rows) -> Source:
        """The function that gives a sampler its row. What it gives holds until the next pass."""
        ranked = None  # all rows at once, if any sampler can use it

        def given(row: int, sampler: Sampler) -> Logits | Shortlist:
            nonlocal ranked
            if sampler.needs_whole_row:
                return rows[row]
            ranking = self.prepare(rows.device, rows.count, rows.columns)
            if ranked is None:
                ranked = ranking(rows, self._threads)
            count = ranking.leaders
            both = ranked[2 * row * count : 2 * (row + 1) * count].tolist()
            return Shortlist(list(map(int, both[:count])), list(both[count:]), partial(rows.__getitem__, row))

        return given
