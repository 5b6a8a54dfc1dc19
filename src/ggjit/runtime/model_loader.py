"""Loads a model file's tensors onto devices, checking each against the shape that the file's settings imply."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from ggjit.backends import Device, get_device
from ggjit.dtypes import F16, F32, I32, DType
from ggjit.errors import DTypeError, FormatError, ShapeError, UnsupportedError
from ggjit.graph.plan_cache import PlanCache
from ggjit.ops import Tensor, from_bytes
from ggjit.ops.core.creation import materialize
from ggjit.ops.core.weight_packing import materialize_packed
from ggjit.ops.matmul import pack
from ggjit.runtime.kv_cache import FIRST_SIZES, CacheSpec
from ggjit.runtime.layer_split import Split
from ggjit.system.progress import track
from ggjit.weights.checkpoint import HAS_OUTPUT, INTEGER_TYPES, ModelFile
from ggjit.weights.embedding_input import EmbeddingInput
from ggjit.weights.hadamard import Rotation, Rotations
from ggjit.weights.lora import LoraSet
from ggjit.weights.mapping import LONGROPE, MAX_LAYERS, MAX_TABLE_ROWS, OUTPUT, PER_LAYER_TABLE, TABLE, Settings
from ggjit.weights.pooling import RANK, Pooling
from ggjit.weights.unread import NAMESPACES, refuse_unread

# A matrix with one very short side is small in a file, but a pass keeps its long side for each of hundreds of tokens.
MAX_SIDE = 1 << 18
MAX_ROWS = 1 << 22  # of a table of tokens or positions
# An empty cache may take this many bytes plus this multiple of the weights. In published models it is below 1x.
FIRST_CACHE_BYTES, FIRST_CACHE_RATIO = 1 << 27, 4
_TABLES = {TABLE: MAX_ROWS, "position_embd.weight": MAX_ROWS, OUTPUT: MAX_ROWS, PER_LAYER_TABLE: MAX_TABLE_ROWS}


def layer_count(file: ModelFile) -> int:
    """The number of layers, less the multi-token prediction layers that come last in a file."""
    settings = model_settings(file.metadata)
    stored = settings.count("block_count", most=MAX_LAYERS)
    return stored - settings.count("nextn_predict_layers", 0, least=0, most=stored - 1)


def trained_context(file: ModelFile) -> int:
    return model_settings(file.metadata).count("context_length")


def default_cache_type(file: ModelFile) -> DType:
    """f32 for a decoder whose weights are, and else f16. Most encoders are published in f32, but need no more."""
    if model_settings(file.metadata).get("attention.causal") is False:
        return F16
    first = (file.tensors[name] for name in file.tensors if name.startswith("blk.0."))
    return F32 if all(each.dtype in (F32, I32) for each in first) else F16


def model_settings(metadata: Mapping[str, Any]) -> Settings:
    """The keys in the architecture's namespace, less its prefix."""
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    own = {key: value if key.startswith("embed.") else _for_all_layers(key, value) for key, value in own.items()}
    return Settings(own, f"the model's {prefix}* metadata")


def require_output(metadata: Mapping[str, Any]) -> None:
    """GGUF takes a missing output matrix for a tied one, so a checkpoint that has neither says so with this key."""
    if metadata.get(f"{metadata['general.architecture']}.pooling_type") == RANK:
        raise UnsupportedError("this model is a reranker: it gives scores (Model.rerank), not logits or text")
    if not metadata.get(f"{metadata['general.architecture']}.{HAS_OUTPUT}", True):
        raise UnsupportedError(
            "this model was saved without its output matrix (lm_head.weight), and its embeddings are not tied: "
            "it gives embeddings and hidden states, not logits or text"
        )


def find_tensor(tensors: Mapping[str, Tensor], name: str, *shape: int | None, indices: bool = False) -> Tensor:
    """The named tensor, checked against `shape`. A size of None matches any size but 0.

    Leading axes of 1 do not count, as in ggml: llama.cpp's converter writes them, and its quantizer drops them.
    """
    if name not in tensors:
        raise FormatError(f"the model lacks the tensor {name!r}; download or convert it again")
    tensor = tensors[name]
    padded = (1,) * len(shape) + tensor.shape
    extra, sizes = padded[: tensor.ndim], padded[tensor.ndim :]
    if any(n != 1 for n in extra) or any(n != (m or n or 1) for n, m in zip(sizes, shape, strict=True)):
        wanted = ", ".join(str(size or "any") for size in shape)
        raise ShapeError(f"the tensor {name!r} has shape {tensor.shape}, but the model's settings imply ({wanted})")
    if indices and tensor.dtype.name != "i32":
        raise DTypeError(f"the tensor {name!r} holds indices, so it must be i32, not {tensor.dtype.name}")
    if not indices and tensor.dtype.name in INTEGER_TYPES:
        raise DTypeError(f"the tensor {name!r} holds integers ({tensor.dtype.name}), which are not weights")
    for axis, size in enumerate(sizes):
        if size > (most := MAX_SIDE if axis else _TABLES.get(name, MAX_SIDE)):
            raise UnsupportedError(f"the tensor {name!r} has an axis of {size:,}, and the limit is {most:,}")
    return tensor if sizes == tensor.shape else tensor.reshape(sizes)


