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
from ggjit.graph import Dim, Node, Shape, dim, placeholder, trace_program
from ggjit.kernels import spans
from ggjit.kernels.paging import PAGE
from ggjit.models.cache import GONE, POOLS, Cache, History, Pool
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
        return self.device.read(self.buffer, 4 * self.columns, 4 * self.columns * row).view(np.float32)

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
        self._pools: list[Pool] = [pool for pool in POOLS if any(state.pool == pool for state in network.states)]
        self._paged: list[Pool] = [pool for pool in self._pools if pool != "slots"]
        self.max_tokens, self.encoder = max(MAX_TOKENS, network.whole), network.whole > 0
        self._counts = t, r, s = [dim(name, self.max_tokens) for name in ("tokens", "rows", "sequences")]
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
        if not 0 < sum(len(part.tokens) for part in parts) <= self.max_tokens:
            raise ArgumentError(f"a pass takes from 1 to {self.max_tokens} tokens")
        if self.encoder and any(part.history.tokens for part in parts):
            raise ArgumentError("an encoder reads each sequence whole, in one pass")
        if not all(part.tokens and 0 <= part.wanted <= len(part.tokens) for part in parts):
            raise ArgumentError("each part of a pass needs a token, and gets logits only for its own tokens")
        if len({part.history for part in parts}) < len(parts):
            raise ArgumentError("a sequence can have only one part in a pass")
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        rows: list[int] = []
        places: list[int] = []
        for number, part in enumerate(parts):
            start = len(part.history.tokens)
            self.cache.reserve(part.history, start + len(part.tokens))
            places += len(tokens), len(part.tokens), part.history.slot, part.history.next_slot
            tokens += part.tokens
            positions += range(start, start + len(part.tokens))
            sequences += [number] * len(part.tokens)
            rows += range(len(tokens) - part.wanted, len(tokens))
        # Rounded up, so that the program's sizes stay the same from one token to the next.
        width = -(-(max(positions) // PAGE + 1) // TABLE_STEP) * TABLE_STEP
        lists = [
            [part.history.pages if pool == "pages" else part.history.window for part in parts] for pool in self._paged
        ]
        tables = [[page for pages in each for page in (pages + [GONE] * width)[:width]] for each in lists]
        for slot, numbers in enumerate((tokens, positions, sequences, rows, places, *tables)):
            if self._indices[slot].nbytes < 4 * len(numbers):
                self._indices[slot] = self.device.allocate(8 * len(numbers))
            self.device.write(self._indices[slot], np.array(numbers, np.int32).view(np.uint8))

        sizes: dict[Dim, int] = {
            **dict(zip(self._counts, (len(tokens), len(rows), len(parts)), strict=True)),
            TABLE_WIDTH: width,
            **{POOL_SIZES[pool]: self.cache.sizes[pool] for pool in self._pools},
        }
        values = {each.symbols[0]: size for each, size in sizes.items()}
        self.program.run(self._indices + self.cache.buffers, values, self.threads, into=[logits])
        for part in parts:  # only now, so that an interrupted pass leaves every history true
            part.history.advance(part.tokens)
        return Rows(self.device, logits, len(rows), self.columns)
