"""A model's hidden states for given tokens: the final ones, for embeddings, or those of any layers."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.engine import Engine
from ggjit.engine.prefill import Ids, Prefiller
from ggjit.errors import ArgumentError, OutOfMemoryError, RangeError
from ggjit.system import process


class HiddenStates:
    """Its executors share the model's weights. Each is traced at its first use, so generation pays for none."""

    def __init__(self, engine: Engine) -> None:
        executor = engine.get_executor()
        self._engine, self._depth, self._lock, self._closed = engine, executor.layers, process.lock(), False
        self._prefillers = {False: Prefiller(engine)} if executor.encoder else {}  # by whether they give every layer

    def close(self) -> None:
        self._closed, self._prefillers = True, {}

    def final(
        self,
        texts: Sequence[Ids],
        wanted: Callable[[int], int],
        token_types: Sequence[Ids] | None = None,
        adapters: tuple[float, ...] = (),
    ) -> Iterator[NDArray[np.float32]]:
        """Yields, for each text, the final states of its last `wanted(length)` tokens."""
        return self._prefiller(every_layer=False).each(texts, wanted, token_types, adapters)

    def of_layers(self, tokens: Sequence[int], layers: int | Iterable[int] | None) -> NDArray[np.float32]:
        """(layers, tokens, width)"""
        picked = self._layer_numbers(layers)
        every_layer = any(layer != self._depth for layer in picked)
        prefiller, given = self._prefiller(every_layer), self._depth + 1 if every_layer else 1
        shape = len(picked), len(tokens), prefiller.executor.columns // given
        try:
            states, row = np.empty(shape, np.float32), 0
        except MemoryError:
            raise OutOfMemoryError(
                f"hidden states of shape {shape} do not fit in memory; ask for fewer layers"
            ) from None
        if not states.size:
            return states
        for part in prefiller.chunks(tokens, len(tokens)):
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

    def _prefiller(self, every_layer: bool) -> Prefiller:
        with self._lock:
            main = self._engine.get_executor()
            if not (prefiller := self._prefillers.get(every_layer)):
                try:
                    other = main.of_states(every_layer)
                except MemoryError:  # requests may hold all of it. They wait for the tracing only in this case.
                    other = self._engine.beside(lambda _: main.of_states(every_layer))
                other.cache.limit = main.cache.limit
                prefiller = self._prefillers[every_layer] = Prefiller(self._engine, other)
            if self._closed:  # during the tracing
                self.close()
            return prefiller
