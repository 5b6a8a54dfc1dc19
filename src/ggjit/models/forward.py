"""A network's forward pass as one program, which serves every batch size and sequence length."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Buffer, Device
from ggjit.errors import ArgumentError
from ggjit.graph import Node, Shape, dim, placeholder, trace_program
from ggjit.kernels import spans
from ggjit.kernels.paging import PAGE
from ggjit.models.cache import GONE, POOLS, Cache, History
from ggjit.models.checkpoint import ModelFile
from ggjit.models.network import Batch, Network
from ggjit.models.registry import architecture
from ggjit.models.weights import Weights
from ggjit.ops.core import of_node
from ggjit.ops.ragged import Spans

MAX_TOKENS = 512  # in one pass: temporaries are planned for this many, or for an encoder's context
TABLE_STEP = 32  # pages
UNBOUNDED = 1 << 24  # for sizes that no temporary depends on

TABLE_WIDTH, POOL_SIZES = dim("table_width", UNBOUNDED), {pool: dim(pool, UNBOUNDED) for pool in POOLS}


@dataclass(frozen=True)
class Part:
    """One sequence's share of a batch."""

    history: History
    tokens: Sequence[int]
    wanted: int  # how many of the last tokens' logits


@dataclass(frozen=True)
class Rows:
    """A pass's results, still on the device."""

    device: Device
    buffer: Buffer
    count: int
    columns: int

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        """It holds until the next pass."""
        return np.asarray(self.device.floats(self.buffer, self.columns * row, self.columns))

    def numpy(self) -> NDArray[np.float32]:
        flat = self.device.read(self.buffer, 4 * self.count * self.columns)
        return flat.view(np.float32).reshape(self.count, self.columns)


def load_network(
    file: ModelFile, device: Device, repack: bool, context: int | None = None, cache_type: dtypes.DType = dtypes.F16
) -> tuple[Network, int]:
    """The network, and the context that it was trained for."""
    weights = Weights(file, device, repack, context, cache_type)
    network: Network = architecture(file.metadata["general.architecture"]).load(weights)
    weights.check_all_used()
    return network, weights.trained_context


class Forward:
    """Not for two threads at once."""

    def __init__(self, network: Network, device: Device, threads: int | None) -> None:
        def argument(dtype: dtypes.DType, shape: Shape) -> Node:
            return placeholder(Node(device, dtype, shape))

        self.vocab, self.device, self.threads, self._states = network.vocab, device, threads, network.states
        self._paged = [pool for pool in POOLS if pool != "slots" and any(each.pool == pool for each in network.states)]
        self.max_tokens, self.encoder = max(MAX_TOKENS, network.whole), network.whole > 0
        t, r, s = (dim(name, self.max_tokens) for name in ("tokens", "rows", "sequences"))
        shapes: list[Shape] = [(t,), (t,), (t,), (r,), (s, spans.COLUMNS)]
        indices = [argument(dtypes.I32, shape) for shape in shapes + [(s, TABLE_WIDTH)] * len(self._paged)]
        caches = [argument(state.dtype, (POOL_SIZES[state.pool], *state.shape)) for state in network.states]
        tokens, positions, sequences, rows, places, *tables = map(of_node, indices)
        states = dict(zip(network.states, map(of_node, caches), strict=True))
        paged = dict(zip(self._paged, tables, strict=True))
        logits = network(Batch(tokens, positions, rows, Spans(sequences, places), paged, states))
        # States first: a write that the logits do not need would else come last, and keep its inputs until then.
        outputs = [x._ref.node for x in (*states.values(), logits)]
        self.program = trace_program(indices + caches, outputs, donated=caches)
        assert len(self.program.overwritten) == len(caches), "a layer copies its state, or does not write it"
        self.cache = Cache(device, network.states)
        self._indices = [device.allocate(4 * MAX_TOKENS) for _ in indices]
        self.columns: int = logits.shape[1]
        self._results = device.allocate(4 * self.columns)
        varying = t, r, s, TABLE_WIDTH, *(POOL_SIZES[pool] for pool in self.cache.sizes)
        self._symbols = [each.symbols[0] for each in varying]

    def launches_per_layer(self) -> int:
        """The most from one layer's first use of its cache to the next layer's; for a single layer, all of them."""
        firsts: dict[str, int] = {}
        for number, launch in enumerate(self.program.launches):
            for position, _ in launch.buffers:
                if isinstance(position, int) and 0 <= (at := position - len(self._indices)) < len(self._states):
                    firsts.setdefault(self._states[at].layer, number)
        return max((b - a for a, b in itertools.pairwise(firsts.values())), default=len(self.program.launches))

    def __call__(self, parts: Sequence[Part]) -> NDArray[np.float32]:
        """Appends each part's tokens to its history, and returns the wanted logits of all, as (rows, columns)."""
        rows = sum(max(part.wanted, 0) for part in parts)
        return self._run(parts, self.device.allocate(4 * max(rows, 1) * self.columns)).numpy()

    def run(self, parts: Sequence[Part]) -> Rows:
        """The same, into a buffer that the next `run` overwrites."""
        if (nbytes := 4 * sum(part.wanted for part in parts) * self.columns) > self._results.nbytes:
            self._results = self.device.allocate(nbytes)
        return self._run(parts, self._results)

    def _run(self, parts: Sequence[Part], logits: Buffer) -> Rows:
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        rows: list[int] = []
        places: list[int] = []
        for number, part in enumerate(parts):
            history, count = part.history, len(part.tokens)
            if not count or not 0 <= part.wanted <= count:
                raise ArgumentError("each part of a pass needs a token, and gets logits only for its own tokens")
            if (start := len(history.tokens)) and self.encoder:
                raise ArgumentError("an encoder reads each sequence whole, in one pass")
            if len(tokens) + count > self.max_tokens:
                raise ArgumentError(f"a pass takes from 1 to {self.max_tokens} tokens")
            self.cache.reserve(history, start + count)
            places += len(tokens), count, history.slot, history.next_slot
            tokens += part.tokens
            positions += range(start, start + count)
            sequences += [number] * count
            rows += range(len(tokens) - part.wanted, len(tokens))
        if not parts:
            raise ArgumentError(f"a pass takes from 1 to {self.max_tokens} tokens")
        if len(parts) > 1 and len({part.history for part in parts}) < len(parts):
            raise ArgumentError("a sequence can have only one part in a pass")
        # Rounded up, so that the program's sizes stay the same from one token to the next.
        width = -(-(max(positions) // PAGE + 1) // TABLE_STEP) * TABLE_STEP
        lists = [tokens, positions, sequences, rows, places]
        for pool in self._paged:
            lists.append([])
            for part in parts:
                lists[-1] += ((part.history.pages if pool == "pages" else part.history.window) + [GONE] * width)[:width]
        for slot, numbers in enumerate(lists):
            if self._indices[slot].nbytes < 4 * len(numbers):
                self._indices[slot] = self.device.allocate(8 * len(numbers))
            self.device.write_indices(self._indices[slot], numbers)

        sizes = len(tokens), len(rows), len(parts), width, *self.cache.sizes.values()
        values = dict(zip(self._symbols, sizes, strict=True))
        self.program.run(self._indices + self.cache.buffers, values, self.threads, into=[logits])
        for part in parts:  # only now, so that an interrupted pass leaves every history true
            part.history.advance(part.tokens)
        return Rows(self.device, logits, len(rows), self.columns)
