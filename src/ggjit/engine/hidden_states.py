"""A model's hidden states for given tokens: the final ones, for embeddings, or those of any layers."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.engine import Engine
from ggjit.errors import ArgumentError, OutOfMemoryError, RangeError
from ggjit.runtime.kv_cache import SequenceState
from ggjit.system import process

RECURRENT_TEXTS = 16  # in one batch: however short, each text takes a recurrent state of tens of megabytes


class HiddenStates:
    """Its executors share the model's weights. Each is traced at its first use, so generation pays for none."""

    def __init__(self, main: Engine) -> None:
        executor = main.get_executor()
        self._main, self._depth, self._lock, self._closed = main, executor.layers, process.lock(), False
        self._engines = {False: main} if executor.encoder else {}  # by whether they give every layer
        self._batch_texts = RECURRENT_TEXTS if executor.cache.recurs else sys.maxsize

    def close(self) -> None:
        self._closed = True
        for engine in list(self._engines.values()):
            engine.close()

    def final(self, texts: Sequence[Sequence[int]], wanted: Callable[[int], int]) -> Iterator[NDArray[np.float32]]:
        """Yields, for each text, the final states of its last `wanted(length)` tokens."""
        engine = self._engine(every_layer=False)
        for first in range(0, len(texts), self._batch_texts):
            yield from engine.prefill_each(texts[first : first + self._batch_texts], wanted)

    def of_layers(self, tokens: Sequence[int], layers: int | Iterable[int] | None) -> NDArray[np.float32]:
        """(layers, tokens, width)"""
        picked = self._layer_numbers(layers)
        every_layer = any(layer != self._depth for layer in picked)
        engine, given = self._engine(every_layer), self._depth + 1 if every_layer else 1
        executor = engine.get_executor()
        shape = len(picked), len(tokens), executor.columns // given
        try:
            states, row = np.empty(shape, np.float32), 0
        except MemoryError:
            raise OutOfMemoryError(
                f"hidden states of shape {shape} do not fit in memory; ask for fewer layers"
            ) from None
        if not states.size:
            return states
        if executor.encoder:
            parts = engine.prefill_each([tokens], lambda length: length)
        else:
            parts = engine.prefill(SequenceState(), tokens, len(tokens))
        for part in parts:
            by_layer = part.reshape(len(part), given, -1)
            for number, layer in enumerate(picked):
                states[number, row : row + len(part)] = by_layer[:, layer if every_layer else 0]
            row += len(part)
        return states

    def _layer_numbers(self, layers: int | Iterable[int] | None) -> list[int]:
        count = self._depth + 1
        if layers is None:
            return list(range(count))
        given = layers.tolist() if isinstance(layers, np.ndarray) else layers
        picked = []
        for layer in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
            if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
                raise ArgumentError(f"layers must be an integer, a list of integers or None, not {layers!r:.60}")
            if not -count <= int(layer) < count:
                raise RangeError(f"layer {layer} is out of range: this model has states 0 (embedding) to {self._depth}")
            picked.append(int(layer) % count)
        return picked

    def _engine(self, every_layer: bool) -> Engine:
        with self._lock:
            if not self._closed and every_layer not in self._engines:
                self._engines[every_layer] = self._main.with_executor(self._main.get_executor().of_states(every_layer))
            if self._closed:  # before the tracing, or during it
                self.close()
                raise ArgumentError("the model is closed")
            return self._engines[every_layer]
