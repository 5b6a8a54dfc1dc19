"""Runs forward passes: turns each sequence's new tokens into a batch with page tables, and returns the logits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Buffer, Device
from ggjit.errors import ArgumentError, DeviceError, OutOfMemoryError, UnsupportedError
from ggjit.graph import Shape
from ggjit.graph.dims import bound, dim, float_bits
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.adapter_scales import Offsets
from ggjit.runtime.block_manager import BlockManager
from ggjit.runtime.encoder_runner import EncoderRunner
from ggjit.runtime.image_spans import ImageInput, PlacedSpan, SpanIndices
from ggjit.runtime.kv_cache import NO_PAGE, CacheSpec, SequenceState
from ggjit.runtime.layer_split import Split
from ggjit.runtime.model_loader import Weights, layer_count
from ggjit.runtime.model_runner import MAX_TOKENS as MAX_TOKENS
from ggjit.runtime.model_runner import Indices, ModelRunner
from ggjit.runtime.network import HIDDEN, IMAGES, STREAM, Network
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.control_vectors import directions_by_layer
from ggjit.weights.registry import architecture

TABLE_STEP = 32  # pages
FIRST_ENCODER_TOKENS = 2048  # an encoder's program is first planned for this many tokens, and traced again for more


class CacheLostError(DeviceError):
    """A pass failed and the cache was lost, so every sequence is now empty. Prefilling them again may succeed."""


@dataclass(frozen=True)
class BatchEntry:
    """The new tokens of one sequence in a batch."""

    sequence: SequenceState
    tokens: Sequence[int]
    wanted: int  # the number of last tokens whose logits are returned
    hidden: NDArray[np.float32] | None = None  # (tokens, width): the input of a next-token prediction layer
    token_types: Sequence[int] | None = None  # for each token, which text of a pair it is in; by default the first
    audio: SequenceState | None = None  # the pages that cross-attention reads
    spans: Sequence[PlacedSpan] = ()  # those of the whole sequence's images


@dataclass(frozen=True)
class Rows:
    """A pass's results, still on the device."""

    device: Device
    buffer: Buffer
    count: int
    columns: int
    hidden: NDArray[np.float32] | None = None  # (tokens, width): final states, if a prediction layer needs them
    ranked: memoryview | None = None  # what the pass's `Ranker` returned, if it was called

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        """A view that is valid until the next pass."""
        return np.asarray(self.device.floats(self.buffer, self.columns * row, self.columns))

    def numpy(self) -> NDArray[np.float32]:
        flat = self.device.read(self.buffer, 4 * self.count * self.columns)
        return flat.view(np.float32).reshape(self.count, self.columns)


Ranker = Callable[[Rows], memoryview]


@dataclass(frozen=True)
class PassReport:
    launches: int  # kernel launches, including the embedding's and the head's
    launches_per_layer: int
    host_seconds: float  # spent in Python launching kernels, not waiting for them
    variants: tuple[str, ...] = ()  # of the CPU's kernels that have several

    @staticmethod
    def of(runner: ModelRunner) -> PassReport:
        programs = runner.program.programs
        seconds = sum(each.recording.host_seconds for each in programs)
        variants = tuple(sorted({name for each in programs if each.race for name in each.race.in_use()}))
        return PassReport(sum(len(each.launches) for each in programs), runner.launches_per_layer(), seconds, variants)


def load_network(
    file: ModelFile,
    where: Device | Split,
    repack: bool,
    context: int | None = None,
    cache_type: dtypes.DType = dtypes.F16,
) -> Network:
    """Has the file's architecture load its layers, and checks that nothing in the file was left unread."""
    split = where if isinstance(where, Split) else Split((where,) * layer_count(file))
    weights = Weights(file, split, repack, context, cache_type)
    network: Network = architecture(file.metadata["general.architecture"]).load(weights)
    if not network.encoder_context and not weights.settings.flag("attention.causal", True):
        if any(state.pool == "slots" for state in weights.declared):
            raise UnsupportedError("this model sets attention.causal to false, but its recurrent layers only look back")
        network = replace(network.of_states(every_layer=False), encoder_context=weights.context)
    if network.audio and file.adapters:
        raise UnsupportedError("a speech model takes no adapters or control vectors; merge them into its weights")
    network = replace(network, split=split, declared=weights.declared, short_context=weights.short_context)
    weights.check_all_used()
    weights.check_cache()
    return _with_adapters(network, file, weights) if file.adapters else network


