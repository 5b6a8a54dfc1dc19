"""Chooses among CPU kernels that give the same bits, by timing them on a model's own passes.

A challenger takes every other launch of one kernel, and the others in the next pass of that size. It is timed on real
weights and threads, no work is wasted, and a drift in the machine's speed falls on both sides. Challengers are compiled
between passes, in a small share of the time that passes take. The winner is cached for the machine, and every process
that runs for long enough challenges it again, so no verdict is final.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Buffer, Device, Launch, Recording
from ggjit.errors import Error
from ggjit.graph.kernel_keys import key_of
from ggjit.graph.lowering import Rivals
from ggjit.lang import Kernel
from ggjit.system import kernel_cache

SHARE = 0.03  # of the time in passes, for compiling
FIRST_SECONDS = 3.0  # of passes before anything is compiled, so that a short answer waits for nothing
LEAST_SECONDS, REST_SECONDS = 0.5, 600.0  # of passes between two challenges, and after all rivals have had a turn
MARGIN, WINS, LOSSES = 0.98, 10, 3  # a challenger must take under MARGIN of the time WINS times before it fails LOSSES


@dataclass
class Record:
    """What is cached for a kind of kernel."""

    winner: str
    turn: int = 0  # challenges so far
    compiled: list[str] = field(default_factory=list)  # the default kernels for which the winner is in the cache


@dataclass
class _Challenge:
    default: Kernel
    name: str
    kernel: Kernel
    launches: list[int]
    wins: int = 0
    losses: int = 0
    first_passes: dict[Hashable, NDArray[np.float64]] = field(default_factory=dict)  # logs of times, by the sizes


class LiveRace:
    """`tasks_of(position, kernel)` gives the place among the values of a kernel that replaces another's tasks."""

    def __init__(
        self,
        device: Device,
        launches: Sequence[Launch],
        recording: Recording,
        rivals: Mapping[Kernel, Rivals],
        tasks_of: Callable[[int, Kernel], int],
    ) -> None:
        self._device, self._defaults, self._recording = device, launches, recording
        self.rivals, self._tasks_of = rivals, cache(tasks_of)
        self._uses: dict[Kernel, dict[int, int]] = {kernel: {} for kernel in rivals}  # launches, and their tasks
        for number, launch in enumerate(launches):
            for kernel, tasks in launch.forms:
                self._uses.get(kernel, {})[number] = tasks
        self._keys = {each.subject: key_of(("race", each.subject, device.info())) for each in rivals.values()}
        self.records = {each.subject: self._fetch(each) for each in rivals.values()}
        self._chosen = {kernel: (each.names[0], kernel) for kernel, each in rivals.items()}
        self._challenges: dict[tuple[Kernel, ...], _Challenge] = {}  # by the kernels that have work
        self._working: tuple[NDArray[np.int64] | None, tuple[Kernel, ...]] = None, ()  # as of these values
        self._busy, self._due, self._resting = 0.0, FIRST_SECONDS, dict[str, float]()
        if ready := [kernel for kernel, each in rivals.items() if kernel.digest in self.records[each.subject].compiled]:
            self.adopt(ready)

    def launches(self, challenge: _Challenge | None = None, parity: int = 0) -> list[Launch]:
        """With the chosen kernels, and a challenger in every other of its launches."""
        taken, launches = challenge.launches[parity::2] if challenge else [], list(self._defaults)
        for default, (_, chosen) in self._chosen.items():
            for number in self._uses[default]:
                kernel = challenge.kernel if challenge and challenge.default is default and number in taken else chosen
                if kernel is not default:
                    forms = launches[number].forms
                    first, *others = (
                        (kernel, self._tasks_of(at, kernel)) if k is default else (k, at) for k, at in forms
                    )
                    launches[number] = replace(launches[number], kernel=first[0], tasks=first[1], others=tuple(others))
        return launches

    def in_use(self) -> set[str]:
        """A description of each kind of kernel, with the variant that runs."""
        return {each.subject.removesuffix(each.names[0]) + self._chosen[k][0] for k, each in self.rivals.items()}

    def withdraw(self) -> None:
        """Takes any challenger out of the recording, until the next `run`."""
        self._recording.swap(self.launches())

    def run(self, buffers: Sequence[Buffer], values: Callable[[], NDArray[np.int64]], threads: int | None) -> None:
        """One pass, perhaps with a challenger. `values` is asked again after a new kernel has added to them."""
        challenge, recording = None, self._recording
        if (self._challenges or self._busy >= self._due) and len(recording.ticks):
            if (given := values()) is not self._working[0]:  # a prompt's challenge may wait through many tokens
                self._working = given, tuple(kernel for kernel in self.rivals if self._is_fair(kernel, given))
            working = self._working[1]
            if working and working not in self._challenges and self._busy >= self._due:
                self._prepare(working, values())
            if challenge := self._challenges.get(working):
                sizes = values()[list(self._defaults[challenge.launches[0]].scalars)].tobytes()
                recording.swap(self.launches(challenge, int(sizes in challenge.first_passes)))
        start = perf_counter()
        recording.run(buffers, values(), threads)
        self._busy += perf_counter() - start
        if challenge:  # the clock can seem to go back when a thread moves to another core
            self._judge(working, sizes, np.log(np.asarray(recording.ticks)[challenge.launches].clip(1)))

    def _is_fair(self, default: Kernel, values: NDArray[np.int64]) -> bool:
        """Whether this pass gives a kernel the work that it should be judged on."""
        number, tasks = next(iter(self._uses[default].items()))
        size = max(values[list(self._defaults[number].scalars)], default=1)
        return bool(values[tasks] and size >= self.rivals[default].least_size)

    def _prepare(self, working: tuple[Kernel, ...], values: NDArray[np.int64]) -> None:
        """Compiles one kernel: a winner where it is not yet in use, or else the next challenger."""

        def record(kernel: Kernel) -> Record:
            return self.records[self.rivals[kernel].subject]

        start = perf_counter()
        outdated = [kernel for kernel in working if self._chosen[kernel][0] != record(kernel).winner]
        awake = [kernel for kernel in working if self._resting.get(self.rivals[kernel].subject, 0) <= self._busy]
        if outdated:
            self.adopt(outdated[:1])
        elif awake:  # the kind that has had the fewest turns, in its busiest kernel
            default = min(awake, key=lambda each: (record(each).turn, -values[list(self._uses[each].values())].sum()))
            others = [name for name in self.rivals[default].names if name != record(default).winner]
            name = others[record(default).turn % len(others)]
            try:
                kernel = self.rivals[default].compile(name)
                self._challenges[working] = _Challenge(default, name, kernel, list(self._uses[default]))
            except (Error, MemoryError):  # no answer depends on it
                self._end_turn(self.rivals[default])
        if outdated or awake:
            self._device.done_compiling()
        self._due = self._busy + max((perf_counter() - start) / SHARE, LEAST_SECONDS)

    def adopt(self, defaults: Sequence[Kernel]) -> None:
        """Replaces these kernels by the winners of their kinds."""
        for default in defaults:
            rivals = self.rivals[default]
            record = self.records[rivals.subject]
            try:
                self._chosen[default] = record.winner, rivals.compile(record.winner)
            except (Error, MemoryError):
                self.records[rivals.subject] = Record(rivals.names[0], record.turn)
                continue
            if default.digest not in record.compiled:
                record.compiled.append(default.digest)
                self._store(rivals)
        self.withdraw()

    def _judge(self, working: tuple[Kernel, ...], sizes: Hashable, times: NDArray[np.float64]) -> None:
        challenge = self._challenges[working]
        if sizes not in challenge.first_passes:
            challenge.first_passes[sizes] = times
            return
        change = challenge.first_passes.pop(sizes) - times
        sides = [np.median(side) for side in (change[::2], -change[1::2]) if len(side)]
        won = bool(np.mean(sides) < np.log(MARGIN))
        challenge.wins, challenge.losses = challenge.wins + won, challenge.losses + (not won)
        if challenge.wins >= WINS or challenge.losses >= LOSSES:  # Ctrl-C may have cut the last verdict short
            self.withdraw()
            del self._challenges[working]
            self._end_turn(self.rivals[challenge.default], challenge.name if challenge.wins >= WINS else None)

    def _end_turn(self, rivals: Rivals, winner: str | None = None) -> None:
        record = self.records[rivals.subject]
        record.turn += 1
        if winner:
            record.compiled, record.winner = [], winner
        elif record.turn % (len(rivals.names) - 1) == 0:
            self._resting[rivals.subject] = self._busy + REST_SECONDS
        self._store(rivals)

    def _fetch(self, rivals: Rivals) -> Record:
        stored = (key := self._keys[rivals.subject]) and kernel_cache.fetch(key)
        return Record(**json.loads(stored)) if stored else Record(rivals.names[0])

    def _store(self, rivals: Rivals) -> None:
        if key := self._keys[rivals.subject]:
            kernel_cache.store(key, json.dumps(asdict(self.records[rivals.subject])).encode())
