"""`Tower` is what a file in `towers/` loads: an image's processor and its encoder. `TowerRunner` runs the encoder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Buffer, Device
from ggjit.errors import FormatError, UnsupportedError, quoted
from ggjit.graph import Executable, Node, Shape, dim, placeholder, trace_program
from ggjit.ops import Tensor
from ggjit.ops.copies import writable
from ggjit.ops.core.tensor import of_node
from ggjit.runtime.image_spans import ImageInput, Span
from ggjit.runtime.layer_split import Split
from ggjit.runtime.model_loader import Weights
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import Settings
from ggjit.weights.mmproj import projector_type, tower_module

if TYPE_CHECKING:
    from PIL.Image import Image

FIRST_PATCHES = 4096  # the programs are first planned for this many patches, and traced again for more

# The input of one run of the encoder. Every array has a row for each patch. "pixels" is uint8, with each patch's
# channels one after another, and the encoder gets it normalized. The others become i32 or f32.
Patches = Mapping[str, NDArray[Any]]
# From the input and all that earlier stages returned, to what is new or changed. Each is a program of its own.
Stage = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Tower:
    marker: str  # the token that the chat template writes for an image, and that `layout` replaces
    layout: Callable[[int, int], Sequence[str | Span]]  # from an image's width and height alone
    patches: Callable[[Image], Sequence[Patches]]  # from an RGB image. The runs' results fill its spans in order.
    merge: int  # the patches that make one token, which are adjacent rows
    stages: Sequence[Stage]  # the last returns "x": (tokens, (1 + deepstack) * the decoder's width)
    decoder: ImageInput = field(default_factory=ImageInput)
    around: tuple[str, str] = ("", "")  # what the chat template writes before and after `marker`


def load_tower(file: ModelFile, device: Device | None, repack: bool = True) -> Tower:
    """With no device, the file is only checked, and the result can process images but not encode them."""
    weights = _weights(file, device, repack)
    tower: Tower = tower_module(projector_type(file.metadata)).load(weights)
    weights.pass_over("a.", "mm.a.")  # an audio encoder
    if unused := sorted(weights.unused):
        raise UnsupportedError(f"the image encoder has tensors that ggjit would not use, such as {quoted(unused[0])}")
    return replace(tower, decoder=replace(tower.decoder, width=weights.settings.count("projection_dim")))


def _weights(file: ModelFile, device: Device | None, repack: bool) -> Weights:
    """A view whose settings are the clip.* keys less "clip." and "vision.", which gives them a decoder's names."""
    keys = sorted((key for key in file.metadata if key.startswith("clip.")), key=lambda key: ".vision." in key)
    own = {f"clip.vision.{key.removeprefix('clip.').removeprefix('vision.')}": file.metadata[key] for key in keys}
    own |= {"general.architecture": "clip.vision", "clip.vision.context_length": 1}
    return Weights(ModelFile(own, file.tensors), Split((device,)), repack, None, dtypes.F16)


def _per_channel(settings: Settings, key: str) -> NDArray[np.float32]:
    value = settings.get(key)
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(isinstance(each, int | float) for each in values):
        raise settings.invalid(key, value, "three numbers")
    return np.array(values, np.float32)[:, None]


class TowerRunner:
    """It is not thread-safe. The stages' programs share their kernels and their temporaries."""

    def __init__(self, file: ModelFile, device: Device, threads: int | None, repack: bool = True) -> None:
        self._device, self._threads, self.tower = device, threads, load_tower(file, device, repack)
        settings = _weights(file, None, repack).settings
        self._mean, self._std = (_per_channel(settings, f"image_{each}") for each in ("mean", "std"))
        self._columns = self.tower.decoder.columns
        self._most, self._programs = 0, list[tuple[Executable, list[str], list[str]]]()

    def encode(self, runs: Sequence[Patches]) -> Iterator[NDArray[np.float32] | None]:
        """Yields None after each stage, so that other work can go between them, and at last the embeddings."""
        results = []
        for patches in runs:
            arrays = {name: self._converted(name, each) for name, each in patches.items()}
            tokens = len(arrays["pixels"]) // self.tower.merge
            if tokens > self._most:
                self._trace(arrays, max(-(-FIRST_PATCHES // self.tower.merge), 1 << (tokens - 1).bit_length()))
            sizes = {dim("image_tokens", self._most).symbols[0]: tokens}
            state = {name: self._device.upload(each.reshape(-1).view(np.uint8)) for name, each in arrays.items()}
            for program, given, made in self._programs:
                state |= zip(made, program.run([state[name] for name in given], sizes, self._threads), strict=True)
                yield None
            results.append(self._device.read(state["x"], 4 * tokens * self._columns).view(np.float32))
        embeddings = np.concatenate(results).reshape(-1, self._columns)
        if not np.isfinite(embeddings).all():
            raise FormatError("the image encoder's results are not finite; its weights may be damaged")
        yield embeddings

    def _converted(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if name != "pixels":
            return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)
        channels = array.reshape(len(array), 3, -1) * (1 / (255 * self._std))
        channels -= self._mean / self._std
        return np.ascontiguousarray(channels.reshape(len(array), -1), np.float32)

    def _trace(self, arrays: Mapping[str, NDArray[Any]], most: int) -> None:
        tokens, programs, arenas = dim("image_tokens", most), [], list[Buffer]()
        kinds: dict[str, tuple[dtypes.DType, Shape]] = {
            name: (dtypes.F32 if each.dtype.kind == "f" else dtypes.I32, (tokens * self.tower.merge, *each.shape[1:]))
            for name, each in arrays.items()
        }
        for stage in self.tower.stages:
            given = {name: placeholder(Node(self._device, *kind)) for name, kind in kinds.items()}
            made = {name: writable(name, x) for name, x in stage({n: of_node(x) for n, x in given.items()}).items()}
            program = trace_program(list(given.values()), [x._ref.node for x in made.values()], [], shared=arenas)
            programs.append((program, list(given), list(made)))
            kinds |= {name: (x.dtype, x.shape) for name, x in made.items()}
        assert kinds["x"] == (dtypes.F32, (tokens, self._columns)), "the last stage gives a row for each token"
        vars(self).update(_most=most, _programs=programs)