def _with_adapters(network: Network, file: ModelFile, weights: Weights) -> Network:
    """The blocks have taken the LoRA adapters. This adds the control vectors, and the scales of both."""
    directions = directions_by_layer(file.adapters, len(network.layers), weights.width)
    vectors = {
        view.index: Offsets.load(view, each)
        for (view, _), each in zip(weights.layers(), directions, strict=True)
        if each
    }
    scales, load_nextn = tuple(each.scale for each in file.adapters), network.load_nextn
    if load_nextn:  # which shares the token table and the output matrix
        network = replace(network, load_nextn=lambda: replace(load_nextn(), adapters=scales))
    return replace(network, adapters=scales, control_vectors=vectors)


def dry_run(file: ModelFile, context: int | None, cache_type: dtypes.DType) -> Network:
    """Checks the whole file and finds what its layers cache, without loading a tensor. The result cannot be run."""
    return load_network(file, Split((None,) * layer_count(file)), True, context, cache_type)


def is_narrow(states: Iterable[CacheSpec]) -> bool:
    return any(state.dtype != dtypes.F32 for state in states)


class Executor(ABC):
    """The engine's interface to a model, in this process or in a pipeline. It is not thread-safe."""

    cache: BlockManager
    device: Device  # where the results are
    threads: int | None
    vocab: int
    columns: int  # the length of a row of results
    layers: int
    encoder_context: int  # as in `Network`
    short_context: int  # as in `Network`
    adapters: tuple[float, ...] = ()  # as in `Network`
    placement: str  # a description for people
    device_names: str
    depth = 1  # the passes in flight that keep all stages busy
    batch_invariant = False  # whether a token's logits are known to have the same bits in any batch
    load_nextn: Callable[[], Network] | None = None  # as in `Network`
    audio: EncoderRunner | None = None  # of a speech model

    @property
    def encoder(self) -> bool:
        return self.encoder_context > 0

    @property
    def min_chunk(self) -> int:
        """The fewest tokens that a prompt should be cut into, if a pass has a high cost whatever its size."""
        return 0

    def is_short(self, tokens: int) -> bool:
        """Whether a sequence of that length takes LongRoPE's short factors. This is fixed before its first pass."""
        return tokens <= self.short_context

    @property
    @abstractmethod
    def narrow(self) -> bool:
        """Whether the cache's type has less range than f32. An overflow shows as rows of NaNs."""

    @abstractmethod
    def widen(self) -> None:
        """Switches to an f32 cache permanently, which empties every sequence."""

    @abstractmethod
    def start(self, entries: Sequence[BatchEntry], rank: Ranker | None = None) -> Callable[[], Rows]:
        """Starts a pass that appends each entry's tokens to its sequence. The returned function waits for the logits.

        Passes take effect in the order in which they were started. Rows are valid until the next ones are returned.
        An executor may call `rank` as part of the pass, which saves a GPU a submission and a wait.
        """

    @abstractmethod
    def __call__(self, entries: Sequence[BatchEntry]) -> NDArray[np.float32]:
        """Runs a pass and returns a new (rows, columns) array. The rows of other passes stay valid."""

    @abstractmethod
    def of_states(self, every_layer: bool) -> Executor:
        """See `Network.of_states`."""

    @abstractmethod
    def report(self) -> PassReport:
        """The launches and host time of the latest pass."""

    def close(self) -> None:  # noqa: B027
        """Stops any other processes that it uses."""

    def _check(self, entries: Sequence[BatchEntry]) -> None:
        total, most = 0, max(MAX_TOKENS, self.encoder_context)
        for entry in entries:
            total += (count := len(entry.tokens))
            if not count or not 0 <= entry.wanted <= count:
                raise ArgumentError(
                    "each entry of a forward pass needs a token, and gets logits only for its own tokens"
                )
            if self.encoder_context and entry.sequence.tokens:
                raise ArgumentError("an encoder reads each sequence whole, in one pass")
        if not 0 < total <= most:
            raise ArgumentError(f"a pass takes from 1 to {most} tokens")
        if len(entries) > 1 and len({entry.sequence for entry in entries}) < len(entries):
            raise ArgumentError("a sequence can have only one entry in a pass")

    def _indices(self, entries: Sequence[BatchEntry]) -> tuple[Indices, tuple[int, int, int, int]]:
        """Allocates cache for the entries, and returns the index arrays and sizes that `ModelRunner.run` takes."""
        self._check(entries)
        indices: dict[str, list[int]] = {name: [] for name in ("tokens", "positions", "sequences", "rows", "spans")}
        tokens, positions, sequences, rows, spans = indices.values()
        for number, entry in enumerate(entries):
            sequence, count, start = entry.sequence, len(entry.tokens), len(entry.sequence.tokens)
            self.cache.reserve(sequence, start + count)
            spans += len(tokens), count, sequence.slot, sequence.next_slot
            tokens += entry.tokens
            positions += range(start, start + count)
            sequences += [number] * count
            rows += range(len(tokens) - entry.wanted, len(tokens))
        if min(tokens) < 0:  # an image's. A drafter has no spans, and sees only a placeholder.
            placeholder = next((span.image.decoder.token for entry in entries for span in entry.spans), 0)
            tokens[:] = [placeholder if token < 0 else token for token in tokens]
        # Rounded up, so that the program's sizes stay the same from one token to the next.
        width = -(-(max(positions) // PAGE + 1) // TABLE_STEP) * TABLE_STEP
        indices["token_types"] = [kind for entry in entries for kind in entry.token_types or [0] * len(entry.tokens)]
        if self.audio:
            indices["audio_pages"] = [page for entry in entries if entry.audio for page in entry.audio.pages]
        if self.short_context:
            indices["short"] = [int(entries[number].sequence.short) for number in sequences]
        if self.adapters:
            indices["scales"] = [float_bits(n) for entry in entries for n in entry.sequence.adapters or self.adapters]
        for pool in self.cache.paged:
            table = indices[pool] = []
            for entry in entries:
                pages = entry.sequence.pages if pool == "pages" else entry.sequence.window
                table += (pages + [NO_PAGE] * width)[:width]
        return indices, (len(tokens), len(rows), len(entries), width)


class LocalExecutor(Executor):
    """Runs a model whose layers are all in this process."""

    def __init__(self, network: Network, threads: int | None = None) -> None:
        self._network, self.threads, self.short_context = network, threads, network.short_context
        self.runner, self.adapters = self._trace(FIRST_ENCODER_TOKENS, wide=False), network.adapters
        self.vocab, self.layers, self.encoder_context = network.vocab, len(network.layers), network.encoder_context
        self.placement, self.device_names = str(network.split), ",".join(map(str, network.split.devices))
        self.cache, self.device = BlockManager(network.states, self.runner), self.runner.last
        self.batch_invariant = all(each.maps_files for each in network.split.devices)
        self.columns = bound(self.runner.results[STREAM][1])
        self._results, self.load_nextn = self.device.allocate(4 * self.columns), network.load_nextn
        self._width = bound(self.runner.results[HIDDEN][1]) if network.gives_hidden else 0
        self._hidden = [self.device.allocate(4 * MAX_TOKENS * self._width)] if self._width else []
        if network.audio:
            self.audio = EncoderRunner(network.audio, self.runner.first, self.runner, self.cache)

    @property
    def narrow(self) -> bool:
        return is_narrow(self.runner.memory.states)

    @property
    def min_chunk(self) -> int:
        return MAX_TOKENS if self.runner.offload.program else 0

    def widen(self) -> None:
        wide = self._trace(self.runner.most_tokens, True, self.runner.images)
        self.cache.clear()
        self.runner.become(wide)
        self.cache.measure(wide.memory.states)

    def _trace(self, tokens: int, wide: bool, images: ImageInput | None = None) -> ModelRunner:
        network = replace(self._network, encoder_context=min(self._network.encoder_context, tokens))
        given: dict[str, Shape] | None
        given = {STREAM: (dim("tokens", MAX_TOKENS), network.input_width)} if network.input_width else None
        given = {IMAGES: (1 + MAX_TOKENS, images.columns)} if images else given
        return ModelRunner(replace(network, images=images), self.threads, given, wide)

    def _retrace(self, tokens: int, images: ImageInput | None) -> None:
        """Replaces the program, and keeps the cache."""
        other = self._trace(tokens, not self.narrow, images)
        other.memory = self.runner.memory
        self.runner.become(other)

    def _with_spans(self, entries: Sequence[BatchEntry], indices: Indices) -> tuple[Indices, list[Buffer]]:
        """Adds what a program for images takes. The first image has it traced, so that text alone pays nothing."""
        images = self.runner.images or next(span.image.decoder for entry in entries for span in entry.spans)
        first, row_bytes = self.runner.first, 4 * images.columns
        if not self.runner.images:
            self._embeddings = first.allocate((1 + MAX_TOKENS) * row_bytes)
            first.write(self._embeddings, np.zeros(row_bytes, np.uint8))
            self._retrace(self.runner.most_tokens, images)
        spans = SpanIndices()
        for entry in entries:
            spans.add(start := len(entry.sequence.tokens), start + len(entry.tokens), entry.spans)
        if spans.embeddings:
            first.write(self._embeddings, np.concatenate(spans.embeddings).reshape(-1).view(np.uint8), row_bytes)
        return {**indices, **spans.indices()}, [self._embeddings]

    def of_states(self, every_layer: bool) -> LocalExecutor:
        return LocalExecutor(self._network.of_states(every_layer), self.threads)

    def report(self) -> PassReport:
        return PassReport.of(self.runner)

    def __call__(self, entries: Sequence[BatchEntry]) -> NDArray[np.float32]:
        rows = sum(max(entry.wanted, 0) for entry in entries)
        return self._run(entries, self.device.allocate(4 * max(rows, 1) * self.columns)).numpy()

    def start(self, entries: Sequence[BatchEntry], rank: Ranker | None = None) -> Callable[[], Rows]:
        if (nbytes := 4 * sum(entry.wanted for entry in entries) * self.columns) > self._results.nbytes:
            self._results = self.device.allocate(nbytes)
        rows = self._run(entries, self._results, rank)
        return lambda: rows

    def _run(self, entries: Sequence[BatchEntry], logits: Buffer, rank: Ranker | None = None) -> Rows:
        indices, counts = self._indices(entries)
        if counts[0] > self.runner.most_tokens:
            self._retrace(1 << (counts[0] - 1).bit_length(), None)
        inputs = [entry.hidden for entry in entries if entry.hidden is not None]
        given = [self.device.upload(np.concatenate(inputs).reshape(-1).view(np.uint8))] if inputs else []
        if self.runner.images or any(entry.spans for entry in entries):
            indices, given = self._with_spans(entries, indices)

        def run() -> Rows:
            self.runner.run(indices, counts, given, [*self._hidden, logits])
            rows = Rows(self.device, logits, counts[1], self.columns)
            rows = replace(rows, ranked=rank(rows)) if rank else rows
            for buffer in self._hidden:
                hidden = self.device.read(buffer, 4 * counts[0] * self._width).view(np.float32)
                rows = replace(rows, hidden=hidden.reshape(counts[0], -1))
            return rows

        try:
            rows = self.device.together(run)
        except OutOfMemoryError as error:
            if self.runner.offload.program:  # the pass will be tried again
                self.runner.offload.release(error)
            raise
        for entry in entries:  # last, so that an interrupted pass changes no sequence
            entry.sequence.advance(entry.tokens)
        return rows
