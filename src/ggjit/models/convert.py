"""Opening a model from any source with its weights in a chosen type, and saving that as a GGUF file."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ggjit.dtypes import ALL, BlockFormat, dtype
from ggjit.errors import DTypeError, FileError, FormatError, UnsupportedError
from ggjit.gguf import GGUF, LazyTensors, save_gguf
from ggjit.gguf.files import as_path, quoted
from ggjit.models.checkpoint import ModelFile, read_checkpoint
from ggjit.models.registry import architecture
from ggjit.models.sources import resolve
from ggjit.models.weights import INTEGER_TYPES
from ggjit.ops import Tensor

# The values of `quant`, each with its number in general.file_type.
FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q4_0": 2, "q4_1": 3, "q6_k": 18}
QUANTIZATION_VERSION = 2  # of ggml's block layouts

_NEXT_SMALLER_BLOCK = {"q6_k": "q8_0"}  # tried when a block does not divide the rows; f16 is the last resort
# Matrices that stay f32: routers, where a small error picks another expert, and those that are not multiplied by.
_DELICATE = ("_norm.", "ffn_gate_inp.", "position_embd.", "token_types.", "ssm_conv1d.")


def open_model(source: str | os.PathLike[str], quant: str | None = None) -> ModelFile:
    """The model at `source` (see `resolve`). `quant` is one of `FILE_TYPES`, or None to keep the weights' types."""
    if quant is not None:
        quant = str(quant).lower()
        if any(each == quant and isinstance(each, BlockFormat) and not each.writable for each in ALL):
            raise UnsupportedError(
                f"{quant} is read-only for now; ggjit can convert a model to {', '.join(FILE_TYPES)}"
            )
        if quant not in FILE_TYPES:
            raise DTypeError(f"ggjit cannot convert a model to {quant!r}; it can to {', '.join(FILE_TYPES)}")
    path = resolve(source)
    model = read_checkpoint(path) if path.is_dir() else _read_gguf(path)
    if quant is None:
        return model
    tensors = LazyTensors({name: partial(_converted, model.tensors, name, quant) for name in model.tensors})
    return ModelFile({**model.metadata, "general.file_type": FILE_TYPES[quant]}, tensors)


def convert(
    source: str | os.PathLike[str], output: str | os.PathLike[str], quant: str | None = None, overwrite: bool = False
) -> Path:
    """Write the model at `source` to the GGUF file `output`, holding one tensor in memory at a time."""
    target = as_path(output)
    if os.path.isfile(target) and not overwrite:
        raise FileError(f"{quoted(target)} exists already; choose another name, or pass --overwrite")
    model = open_model(source, quant)
    metadata = {**model.metadata, "general.quantization_version": QUANTIZATION_VERSION}
    if "general.file_type" not in metadata and (main := _main_type(model.tensors)) in FILE_TYPES:
        metadata["general.file_type"] = FILE_TYPES[main]
    save_gguf(target, model.tensors, metadata, progress=True)
    return target


def tensor_type(name: str, shape: tuple[int, ...], quant: str, tied: bool) -> str:
    """The type of one float tensor in a file of type `quant`, as llama.cpp's quantizer chooses it.

    `tied` says that the embedding table is also the output matrix.
    """
    if math.prod(shape[:-1]) == 1 or not name.endswith(".weight") or any(part in name for part in _DELICATE):
        return "f32"
    is_output = name == ("token_embd.weight" if tied else "output.weight")
    # No later layer averages out the output matrix's error, so it gets at least six bits.
    chosen = "q6_k" if is_output and quant in ("q4_0", "q4_1") else quant
    while shape[-1] % dtype(chosen).block:
        chosen = _NEXT_SMALLER_BLOCK.get(chosen, "f16")
    return chosen


def _converted(tensors: Mapping[str, Tensor], name: str, quant: str) -> Tensor:
    tensor = tensors[name]
    chosen = tensor_type(name, tensor.shape, quant, tied="output.weight" not in tensors)
    return tensor if tensor.dtype.name in (chosen, *INTEGER_TYPES) else tensor.astype(chosen)


def _main_type(tensors: Mapping[str, Tensor]) -> str:
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype.name] += math.prod(tensor.shape)
    return max(elements, key=elements.__getitem__, default="f32")


def _read_gguf(path: Path) -> ModelFile:
    file = GGUF(path)
    name, role = file.metadata.get("general.architecture"), file.metadata.get("general.type")
    if role == "adapter":
        raise UnsupportedError(f"{quoted(path)} is an adapter, not a model; merge it into its base model first")
    if role == "mmproj" or name == "clip":
        raise UnsupportedError(f"{quoted(path)} is an image or audio projector; give the language model's own file")
    if not isinstance(name, str):
        raise FormatError(f"{quoted(path)} is not a model: it has no general.architecture")
    architecture(name)
    return ModelFile(file.metadata, file.tensors)