def _for_all_layers(key: str, value: object) -> object:
    """A file may give a setting once for each layer, even if they all agree."""
    if not isinstance(value, list) or not value or value.count(value[0]) < len(value):
        return value
    # In a list these are flags, whatever their type. Alone, an integer would be a period.
    return bool(value[0]) if key.endswith("_pattern") and value[0] in (0, 1) else value[0]


def original_context(settings: Settings) -> int:
    """The length that the model was trained on before its RoPE was scaled."""
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


class Weights:
    """A view of a model's tensors, which loads them onto one device.

    An architecture is given the view for the first layer's device. `layers`, `at_output`, `at_experts` and `requiring`
    return other views and leave this one as it is. All views share the record of what has been read and declared.

    A view of a layer that another process holds has no device. It checks tensors but leaves them lazy.
    """

    def __init__(self, file: ModelFile, split: Split, repack: bool, context: int | None, cache_type: DType) -> None:
        self.split, self.repack, self._tensors, self.cache_type = split, repack, file.tensors, cache_type
        self._nextn = file.nextn
        self.index, self._device = 0, split.layers[0]  # of this view's layer
        self._required: tuple[str, ...] = ()
        self.declared: dict[CacheSpec, Device | None] = {}
        self._found: dict[str, int] = {}  # the bytes of each tensor that has been read
        self._skipped, self._plans = set[str](), PlanCache()
        self._architecture, self.settings = file.metadata["general.architecture"], model_settings(file.metadata)
        others = {key: value for key, value in file.metadata.items() if key.startswith(NAMESPACES)}
        self._other_keys = Settings(others, "the model's metadata")
        self._rotations = Rotations(self._other_keys, self.settings, tied=OUTPUT not in file.tensors)
        self.trained_context = self.settings.count("context_length")
        self.context = context or self.trained_context
        self.loras = LoraSet(file.adapters, self._architecture, tied=OUTPUT not in file.tensors)

    @property
    def device(self) -> Device:
        return self._device or get_device()

    @property
    def width(self) -> int:
        return self.settings.count("embedding_length")

    @property
    def rms_eps(self) -> float:
        return self.settings.number("attention.layer_norm_rms_epsilon")

    def _view(self, index: int, device: Device | None, *required: str) -> Weights:
        view = copy.copy(self)
        view.index, view._device, view._required = index, device, self._required + required
        return view

    def _layer_view(self, index: int, device: Device | None) -> Weights:
        view = self._view(index, device)
        view.settings = replace(self.settings, layer=index)
        return view

    def layers(self) -> Iterator[tuple[Weights, str]]:
        """For each layer, a view with its device and its own settings, and the prefix of its tensors' names."""
        indices = range(len(self.split.layers))
        self.pass_over(*(f"blk.{index}." for index in range(len(indices), self.settings.count("block_count"))))
        for index in track(indices, "Loading", after=0.5) if self.split.devices else indices:
            yield self._layer_view(index, self.split.layers[index]), f"blk.{index}"

    def at_output(self) -> Weights:
        return self._view(len(self.split.layers) - 1, self.split.layers[-1])

    @property
    def runs_nextn(self) -> bool:
        """Whether the file has a prediction layer that is wanted. It needs the token table and the output together."""
        layers = self.split.layers
        wanted = self._nextn == "always" or (
            self._nextn == "on a CPU" and all(each.maps_files for each in self.split.devices)
        )
        stored = self.settings.count("block_count") > len(layers) and f"blk.{len(layers)}.nextn.eh_proj.weight" in self
        return wanted and stored and all(layers) and layers[0] is layers[-1]

    def at_nextn(self) -> Weights:
        """The view for the first prediction layer, which declares a cache of its own."""
        layers = self.split.layers
        view = self._layer_view(len(layers), layers[-1])
        view.split, view.declared = Split((*layers, layers[-1]), self.split.cpu_moe), {}
        return view

    def at_experts(self) -> Weights:
        """The view for this layer's experts, which may stay on the CPU."""
        return self._view(self.index, self.split.experts(self.index))

    def on_cpu(self) -> Weights:
        """The view for a tensor of this layer that no GPU should hold."""
        return self._view(self.index, self._device and get_device())

    def dividing(self, name: str, rows: Mapping[str, int], columns: int) -> Weights:
        """A view in which runs of a matrix's rows are matrices too, under the names that are given."""
        whole, start, parts = self.find(f"{name}.weight", sum(rows.values()), columns), 0, {}
        self.loras.regroup(name, rows, columns, fused=False)
        for part, count in rows.items():
            parts[f"{part}.weight"], start = whole[start : start + count], start + count
        view = copy.copy(self)
        view._tensors = ChainMap(parts, cast("dict[str, Tensor]", self._tensors))
        return view

    def requiring(self, *endings: str) -> Weights:
        """A view in which a missing tensor with such a name is an error, even if blocks take it as optional."""
        return self._view(self.index, self._device, *endings)

    def declare(self, state: CacheSpec) -> CacheSpec:
        """Gives a layer's state a place in the cache, on this view's device."""
        self.declared[state] = self._device
        return state

    @property
    def short_context(self) -> int:
        """The most tokens for which LongRoPE's short factors serve, or 0 if every sequence is rotated alike."""
        if not any(name in self for name in LONGROPE):
            return 0
        original = original_context(self.settings)
        return original if original < self.context else 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name.endswith(self._required)

    def pass_over(self, *prefixes: str) -> None:
        """Allows the tensors whose names start so to go unread."""
        self._skipped.update(name for name in self._tensors if name.startswith(prefixes))

    def find(self, name: str, *shape: int | None, indices: bool = False) -> Tensor:
        """`find_tensor`, which also records that the tensor is used. Nothing is loaded yet."""
        tensor = find_tensor(self._tensors, name, *shape, indices=indices)
        self._found[name] = tensor.dtype.nbytes(tensor.size)
        return tensor

    def rotation(self, name: str, columns: int) -> Rotation | None:
        """The Hadamard rotation that the input of the matrix `name` needs, if any."""
        return self._rotations.take(f"{name}.weight", columns, self.device, self.copy)

    def place(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device. On the CPU, a tensor in a mapped file stays there."""
        if not self._device:
            return tensor
        if (node := tensor._ref.node).op:  # convert it now, so that the pages of its source can be released
            tensor = materialize(tensor, node.device is self._device, self._plans)
        return tensor.to(self._device)

    def copy(self, vector: Tensor) -> Tensor:
        """Copies a small tensor out of the file onto the device. This is cheaper than `stack`, which compiles."""
        if not self.split.devices:
            return vector
        return from_bytes(materialize(vector, False, self._plans).tobytes(), vector.dtype, vector.shape, self.device)

    def vector(self, name: str, *shape: int) -> Tensor:
        """Loads a small tensor, such as a bias or a norm's weight."""
        return self.copy(self.find(name, *shape))

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Joins the rows of tensors of one type, and repacks them for the device's matmul."""
        if not self.repack:
            return self.place(*tensors)
        if not self._device:
            return pack(tensors)
        here = [tensor if tensor._ref.node.device is self.device else self.place(tensor) for tensor in tensors]
        return materialize_packed(here, self._plans)

    @property
    def unused(self) -> set[str]:
        return self._tensors.keys() - self._found.keys() - self._skipped

    def check_all_used(self) -> None:
        self.loras.check_all_taken(self._tensors)
        self._rotations.check_all_taken(self._skipped)
        # These are used outside the network, and are checked here with the rest.
        Pooling.load(self.settings, self._tensors, self.find)
        EmbeddingInput.read(self.settings)
        self.settings.read.update((HAS_OUTPUT, "nextn_predict_layers"))
        refuse_unread(self._architecture, self.settings, self._other_keys, self._tensors, self.unused)

    def check_cache(self) -> None:
        """Refuses a small file whose settings ask for a huge cache."""
        first = sum(FIRST_SIZES[state.pool] * state.nbytes for state in self.declared)
        found = sum(self._found.values())
        if first > (most := FIRST_CACHE_BYTES + FIRST_CACHE_RATIO * found):
            raise UnsupportedError(
                f"this model's cache would take {first:,} bytes when empty, "
                f"and the limit beside {found:,} bytes of weights is {most:,}"
            )
