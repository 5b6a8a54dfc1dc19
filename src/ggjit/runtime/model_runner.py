"""Traces the layers in this process into one program, which serves every batch size and sequence length."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ggjit import dtypes
from ggjit.backends import Buffer, Device
from ggjit.backends.device import Bytes
from ggjit.errors import OutOfMemoryError
from ggjit.graph import Dim, Node, Shape, dim, placeholder, trace_program
from ggjit.graph.dims import Symbol
from ggjit.kernels.recurrent import spans
from ggjit.ops import get_rows
from ggjit.ops.copies import dup, writable
from ggjit.ops.core.tensor import of_node
from ggjit.ops.ragged_batch import Spans
from ggjit.runtime.adapter_scales import tracing_with
from ggjit.runtime.cache_buffers import CacheBuffers
from ggjit.runtime.kv_cache import POOLS, Pool, paged_pools
from ggjit.runtime.network import Batch, Network
from ggjit.runtime.op_offload import OpOffload

MAX_TOKENS = 512  # in one pass: temporaries are planned for this many, or for an encoder's context
UNBOUNDED = 1 << 24  # for sizes that no temporary depends on

TABLE_WIDTH, POOL_SIZES = dim("table_width", UNBOUNDED), {pool: dim(pool, UNBOUNDED) for pool in POOLS}

# A pass's tokens, positions, sequences, wanted rows, spans and `Batch.short`, and its table for each pool of pages.
# With adapters, also the bits of each sequence's scales.
Indices = Mapping[str, list[int]]


class ModelRunner:
    """Holds a network's program, its cache buffers and its index buffers. It is not thread-safe.

    In a pipeline, `given` has the shapes of the previous stage's results. If `wide`, the cache is f32, whatever the
    layers declared.
    """

    def __init__(
        self, network: Network, threads: int | None, given: Mapping[str, Shape] | None = None, wide: bool = False
    ) -> None:
        def argument(device: Device, dtype: dtypes.DType, shape: Shape) -> Node:
            return placeholder(Node(device, dtype, shape))

        devices, self.threads, self.images = network.split.devices, threads, network.images
        self.most_tokens = max(MAX_TOKENS, network.encoder_context)
        stored = {state.widened() if wide else state: device for state, device in network.states.items()}
        t, r, s = (dim(name, self.most_tokens) for name in ("tokens", "rows", "sequences"))
        paged = paged_pools(network.states)
        shapes: dict[str, Shape] = {"tokens": (t,), "positions": (t,), "sequences": (t,), "rows": (r,)}
        shapes |= {"spans": (s, spans.COLUMNS), **{str(pool): (s, TABLE_WIDTH) for pool in paged}}
        shapes |= {"short": (t,)} if network.short_context else {}
        shapes |= {"token_types": (t,)} if network.token_types else {}
        shapes |= {"audio_pages": (s, network.audio.pages)} if network.audio else {}
        shapes |= {"scales": (s, len(network.adapters))} if network.adapters else {}
        of_images: dict[str, Shape] = {"image_rows": (t,), "span_ends": (t,), "grid_positions": (4, t)}
        shapes |= of_images if network.images else {}
        types = {name: dtypes.F32 if name == "scales" else dtypes.I32 for name in shapes}
        # The host writes the indices to every device, so that only activations move between devices.
        indices = {(d, name): argument(d, types[name], shape) for d in devices for name, shape in shapes.items()}
        inputs = {name: argument(devices[0], dtypes.F32, shape) for name, shape in (given or {}).items()}
        caches = [argument(d, each.dtype, (POOL_SIZES[each.pool], *each.shape)) for each, d in stored.items()]
        states = dict(zip(network.states, map(of_node, caches), strict=True))

        def batch(device: Device) -> Batch:
            own = {name: of_node(indices[device, name]) for name in shapes}
            ragged, tables = Spans(own["sequences"], own["spans"]), {pool: own[pool] for pool in paged}
            optional = own.get("short"), own.get("token_types"), own.get("audio_pages")
            plain = Batch(own["tokens"], own["positions"], own["rows"], ragged, tables, states, *optional)
            return replace(plain, images=network.images, **{name: own.get(name) for name in of_images})  # type: ignore[arg-type]

        batches = {each: batch(each) for each in devices}
        scales = {
            device: (get_rows(of_node(indices[device, "scales"]), each.spans.sequences), each.rows)
            for device, each in batches.items()
            if network.adapters
        }
        with tracing_with(scales):
            results = network(batches, {n: of_node(x) for n, x in inputs.items()})
        # A stage may only pass a tensor on, and a result needs a buffer of its own.
        results = {name: x if x._ref.node.op else dup(x) for name, x in results.items()}
        # States come first. Otherwise a write that the logits do not need would run last, keeping its inputs alive.
        outputs = [x._ref.node for x in (*states.values(), *(writable(name, x) for name, x in results.items()))]
        self.program = trace_program([*indices.values(), *inputs.values(), *caches], outputs, donated=caches)
        self.offload = OpOffload(self.program.inputs, outputs, caches, t)
        assert len(self.program.overwritten) == len(caches), "a layer copies its state, or does not write it"
        self.results: dict[str, Shape] = {name: x.shape for name, x in results.items()}
        self.first, self.last, self.memory = devices[0], outputs[-1].device, CacheBuffers(stored)
        self._index_keys = list(indices)
        self._index_buffers = [device.allocate(4 * MAX_TOKENS) for device, _ in indices]
        self._layer_of = {node: state.layer for node, state in zip(caches, network.states, strict=True)}
        varying: list[Dim] = [t, r, s, TABLE_WIDTH, *POOL_SIZES.values()]
        self._symbols = [each.symbols[0] for each in varying]

    def become(self, other: ModelRunner) -> None:
        """Replaces the program and buffers with another's in one step, which Ctrl-C cannot split."""
        vars(self).update(vars(other))

    def resize(self, pool: Pool, size: int, headroom: bool) -> None:
        try:
            return self.memory.resize(pool, size, headroom)
        except OutOfMemoryError as error:
            if headroom or not self.offload.program:
                raise
            self.offload.release(error)  # a request that would otherwise fail matters more
        self.memory.resize(pool, size, headroom)

    def copy(self, pool: Pool, source: int, target: int, count: int) -> None:
        self.memory.copy(pool, source, target, count)

    def read(self, pool: Pool, numbers: Sequence[int]) -> Bytes:
        return self.memory.read(pool, numbers)

    def write(self, pool: Pool, numbers: Sequence[int], data: Bytes) -> Bytes:
        return self.memory.write(pool, numbers, data)

    def sizes(self, counts: Sequence[int]) -> dict[Symbol, int]:
        """The value of each symbolic size. `counts` is (tokens, wanted rows, sequences, page table width)."""
        return dict(zip(self._symbols, (*counts, *self.memory.sizes.values()), strict=True))

    def run(self, indices: Indices, counts: Sequence[int], given: list[Buffer], into: Sequence[Buffer]) -> None:
        """Runs one pass. The inputs in `given` are on the first device, and the outputs in `into` on the last."""
        for at, (device, name) in enumerate(self._index_keys):
            numbers = indices[name]
            if self._index_buffers[at].nbytes < 4 * len(numbers):
                self._index_buffers[at] = device.allocate(8 * len(numbers))
            device.write_indices(self._index_buffers[at], numbers)
        arguments = self._index_buffers + given + self.memory.buffers, self.sizes(counts), self.threads, into
        if not self.offload.run(*arguments):
            self.program.run(*arguments)

    def launches_per_layer(self) -> int:
        """The most launches between two layers' first uses of their caches. With one layer, all the launches."""
        firsts: dict[str, int] = {}
        launched = [(each, self.program.given(part)) for part in self.program.programs for each in part.launches]
        for number, (launch, given) in enumerate(launched):
            for position, _ in launch.buffers:
                if isinstance(position, int) and position < len(given) and given[position] in self._layer_of:
                    firsts.setdefault(self._layer_of[given[position]], number)
        return max((b - a for a, b in itertools.pairwise(firsts.values())), default=len(launched))
