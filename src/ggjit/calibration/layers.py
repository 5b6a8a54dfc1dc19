"""Runs a model on the CPU a layer at a time, and shows what each matrix is multiplied by.

A layer is loaded as a pipeline's stage would be, and its matmuls are found in the traced graph. So no architecture
knows that it is observed, and only one layer's weights are in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Device, get_device
from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.gguf import LazyTensors
from ggjit.graph import Node, Ref, Shape, dims
from ggjit.graph.nodes import ancestry
from ggjit.ops import Tensor
from ggjit.ops.copies import dup
from ggjit.ops.core.tensor import of_node
from ggjit.runtime.executor import load_network
from ggjit.runtime.kv_cache import FIRST_PAGES, ZERO_SLOT
from ggjit.runtime.layer_split import Split
from ggjit.runtime.model_loader import layer_count, trained_context
from ggjit.runtime.model_runner import MAX_TOKENS, ModelRunner
from ggjit.runtime.network import Batch, Network
from ggjit.system.progress import track
from ggjit.text import Tokenizer
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import OUTPUT, TABLE

Floats = NDArray[np.float32]
Arrays = dict[str, Floats]
Run = Callable[[list[int], Arrays], Arrays]  # a traced layer, on a window and its values in a `Stream`


def windows(file: ModelFile, text: str, size: int = MAX_TOKENS) -> list[list[int]]:
    """The text's tokens, cut into sequences that each fit one pass and start as a text does."""
    tokenizer, size = Tokenizer(file.metadata), min(size, MAX_TOKENS, trained_context(file))
    start = [token for token in tokenizer.encode("") if token == tokenizer.bos][: size - 1]
    ids, step = tokenizer.encode(text, add_special=False, parse_special=True), size - len(start)
    if not text.strip() or not ids:
        raise ArgumentError("the text is empty; give some like that which the model will read, such as 100 kB of it")
    return [start + ids[at : at + step] for at in range(0, len(ids), step)]


