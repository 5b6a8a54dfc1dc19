"""The loss of packed sequences and its gradient by the LoRA pairs, from programs that serve every length.

Each layer has a forward program, and a backward one that computes the layer again from its inputs. So only what passes
between layers is kept, and all programs share one arena. The head runs on a few labelled rows at a time.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, ops
from ggjit.backends import Buffer, Device
from ggjit.graph import Executable, Node, Shape, dim, placeholder, trace_program
from ggjit.graph.dims import Symbol, bound, resolve
from ggjit.graph.memory_plan import check_room
from ggjit.graph.nodes import ancestry
from ggjit.kernels.matmul.panels import PANEL
from ggjit.kernels.recurrent import spans
from ggjit.nn.lora import TRAINED
from ggjit.ops import Tensor
from ggjit.ops.copies import dup
from ggjit.ops.core.define import full_like, with_gradient
from ggjit.ops.core.tensor import of_node
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.ops.ragged_batch import Spans
from ggjit.runtime.network import STREAM, Batch, Network
from ggjit.training.examples import Sample

Floats = NDArray[np.float32]
LOGITS_BYTES = 64 << 20  # for one chunk of the loss. Its gradient takes as much again.


@dataclass(frozen=True)
class Half:
    """Half of a LoRA pair, as (rank, columns) for A and (rank, rows) for B, and its place among all parameters."""

    name: str  # in an adapter's file
    shape: tuple[int, ...]
    node: Node
    place: slice


@dataclass(frozen=True)
class _Layer:
    inputs: list[Tensor]  # the stream, and what earlier layers carried
    outputs: dict[Node, Tensor]  # by the placeholder under which later layers know each
    halves: list[tuple[Half, Tensor]]


@dataclass(frozen=True)
class _Call:
    program: Executable
    inputs: list[Buffer]
    outputs: list[Buffer]
    gradients: Sequence[tuple[Half, Buffer]] = ()  # among the outputs


class Backprop:
    """`trains` says which matrices get a pair, by name. A pass takes up to `most_tokens`, of any sequences."""

    def __init__(
        self,
        network: Network,
        trains: Callable[[str], bool],
        rank: int,
        gain: float,
        most_tokens: int,
        threads: int | None = None,
    ) -> None:
        self.halves: list[Half] = []
        self.devices = ",".join(each.name for each in network.split.devices)
        self.most_tokens, self._network, self._threads = most_tokens, network, threads
        self._chunk = min(most_tokens, max(LOGITS_BYTES // (4 * network.vocab * PANEL), 1) * PANEL)
        self._dims = dim("tokens", most_tokens), dim("sequences", most_tokens), dim("rows", self._chunk)
        self._buffers: dict[Node, Buffer] = {}  # of every placeholder
        self._indices: dict[str, list[Node]] = defaultdict(list)  # each name's, on every device
        self._arenas: dict[Device, list[Buffer]] = defaultdict(list)
        layers, states = self._trace(trains, rank, gain)
        self._states_gradient = self._argument(states._ref.node.device, states.shape)
        head = self._trace_head(states)
        self._backward = self._compile_backward(layers, states, head)
        self._head, self._score = self._compile(head), self._compile(dict([next(iter(head.items()))]))
        self._forward = [self._compile(each.outputs) for each in layers]
        held = [*((node.device, each) for node, each in self._buffers.items())]
        held += [(device, each) for device, arenas in self._arenas.items() for each in arenas]
        nbytes = sum(each.nbytes for device, each in held if device.maps_files)
        check_room(nbytes, f"training on {most_tokens:,} tokens at a time")

    @property
    def size(self) -> int:
        return self.halves[-1].place.stop if self.halves else 0

    def _argument(self, device: Device, shape: Shape, dtype: dtypes.DType = dtypes.F32) -> Tensor:
        node = placeholder(Node(device, dtype, shape))
        self._buffers[node] = device.allocate(node.nbytes(bound))
        return of_node(node)

    def _index(self, name: str, device: Device, *shape: Any) -> Tensor:
        self._indices[name].append((x := self._argument(device, shape, dtypes.I32))._ref.node)
        return x

    def _batch(self, device: Device) -> Batch:
        t, s, _ = self._dims
        tokens, positions, sequences, short = (
            self._index(name, device, t) for name in ("tokens", "positions", "sequences", "short")
        )
        where = Spans(sequences, self._index("spans", device, s, spans.COLUMNS))
        # Every row is wanted, so `rows` is never read.
        return Batch(
            tokens, positions, tokens, where, {}, {}, short if self._network.short_context else None, cached=False
        )

    def _trace(self, trains: Callable[[str], bool], rank: int, gain: float) -> tuple[list[_Layer], Tensor]:
        """Cuts the network's graph between layers, and gives the last layer's result."""
        layers, halves = list[_Layer](), list[tuple[Half, Tensor]]()

        def half(name: str, columns: int, device: Device) -> Tensor:
            x = self._argument(device, (rank, columns))
            self.halves.append(Half(name, x.shape, x._ref.node, slice(self.size, self.size + x.size)))
            halves.append((self.halves[-1], x))
            return x

        def pair(name: str, rows: int, x: Tensor) -> tuple[Tensor, Tensor] | None:
            if not trains(name):
                return None
            device = x._ref.node.device
            a, b = half(f"{name}.weight.lora_a", x.shape[-1], device), half(f"{name}.weight.lora_b", rows, device)
            return mul_mat_as_stored(a, x) * gain, b

        def cut(inputs: Mapping[str, Tensor], results: Mapping[str, Tensor]) -> dict[str, Tensor]:
            new = {name: x for name, x in results.items() if x is not inputs.get(name)}
            later = {name: self._argument(x._ref.node.device, x.shape) for name, x in new.items()}
            outputs = {later[name]._ref.node: x for name, x in new.items()}
            layers.append(_Layer(list(inputs.values()), outputs, halves.copy()))
            halves.clear()
            return {**results, **later}

        network = self._network
        batches = {device: self._batch(device) for device in network.split.devices}
        values = cut({}, {STREAM: network.embed(batches[network.split.devices[0]])})
        token = TRAINED.set(pair)
        try:
            for number, (layer, device) in enumerate(zip(network.layers, network.split.layers, strict=True)):
                assert device
                batch, moved = batches[device], {name: x.to(device) for name, x in values.items()}
                batch.carried = {name: x for name, x in moved.items() if name != STREAM}
                results = {STREAM: layer(moved[STREAM], batch, number == len(network.layers) - 1), **batch.carried}
                values = cut(values, {n: values[n] if x is moved.get(n) else x for n, x in results.items()})
        finally:
            TRAINED.reset(token)
        return layers, values[STREAM]

    def _trace_head(self, states: Tensor) -> dict[Node, Tensor]:
        """A chunk's summed loss, and the states' gradient with that chunk's rows written."""
        device, count = states._ref.node.device, self._dims[2]
        rows, labels = (self._index(name, device, count) for name in ("rows", "labels"))
        picked = ops.get_rows(states, rows)
        loss = ops.cross_entropy_loss(self._network.head(picked), labels) * rows.shape[0]
        self._loss, written = self._argument(device, ())._ref.node, self._states_gradient
        return {self._loss: loss, written._ref.node: ops.set_rows(written, ops.grad(loss, [picked])[0], rows)}

    def _compile_backward(self, layers: list[_Layer], states: Tensor, head: dict[Node, Tensor]) -> list[_Call]:
        """`found` has the gradient of each value so far. A buffer is used again once it has been read."""
        found, calls = {states._ref.node: self._states_gradient}, list[_Call]()
        spare: dict[tuple[Device, Shape], list[Tensor]] = defaultdict(list)
        for number, layer in reversed(list(enumerate(layers))[1:]):
            given = {node: found.pop(node) for node in layer.outputs if node in found}
            rules = [(layer.outputs[node], lambda _, g=g: g) for node, g in given.items()]
            read = set(ancestry(x._ref.node for x, _ in rules))
            inputs = [x for x in layer.inputs if x._ref.node in read and number > 1]  # the embedding is frozen
            wanted = [*inputs, *(x for _, x in layer.halves)]
            gradients = ops.grad(with_gradient("later layers", full_like(states, 0.0, ()), *rules), wanted)
            outputs, done, targets = dict[Node, Tensor](), list(given.values()), []
            for x, gradient in zip(wanted, gradients, strict=True):
                if (earlier := found.pop(node := x._ref.node, None)) is not None:
                    gradient = gradient + earlier
                    done.append(earlier)
                free = spare[node.device, x.shape]
                targets.append(free.pop() if free else self._argument(node.device, x.shape))
                outputs[targets[-1]._ref.node] = gradient
            found |= {x._ref.node: target for x, target in zip(inputs, targets, strict=False)}
            for x in (*done, *targets[len(inputs) :]):
                spare[x._ref.node.device, x.shape].append(x)
            if not calls:  # the arena that all will share is the largest that these need
                self._compile(head), self._compile(outputs)
                for arenas in self._arenas.values():
                    arenas[:] = sorted(arenas, key=lambda each: each.nbytes)[-1:]
            call = self._compile(outputs)
            results = [self._buffers[each._ref.node] for each in targets[len(inputs) :]]
            calls.append(replace(call, gradients=list(zip((each for each, _ in layer.halves), results, strict=True))))
        return calls

    def _compile(self, outputs: Mapping[Node, Tensor]) -> _Call:
        """A program that leaves each tensor in its placeholder's buffer. One that reads that buffer updates it."""
        nodes: list[Node] = []
        for x in outputs.values():
            is_own = x._ref.node.op and x._ref.is_reshaped_whole and x._ref.node not in nodes
            nodes.append((x if is_own else dup(x))._ref.node)
        inputs = [node for node in ancestry(nodes) if node in self._buffers]
        program = trace_program(inputs, nodes, [n for n in outputs if n in inputs], self._arenas[nodes[0].device])
        fresh = [self._buffers[node] for node in outputs if node not in inputs]
        return _Call(program, [self._buffers[node] for node in inputs], fresh)

    def load(self, parameters: Floats) -> None:
        for half in self.halves:
            half.node.device.write(self._buffers[half.node], parameters[half.place].view(np.uint8))

    def __call__(self, samples: Sequence[Sample], gradient: Floats | None = None) -> float:
        """The sum of the losses at all labelled tokens. Its gradient is added to `gradient`."""
        passes: list[list[Sample]] = []
        for sample in sorted(samples, key=lambda each: -len(each.ids)):  # first fit
            room = self.most_tokens - (len(sample.ids) - 1)
            if not (fit := next((p for p in passes if sum(len(each.ids) - 1 for each in p) <= room), [])):
                passes.append(fit)
            fit.append(sample)
        return sum(self._pass(each, gradient) for each in passes)

    def _pass(self, samples: Sequence[Sample], gradient: Floats | None) -> float:
        lengths = [len(each.ids) - 1 for each in samples]  # a last token is only a label
        short = [length < self._network.short_context for length in lengths]
        self._write(
            tokens=np.concatenate([each.ids[:-1] for each in samples]),
            positions=np.concatenate([np.arange(length) for length in lengths]),
            sequences=np.repeat(np.arange(len(samples)), lengths),
            short=np.repeat(short, lengths),
            spans=[(first, n, 0, 0) for first, n in zip(itertools.accumulate([0, *lengths]), lengths, strict=False)],
        )
        rows = np.flatnonzero(np.concatenate([each.labelled[1:] for each in samples]))
        labels, total = np.concatenate([each.ids[1:] for each in samples])[rows], 0.0
        t, s, r = (each.symbols[0] for each in self._dims)
        sizes = {t: sum(lengths), s: len(samples)}
        for call in self._forward:
            self._run(call, sizes)
        if gradient is not None:
            node = self._states_gradient._ref.node
            node.device.write(self._buffers[node], np.zeros(node.nbytes(lambda n: resolve(n, sizes)), np.uint8))
        for first in range(0, len(rows), self._chunk):
            self._write(rows=(some := rows[first : first + self._chunk]), labels=labels[first : first + self._chunk])
            self._run(self._score if gradient is None else self._head, sizes | {r: len(some)})
            total += float(self._loss.device.read(self._buffers[self._loss], 4).view(np.float32)[0])
        if gradient is not None:
            for call in self._backward:
                self._run(call, sizes)
                for half, buffer in call.gradients:
                    gradient[half.place] += half.node.device.read(buffer, half.node.nbytes(bound)).view(np.float32)
        return total

    def _write(self, **indices: Any) -> None:
        for name, numbers in indices.items():
            for node in self._indices[name]:
                node.device.write(self._buffers[node], np.array(numbers, np.int32).reshape(-1).view(np.uint8))

    def _run(self, call: _Call, sizes: Mapping[Symbol, int]) -> None:
        call.program.run(call.inputs, sizes, self._threads, call.outputs)
