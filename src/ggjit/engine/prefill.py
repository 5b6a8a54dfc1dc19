"""Passes that generate nothing: for logits, scores and hidden states. They take turns with the engine's requests."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.engine import ChunkSize, Engine
from ggjit.errors import FormatError
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, Executor
from ggjit.runtime.kv_cache import SequenceState

RECURRENT_TEXTS = 16  # in one batch: however short, each text takes a recurrent state of tens of megabytes

Ids = Sequence[int]


class Prefiller:
    """Runs texts through the engine's own executor, or through another that shares its weights."""

    def __init__(self, engine: Engine, other: Executor | None = None) -> None:
        self._engine, self._other, self._chunk_size = engine, other, ChunkSize()

    @property
    def executor(self) -> Executor:
        """Raises if the model is closed."""
        main = self._engine.get_executor()
        return self._other or main

    def chunks(
        self, tokens: Ids, wanted: int, length: int = 0, adapters: tuple[float, ...] = (), types: Ids | None = None
    ) -> Iterator[NDArray[np.float32]]:
        """Yields the results of the last `wanted` tokens, a chunk at a time.

        `length` is the whole sequence's, if these tokens are only its beginning.
        """
        sequence = SequenceState(short=self.executor.is_short(length or len(tokens)), adapters=adapters)
        first = len(tokens) - wanted

        def next_chunk(size: int) -> list[BatchEntry]:
            start = len(sequence.tokens)  # 0 again if the cache has been emptied
            end = len(tokens) if self.executor.encoder else min(start + size, len(tokens))
            rows = max(0, end - max(start, first))
            return [BatchEntry(sequence, tokens[start:end], rows, token_types=types and types[start:end])]

        with self._engine.borrowing(sequence):
            try:
                while first < len(tokens):
                    if len(results := self._run(next_chunk, [sequence], len(tokens))):
                        first += len(results)
                        yield results
            finally:
                sequence.clear()
                self._trim()  # while others still wait for it

    def each(
        self,
        texts: Sequence[Ids],
        wanted: Callable[[int], int],
        types: Sequence[Ids] | None = None,
        adapters: tuple[float, ...] = (),
    ) -> Iterator[NDArray[np.float32]]:
        """Yields, for each text, the results of its last `wanted(length)` tokens. Short texts share a batch."""
        executor, done, group = self.executor, 0, list[int]()
        most = RECURRENT_TEXTS if executor.cache.recurs else MAX_TOKENS

        def next_group(size: int) -> list[BatchEntry]:
            tokens, group[:] = 0, []
            for at in range(done, min(len(texts), done + most)):
                full, tokens = tokens >= size and not executor.encoder, tokens + len(texts[at])
                if group and (full or tokens > MAX_TOKENS or (len(texts[at]) > size and not executor.encoder)):
                    break
                group.append(at)
            return [entry(texts[at], types[at] if types else None) for at in group]

        def entry(text: Ids, kinds: Ids | None) -> BatchEntry:
            sequence = SequenceState(short=executor.is_short(len(text)), adapters=adapters)
            return BatchEntry(sequence, text, wanted(len(text)), token_types=kinds)

        while done < len(texts):
            if not executor.encoder and len(text := texts[done]) > self._chunk_size.get(executor, shared=True):
                chunks = self.chunks(text, wanted(len(text)), adapters=adapters, types=types[done] if types else None)
                yield np.concatenate(list(chunks))
                done += 1
                continue
            try:
                results = self._run(next_group)
            except MemoryError as error:
                traceback.clear_frames(error.__traceback__)  # they hold the group's sequences
                self._trim()
                if not (most := len(group) // 2):  # however short, each text takes a page
                    raise
                continue
            yield from np.split(results, np.cumsum([wanted(len(texts[at])) for at in group[:-1]], dtype=int))
            done += len(group)
        self._trim()

    def _trim(self) -> None:
        """It would wait for a step, so it is left out where the cache is small."""
        if self.executor.cache.exceeds(0):
            self._engine.trim(self._other)

    def _run(
        self, next_entries: Callable[[int], Sequence[BatchEntry]], own: Sequence[SequenceState] = (), ahead: int = 0
    ) -> NDArray[np.float32]:
        """Runs a batch of about the size that it passes. After an overflow it asks again, with an empty f32 cache."""

        def run(shared: bool) -> NDArray[np.float32]:
            executor, began = self.executor, time.perf_counter()
            entries = next_entries(self._chunk_size.get(executor, shared))
            for entry in entries:
                end = len(entry.sequence.tokens) + len(entry.tokens)
                executor.cache.reserve(entry.sequence, end, ahead, headroom=False)
            results = executor(entries)
            self._chunk_size.observe(entries, time.perf_counter() - began)
            if math.isfinite(results.min(initial=0)) and math.isfinite(results.max(initial=0)):
                return results
            if not executor.narrow:
                raise FormatError(
                    "the model's results are not finite, even with its cache in f32; "
                    "its weights may be damaged, so download or convert it again"
                )
            executor.widen()
            return run(shared)

        return self._engine.beside(run, own)
