"""A model's inner states for given tokens: pooled into embeddings, or layer by layer."""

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

RECURRENT_TEXTS = 16  # in a pass: however short, each takes a whole state of tens of megabytes


class States:
    """Its passes share the model's weights. Each is traced at its first use, so generating pays for none."""

    def __init__(self, own: Engine) -> None:
        forward = own.open_forward()
        self._own, self._depth, self._lock, self._closed = own, forward.layers, process.lock(), False
        self._engines = {False: own} if forward.encoder else {}  # by whether they give every layer
        self._together = RECURRENT_TEXTS if forward.cache.recurs else sys.maxsize

    def close(self) -> None:
        self._closed = True
        for engine in list(self._engines.values()):
            engine.close()

    def of_each(self, texts: Sequence[Sequence[int]], wanted: Callable[[int], int]) -> Iterator[NDArray[np.float32]]:
        """For each text in turn, the final states of its last `wanted(length)` tokens."""
        engine = self._engine(every_layer=False)
        for first in range(0, len(texts), self._together):
            yield from engine.read_each(texts[first : first + self._together], wanted)

    def of_layers(self, tokens: Sequence[int], layers: int | Iterable[int] | None) -> NDArray[np.float32]:
        """(layers, tokens, width)"""
        picked = self._picked(layers)
        every_layer = any(layer != self._depth for layer in picked)
        engine, given = self._engine(every_layer), self._depth + 1 if every_layer else 1
        forward = engine.open_forward()
        shape = len(picked), len(tokens), forward.columns // given
        try:
            states, row = np.empty(shape, np.float32), 0
        except MemoryError:
            raise OutOfMemoryError(
                f"hidden states of shape {shape} do not fit in memory; ask for fewer layers"
            ) from None
        if not states.size:
            return states
        whole = forward.encoder
        for part in (
            engine.read_each([tokens], lambda n: n) if whole else engine.read(SequenceState(), tokens, len(tokens))
        ):
            by_layer = part.reshape(len(part), given, -1)
            for number, layer in enumerate(picked):
                states[number, row : row + len(part)] = by_layer[:, layer if every_layer else 0]
            row += len(part)
        return states

    def _picked(self, layers: int | Iterable[int] | None) -> list[int]:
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
                self._engines[every_layer] = self._own.beside(self._own.open_forward().of_states(every_layer))
            if self._closed:  # before the tracing, or during it
                self.close()
                raise ArgumentError("the model is closed")
            return self._engines[every_layer]