def spread(windows: Sequence[list[int]], most: int) -> list[list[int]]:
    """At most so many of the windows, evenly spaced."""
    count = min(most, len(windows))
    return [windows[(2 * at + 1) * len(windows) // (2 * count)] for at in range(count)]


class Stream:
    """What one layer hands the next, for each window. Before the first layer there are only the tokens."""

    def __init__(self, windows: Sequence[list[int]]) -> None:
        self.windows, self.values = windows, [Arrays() for _ in windows]
        self.shapes: Mapping[str, Shape] = {}

    def copy(self) -> Stream:
        other = Stream(self.windows)
        other.values, other.shapes = list(self.values), self.shapes
        return other

    def through(self, layer: Layer, run: Run) -> Iterator[Arrays]:
        """Yields each window's results, and keeps in place of its values those that the layer hands on."""
        for at, window in enumerate(self.windows):
            arrays = run(window, self.values[at])
            self.values[at] = {name: arrays[name] for name in layer.shapes if name in arrays}
            yield arrays
        self.shapes = layer.shapes


@dataclass(frozen=True)
class Matmul:
    """The matrices that share an input, in a traced layer."""

    names: tuple[str, ...]
    x: Tensor  # (..., K), or for experts (tokens, 1 or slots, K)
    slots: int = 0  # for experts, how many each token uses
    ids: Tensor | None = None  # of those experts. Without them, slot i uses matrix i, as an attention head does.
    residual: Tensor | None = None  # the stream to which a lone matrix's result is added, after that sum

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """What `rows` needs."""
        return {f"{prefix}x": self.x} | ({} if self.ids is None else {f"{prefix}ids": self.ids})

    def rows(self, arrays: Arrays, prefix: str = "") -> tuple[Floats, NDArray[np.intp] | None]:
        """The (N, K) inputs, and each one's expert."""
        x = arrays[f"{prefix}x"]
        if not self.slots:
            return x.reshape(-1, x.shape[-1]), None
        slots = np.arange(self.slots)
        ids = np.tile(slots, len(x)) if self.ids is None else arrays[f"{prefix}ids"].ravel().astype(np.intp)
        return x[:, slots % x.shape[1]].reshape(len(ids), -1)[ids >= 0], ids[ids >= 0]


# From a layer's matmuls, in order, and the tensors that it hands on, to the tensors that are wanted.
Select = Callable[[list[Matmul], dict[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class _Observed(Network):
    select: Callable[[dict[str, Tensor], list[Tensor]], dict[str, Tensor]] | None = None

    def __call__(self, batches: Mapping[Device, Batch], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.select
        results = super().__call__(batches, given)
        return self.select(results, list(batches[get_device()].states.values()))


class Layer:
    """One layer of a model. The first also looks up the tokens, and the one after the last is the head."""

    def __init__(self, file: ModelFile, index: int) -> None:
        self.file, self.index, self._count = file, index, layer_count(file)
        self.is_head = index == self._count
        self.matmuls: list[Matmul] = []  # of the latest trace
        self.shapes: Mapping[str, Shape] = {}  # of what it hands on
        self.tensor = cache(partial(_in_own_node, file, (TABLE, OUTPUT) if self.is_head else (f"blk.{index}.",)))

    def trace(self, shapes: Mapping[str, Shape], select: Select, replaced: Mapping[str, Tensor] = {}) -> Run:
        """Compiles what `select` picks, for a stream of these shapes. `replaced` has weights to use instead."""
        own = min(self.index, self._count - 1)
        tensors = LazyTensors(
            {name: partial(self.tensor, name) for name in self.file.tensors}
            | {name: partial(replaced.__getitem__, name) for name in replaced}
        )
        split = Split(tuple(get_device() if number == own else None for number in range(self._count)))
        context = min(trained_context(self.file), MAX_TOKENS)
        network = load_network(replace(self.file, tensors=tensors), split, False, context, dtypes.F32)
        if network.audio:
            raise UnsupportedError("a speech model cannot be calibrated on text")
        if self.is_head:
            network = replace(network, layers=[lambda x, *_: x] * self._count, declared={}, control_vectors={})
        else:
            network = replace(network, head=lambda x: x)

        def selected(results: dict[str, Tensor], states: list[Tensor]) -> dict[str, Tensor]:
            names = {tensor._ref.node: name for name, tensor in tensors.items()}
            self.matmuls = _find_matmuls(ancestry(x._ref.node for x in (*results.values(), *states)), names)
            self.shapes = {name: x.shape for name, x in results.items()}
            return {name: dup(x.astype("f32")) for name, x in select(self.matmuls, results).items()}

        parts: dict[str, Any] = {each.name: getattr(network, each.name) for each in fields(network)}
        runner = ModelRunner(_Observed(**parts, select=selected), None, shapes)
        return partial(_run, runner)

    def results(self, stream: Stream, replaced: Mapping[str, Tensor] = {}) -> Run:
        """Compiles the whole layer."""
        return self.trace(stream.shapes, lambda _, results: results, replaced)

    def advance(self, stream: Stream, run: Run) -> None:
        """Moves the stream past this layer."""
        for _ in stream.through(self, run):
            pass

    def observe(self, stream: Stream) -> Iterator[tuple[Matmul, Floats, NDArray[np.intp] | None]]:
        """Moves the stream past this layer, and yields `Matmul.rows` for each window and matmul."""

        def select(matmuls: list[Matmul], results: dict[str, Tensor]) -> dict[str, Tensor]:
            inputs = {key: x for each in matmuls for key, x in each.tensors(each.names[0]).items()}
            return inputs if self.is_head and inputs else inputs | results

        for arrays in stream.through(self, self.trace(stream.shapes, select)):
            yield from ((each, *each.rows(arrays, each.names[0])) for each in self.matmuls)


def layers(file: ModelFile, description: str) -> Iterator[Layer]:
    """Each layer and then the head, under a progress bar."""
    return (Layer(file, index) for index in track(range(layer_count(file) + 1), description))


def observe(
    file: ModelFile, windows: Sequence[list[int]]
) -> Iterator[tuple[tuple[str, ...], Floats, NDArray[np.intp] | None]]:
    """For each layer, window and matmul: the matrices' names, their (N, K) inputs, and each input's expert."""
    stream = Stream(windows)
    for layer in layers(file, "Reading the text"):
        yield from ((matmul.names, x, ids) for matmul, x, ids in layer.observe(stream))


def _in_own_node(file: ModelFile, prefixes: tuple[str, ...], name: str) -> Tensor:
    """A matrix is known by its node, which a checkpoint's may share. A copy also lets go of the file's pages."""
    tensor = file.tensors[name]
    return dup(tensor) if tensor.ndim > 1 and name.startswith(prefixes) else tensor


def _run(runner: ModelRunner, window: list[int], given: Arrays) -> Arrays:
    count, device, pages = len(window), runner.first, list(range(FIRST_PAGES))
    counting, zeros, counts = list(range(count)), [0] * count, (count, count, 1, FIRST_PAGES)
    indices = {"tokens": window, "positions": counting, "rows": counting, "sequences": zeros, "token_types": zeros}
    indices |= {"spans": [0, count, ZERO_SLOT, ZERO_SLOT + 1], "pages": pages, "window": pages, "short": [1] * count}
    sizes = runner.sizes(counts)
    shapes = {name: [dims.resolve(size, sizes) for size in shape] for name, shape in runner.results.items()}
    buffers = [device.allocate(4 * int(np.prod(shape))) for shape in shapes.values()]
    runner.run(indices, counts, [device.upload(each.reshape(-1).view(np.uint8)) for each in given.values()], buffers)
    return {
        name: device.read(buffer, 4 * int(np.prod(shape))).view(np.float32).reshape(shape)
        for (name, shape), buffer in zip(shapes.items(), buffers, strict=True)
    }


def _find_matmuls(nodes: list[Node], names: Mapping[Node, str]) -> list[Matmul]:
    found: dict[tuple[Ref, Node | None], Matmul] = {}
    sums = {ref.node: node for node in nodes if _op(node) == "add" for ref in node.inputs if ref.is_whole}
    seen = set[str]()
    for node in nodes:
        if _op(node) != "mul_mat" or (name := names.get(node.inputs[0].node)) is None or name in seen:
            continue
        w, x, *plan = node.inputs
        if w.view.shape[-1] != w.node.shape[-1] or len(w.node.shape) != 2 + len(plan):
            continue
        seen.add(name)
        x = x.node.inputs[0] if _op(x.node) == "quantize" else x
        route = plan[0].node if plan else None
        ids = route.inputs[1] if route and _op(route) == "route" else None
        if earlier := found.get(key := (x, ids and ids.node)):
            found[key] = replace(earlier, names=(*earlier.names, name), residual=None)
            continue
        total, residual = node, None
        while total in sums and w.is_whole and not plan:
            total = sums[total]
            if all(each.node.traced for each in total.inputs):  # or it adds a bias
                residual = of_node(total)
        found[key] = Matmul((name,), Tensor(x), dims.bound(node.shape[1]) if plan else 0, ids and Tensor(ids), residual)
    return list(found.values())


def _op(node: Node) -> str | None:
    return node.op.name if node.op else None
