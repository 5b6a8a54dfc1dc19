"""Chooses among a schedule's GPU kernels by timing them on the user's device, when a model first needs them.

The candidates take turns, and each keeps its best time, since noise only ever adds. The times are cached with the
compiled kernels. A later process adds another race to them, until one leaves the winner as it was.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from time import perf_counter, time
from typing import Any, TypeVar

from ggjit.backends import Device, get_device
from ggjit.backends.device import BuildError
from ggjit.errors import DeviceError, OutOfMemoryError
from ggjit.graph.nodes import Race, Tuned, Variants
from ggjit.system import kernel_cache, source_version

T = TypeVar("T")

DEFAULT = "the default"
BUDGET_SECONDS = 4.0  # for a race, compiling included. Nothing is started after it.
ROUNDS = 5
SHORT_SECONDS, REPETITIONS = 0.008, 8  # shorter work is repeated, because a wait alone can take a millisecond
MARGIN = 1.03  # by which a candidate must beat the default
HOPELESS = 3.0  # a candidate that takes this many times as long as the best, twice, gets no more turns
RERUN_SECONDS = 3600  # between races, so that one busy spell does not spoil two

winners: dict[tuple[str, str], str] = {}  # by device and subject. A process keeps to its first choice.
_forced: ContextVar[tuple[str, Tuned] | None] = ContextVar("forced", default=None)  # a subject, and what replaces it
_racing = ContextVar("racing", default=False)


@dataclass
class Record:
    seconds: dict[str, float] = field(default_factory=dict)  # each candidate's best; infinite if it does not build
    repetitions: int = 0
    date: float = 0.0
    confirmed: bool = False

    @property
    def winner(self) -> str:
        handicapped = {name: seconds * (1 if name == DEFAULT else MARGIN) for name, seconds in self.seconds.items()}
        return min(handicapped, key=handicapped.__getitem__, default=DEFAULT)


def is_racing() -> bool:
    return _racing.get()


def fastest(device: Device, tuned: Tuned, arguments: Sequence[Any], may_race: bool) -> Tuned:
    """`tuned` with the variants that are fastest on this device. An emulator has no race."""
    if not device.caps.shared_bytes:
        return tuned
    if (forced := _forced.get()) and forced[0] == tuned.subject:
        return forced[1]
    if not (may_race and tuned.race) or device.info().kind == "software":
        return tuned
    key, candidates = (device.name, tuned.subject), tuned.race.candidates(device.caps, *arguments)
    if candidates and key not in winners:
        device = get_device(device.name)  # and not a wrapper that counts or guards what runs
        winners[key] = _record(device, tuned, tuned.race, candidates).winner
    return with_candidate(tuned, winners[key], candidates) if winners.get(key) in candidates else tuned


def with_candidate(tuned: Tuned, name: str, candidates: Mapping[str, Variants]) -> Tuned:
    """The candidate has a self-test of its own, whose problem runs on its kernels."""
    chosen = Tuned(
        f"{tuned.subject} on {name}", lambda on: forcing(tuned, chosen, partial(tuned.problem, on)), candidates[name]
    )
    return chosen


def forcing(tuned: Tuned, chosen: Tuned, work: Callable[[], T], racing: bool = False) -> T:
    tokens = _forced.set((tuned.subject, chosen)), _racing.set(racing)
    try:
        return work()
    finally:
        _forced.reset(tokens[0])
        _racing.reset(tokens[1])


def _record(device: Device, tuned: Tuned, race: Race, candidates: Mapping[str, Variants]) -> Record:
    source = source_version.digest(source_version.PACKAGE)
    key = f"race of {tuned.subject} {device.info()} {device.driver_version} {source}"
    record = Record(**json.loads(kernel_cache.fetch(key) or "{}"))
    if record.confirmed or abs(time() - record.date) < RERUN_SECONDS:
        return record
    before = record.winner if record.seconds else None
    with suppress(OutOfMemoryError, DeviceError):  # a full or busy device may still run the model
        deadline, compiled = perf_counter() + BUDGET_SECONDS, race.workload(device)
        entrants = {DEFAULT: tuned} | {name: replace(tuned, variants=each) for name, each in candidates.items()}

        def prepare(name: str, repetitions: int) -> Callable[[], object]:
            return forcing(tuned, entrants[name], partial(compiled, repetitions), racing=True)

        _race(record, list(entrants), prepare, deadline)
        record.date, record.confirmed = time(), record.winner == before and len(record.seconds) == len(entrants)
        kernel_cache.store(key, json.dumps(asdict(record)).encode())
    return record


def _race(
    record: Record, names: list[str], prepare: Callable[[str, int], Callable[[], object]], deadline: float
) -> None:
    """Adds to the record's times. The leader goes first, and then those that an earlier race had no time for."""

    def seconds(run: Callable[[], object]) -> float:
        start = perf_counter()
        run()
        return perf_counter() - start

    names = sorted(names, key=lambda name: (name != record.winner, name in record.seconds))
    runs: dict[str, Callable[[], object]] = {}
    for turn in range(ROUNDS):
        for name in names:
            best, own = min(record.seconds.values(), default=math.inf), record.seconds.get(name, 0.0)
            if perf_counter() > deadline or own == math.inf or (turn >= 2 and own > HOPELESS * best):
                continue
            try:
                if not record.repetitions:
                    single = prepare(name, 1)
                    record.repetitions = REPETITIONS if min(seconds(single), seconds(single)) < SHORT_SECONDS else 1
                if name not in runs:
                    runs[name] = prepare(name, record.repetitions)
                    runs[name]()  # the first run binds buffers, and may finish compiling
                record.seconds[name] = min(seconds(runs[name]), own or math.inf)
            except BuildError:
                record.seconds[name] = math.inf
