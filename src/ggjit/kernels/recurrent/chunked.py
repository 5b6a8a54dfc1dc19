"""The chunked form of a recurrence with one decay a head, for prompts on a GPU: Mamba 2's SSD, and DeltaNet's WY.

Token t does S = decay[t] * S + outer(u[t], k[t]), where u[t] = v[t] + feedback[t] * (the old S @ k[t]). So with S as it
is before a chunk, and D(s, t) the product of the decays after token s up to token t:

    u[t] = v[t] + feedback[t] * (D(-1, t - 1) * S @ k[t] + Σ_{s < t} D(s, t - 1) * (k[s] @ k[t]) * u[s])
    output[t] = D(-1, t) * S @ q[t] + Σ_{s <= t} D(s, t) * (k[s] @ q[t]) * u[s]

Only the short sum for u is sequential, and threads wait for memory once a chunk. D is never a quotient or a difference
of logarithms, so a decay of 0 is exact.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.core.grid import WORKGROUP, task_at
from ggjit.kernels.recurrent.recurrence import UNROLLED, Heads, Runs, Update
from ggjit.lang import F32, Capabilities, Index, Value

QUAD = 4  # numbers in one load of shared memory


@dataclass(frozen=True)
class Chunked:
    """A workgroup has `rows` of one head's state in registers, each shared among a `team` of threads."""

    tokens: int
    rows: int
    team: int

    @staticmethod
    def fitting(caps: Capabilities, heads: Heads) -> Chunked | None:
        if not heads.rule.chunks or heads.keys % QUAD or caps.workgroup < 64:
            return None
        team = math.gcd(heads.keys // QUAD, 8)
        rows = math.gcd(heads.values, min(caps.workgroup, WORKGROUP) // team, 32)
        if heads.keys // team > UNROLLED or rows < 8:
            return None
        sums = 0 if caps.subgroup >= team else 2 * QUAD * rows * team  # what `across_threads` takes
        for tokens in (16, 8):
            if 4 * (tokens * (2 * (heads.keys + QUAD) + 3 * rows + tokens + 4) + sums) <= caps.shared_bytes:
                return Chunked(tokens, rows, team)
        return None

    def __call__(self, heads: Heads, shape: tuple[Index, Index], runs: Runs, wanted: Value) -> None:
        size, rows, team, probes = self.tokens, self.rows, self.team, heads.rule.probes
        sequence, head, part = task_at((*shape, heads.values // rows), rows * team, wanted)
        run, base, row, member = runs(sequence, head), part * rows, lang.thread() // team, lang.thread() % team
        stride = heads.keys + QUAD  # so that different tokens' keys lie in different banks
        qk = lang.array(F32, 2 * size * stride, "shared")  # the queries, and then the keys
        u, seen, known = (lang.array(F32, size * rows, "shared") for _ in range(3))  # the last two: S @ q and S @ k
        decays, feedbacks, so_far, to_end = (lang.array(F32, size, "shared") for _ in range(4))
        scores = lang.array(F32, size * size, "shared")  # [t, s] weighs u[s] in output[t], or if s > t, u[t] in u[s]
        mine = [lang.ramp(first * team + member * QUAD, QUAD) for first in range(0, heads.keys // team, QUAD)]
        state = [lang.Var(run.load((base + row, i))) for i in mine]

        def between(s: Value, t: Value) -> Value:
            factors = [lang.select((s < r) & (t >= r), decays[r], 1.0) for r in range(size)]
            return math.prod(factors[1:], start=factors[0])

        def stage(first: Value, count: Value) -> None:
            def update(t: Value) -> Update:  # past the end it repeats the last token, whose results are dropped
                return heads.rule.update(*run.rows(first + lang.minimum(t, count - 1)))

            with _shared_out(size, heads.keys // QUAD) as (t, quad):
                i = lang.ramp(quad * QUAD, QUAD)
                qk[t * stride + i], qk[(size + t) * stride + i] = update(t).keys(i)
            with _shared_out(size, rows) as (t, j):
                u[t * rows + j] = update(t).values(base + j, lang.const(0, F32))[0]
            with _shared_out(size, 1) as (t, _):
                each = update(t)
                assert each.decay is not None
                decays[t] = each.decay
                if each.feedback is not None:
                    feedbacks[t] = each.feedback

        def score(count: Value) -> None:
            with _shared_out(size, size) as (t, s), lang.when((lang.maximum(t, s) < count) & ((s <= t) | probes)):
                is_query, total = s <= t, lang.Var(lang.const(0, F32.vector(QUAD)))
                with lang.loop(0, heads.keys, QUAD) as first:
                    i = lang.ramp(first, QUAD)
                    own = qk[lang.select(is_query, t, size + t) * stride + i]
                    total.value = lang.fma(own, qk[(size + s) * stride + i], total.value)
                decay = between(lang.minimum(s, t), lang.select(is_query, t, s - 1))
                scores[t * size + s] = lang.across_lanes(total.value, operator.add) * decay
            with _shared_out(size, 1) as (t, _):
                so_far[t], to_end[t] = between(lang.index(-1), t), between(t, count - 1)

        def project(count: Value) -> None:
            with lang.loop(0, count, QUAD) as first:
                for target, offset in ((seen, 0), (known, size))[: 1 + probes]:
                    sums = []
                    for n in range(QUAD):
                        total = lang.const(0, F32.vector(QUAD))
                        for own, i in zip(state, mine, strict=True):
                            total = lang.fma(own.value, qk[(offset + first + n) * stride + i], total)
                        sums.append(lang.across_lanes(total, operator.add))
                    totals = lang.across_threads(lang.pack(sums), operator.add, team)
                    with lang.when(member.eq(0)):
                        for n in range(QUAD):
                            target[(first + n) * rows + row] = totals[n]

        def substitute() -> None:
            """Forward substitution. What it gives past the last token is never read."""
            with lang.when(lang.thread() < rows):
                solved: list[Value] = []
                for t in range(size):
                    at = t * rows + lang.thread()
                    probe = known[at] * so_far[t - 1] if t else known[at]
                    for s, earlier in enumerate(solved):
                        probe = lang.fma(scores[s * size + t], earlier, probe)
                    solved.append(lang.fma(feedbacks[t], probe, u[at]))
                    u[at] = solved[t]

        def finish(first: Value, count: Value) -> None:
            with _shared_out(size, rows) as (t, j), lang.when(t < count):
                output = lang.Var(seen[t * rows + j] * so_far[t])
                with lang.loop(t + 1) as s:
                    output.value = lang.fma(scores[t * size + s], u[s * rows + j], output.value)
                run.emit(first + t, base + j, output.value)
            for own in state:
                own.value = own.value * so_far[count - 1]
            with lang.loop(count) as s:
                weight = u[s * rows + row] * to_end[s]
                for own, i in zip(state, mine, strict=True):
                    own.value = lang.fma(qk[(size + s) * stride + i], weight, own.value)

        lang.barrier()  # PoCL miscompiles a divergent branch directly before a loop with barriers
        with lang.loop(run.start, run.stop, size) as first:
            count = lang.minimum(run.stop - first, size)
            stage(first, count)
            lang.barrier()
            project(count)
            score(count)
            lang.barrier()
            if probes:
                substitute()
                lang.barrier()
            finish(first, count)
            lang.barrier()
        for own, i in zip(state, mine, strict=True):
            run.save(lang.index(0), (base + row, i), own.value)


@contextmanager
def _shared_out(rows: int, columns: int) -> Iterator[tuple[Value, Value]]:
    """Divides the positions of a matrix among the workgroup's threads."""
    with lang.loop(lang.thread(), rows * columns, lang.workgroup()) as number:
        yield number // columns, number % columns
