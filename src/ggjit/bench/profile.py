"""Where a forward pass spends its time, kernel by kernel, and how near each comes to the machine's limits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Buffer, Recording
from ggjit.bench.bandwidth import read_bandwidth
from ggjit.bench.kernel_bytes import KernelBytes, Label, Pass, int8_products
from ggjit.bench.peak import peak_products
from ggjit.bench.speed import check_fits, some_ids
from ggjit.errors import UnsupportedError
from ggjit.graph import Node, Program
from ggjit.graph.dims import Symbol
from ggjit.model import Model
from ggjit.ops.matmul import COUNT_PAIRS
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, LocalExecutor
from ggjit.runtime.kv_cache import SequenceState
from ggjit.system.machine import usable_cores
from ggjit.system.progress import track

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class KernelProfile:
    """The totals of all launches with one label."""

    name: str
    type: str
    shape: str
    launches: int
    seconds: float
    share_of_pass: float
    bytes: int
    bytes_per_second: float
    share_of_limit: float
    products: int  # of int8 numbers
    share_of_peak: float | None


@dataclass(frozen=True)
class PassProfile:
    kernels: list[KernelProfile]  # the slowest first
    total: KernelProfile


@dataclass(frozen=True)
class Profile:
    read_bytes_per_second: float
    peak_products_per_second: float | None  # of int8 numbers, on a CPU
    waits_for_each_launch: bool
    prompt: PassProfile | None  # of the whole prompt
    generation: PassProfile | None  # of the mean token


def measure_profile(model: Model, prompt_tokens: int, new_tokens: int, repetitions: int, depth: int = 0) -> Profile:
    """Profiles the tests that `measure_speed` times. Nothing else may use the model meanwhile."""
    model._require_decoder()
    check_fits(model, max(prompt_tokens, new_tokens), depth)
    executor, before = model._engine.get_executor(), SequenceState()
    if not isinstance(executor, LocalExecutor) or not isinstance(executor.runner.program, Program):
        raise UnsupportedError(f"a profile is of one device's kernels, and this model has {executor.placement}")
    threads = executor.threads or usable_cores()
    limit, peak = read_bandwidth(executor.device, threads), peak_products(executor.device, threads)
    profiler = _Profiler(executor, executor.runner.program)
    for chunk in _chunks(some_ids(model, 0, depth), MAX_TOKENS):
        executor([BatchEntry(before, chunk, 0)])

    def measure(tokens: int, generating: bool) -> PassProfile | None:
        if not tokens:
            return None
        chunks, samples = _chunks(some_ids(model, 1, tokens), 1 if generating else MAX_TOKENS), []
        for repetition in track(range(1 + repetitions), "Profiling"):  # the first counts, and warms up for the others
            sequence, look = executor.cache.fork(before, depth), profiler.time if repetition else profiler.count
            parts = [BatchEntry(sequence, chunk, int(generating or chunk is chunks[-1])) for chunk in chunks]
            samples.append(np.sum([look(part) for part in parts], axis=0) / (tokens if generating else 1))
        return _summary(profiler.labels, np.vstack([samples[0], np.median(samples[1:], axis=0)]), limit, peak)

    return Profile(limit, peak, profiler.waits, measure(prompt_tokens, False), measure(new_tokens, True))


def _chunks(ids: list[int], size: int) -> list[list[int]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _summary(labels: Sequence[Label], figures: Floats, limit: float, peak: float | None) -> PassProfile:
    """`figures` is (4, launches): how often each ran, its bytes, its products and its seconds."""
    figures = figures * (figures[0] > 0)
    whole, sums = figures.sum(axis=1), dict[Label, Floats]()
    for label, column in zip(labels, figures.T, strict=True):
        if column[0]:
            sums[label] = sums.get(label, 0.0) + column

    def row(label: Label, launches: float, nbytes: float, products: float, seconds: float) -> KernelProfile:
        rate = nbytes / seconds if seconds else 0.0  # a clock may tick more slowly than a kernel runs
        numbers = round(launches), seconds, seconds / float(whole[3]), round(nbytes), rate, rate / limit
        share_of_peak = products / seconds / peak if products and seconds and peak else None
        return KernelProfile(label.name, label.type, label.shape, *numbers, round(products), share_of_peak)

    kernels = sorted((row(label, *each.tolist()) for label, each in sums.items()), key=lambda each: -each.seconds)
    return PassProfile(kernels, row(Label("total", "", ""), *whole.tolist()))


class _Profiler:
    """Runs a pass, and then again to look at each launch. A pass changes nothing that it has read, so it can repeat."""

    def __init__(self, executor: LocalExecutor, program: Program) -> None:
        self._executor, self._program = executor, program
        self._kernel_bytes = KernelBytes(program, executor.runner.memory.states)
        self.labels = [self._kernel_bytes.label(step) for step in self._program.launched]
        self._device_timer = getattr(self._program.recording, "profile", None)  # where the device times launches itself
        self.waits = self._device_timer is None

    @cached_property
    def _single_launches(self) -> list[Recording]:
        return [self._executor.device.record([launch]) for launch in self._program.launches]

    def time(self, part: BatchEntry) -> Floats:
        """The seconds of each launch."""
        buffers, values, _ = self._run(part)
        if self._device_timer:
            return np.array(self._device_timer(self._executor.threads))
        stamps = [perf_counter()]
        for recording in self._single_launches:
            recording.run(buffers, values, self._executor.threads)
            stamps.append(perf_counter())
        return np.diff(stamps)

    def count(self, part: BatchEntry) -> Floats:
        """(3, launches): whether each has anything to do, its bytes and its products."""
        start = len(part.sequence.tokens)
        (buffers, values, sizes), experts = self._run(part), dict[Node, float]()
        for step, launch, recording in zip(
            self._program.launched, self._program.launches, self._single_launches, strict=True
        ):
            recording.run(buffers, values, self._executor.threads)
            if step.node.op is COUNT_PAIRS:  # read now, before another temporary takes its place
                (place, offset), buckets = launch.buffers[0], step.output.shape[0]
                raw = self._executor.device.read(
                    buffers[place] if isinstance(place, int) else place, 4 * buckets, offset
                )
                experts[step.node] = float(np.mean(raw.view(np.int32)[:-1] > 0))
        done = Pass(range(start, len(part.sequence.tokens)), sizes, experts)
        runs = [done.count(step.output.shape) > 0 for step in self._program.launched]
        nbytes = [self._kernel_bytes.nbytes(step, done) for step in self._program.launched]
        products = [int8_products(step, done) for step in self._program.launched]
        return np.array([runs, np.multiply(runs, nbytes), products], np.float64)

    def _run(self, part: BatchEntry) -> tuple[Sequence[Buffer], NDArray[np.int64], Mapping[Symbol, int]]:
        seen = []
        self._program.watcher = lambda *given: seen.append(given)
        try:
            self._executor.start([part])
        finally:
            self._program.watcher = None
        return seen[0]
