"""Reading a Hugging Face folder as though it were a GGUF file."""

import fnmatch
import json
import math
import mmap
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ggjit import ops
from ggjit.errors import DTypeError, FileError, FormatError, NotFoundError, UnsupportedError
from ggjit.gguf import LazyTensors, TensorInfo, spec
from ggjit.gguf.files import map_file, quoted
from ggjit.gguf.header import check_extents, is_addressable
from ggjit.gguf.reader import mapped_tensor
from ggjit.models import mxfp4
from ggjit.models.adapters import Adapter
from ggjit.models.mapping import CheckpointMapping, Config, Translation, Weight
from ggjit.models.pooling import pooling_settings
from ggjit.models.registry import architecture_for
from ggjit.ops import Tensor
from ggjit.text import tokenizer_metadata

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 1 << 25  # the index of the largest published models takes under half of this

_FLOAT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
_BYTES = {**_FLOAT_BYTES, "u8": 1}


@dataclass(frozen=True)
class ModelFile:
    """A model under GGUF's names and conventions, whatever it was read from. Each tensor is made at its lookup."""

    metadata: dict[str, Any]
    tensors: Mapping[str, Tensor]
    adapters: tuple[Adapter, ...] = ()  # to be applied when it runs


@dataclass(frozen=True)
class _Stored:
    data: mmap.mmap
    info: TensorInfo


def read_checkpoint(folder: Path) -> ModelFile:
    """The model in `folder`. Every tensor's presence, shape, type and place is checked now; none is read."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise FileError(f"cannot read {quoted(folder)}: {error.strerror}") from error
    check_listing(names, quoted(folder))
    mapping, translation = translate(folder)
    stored = {_renamed(name, translation.prefixes): each for name, each in _map_weights(folder).items()}

    makers: dict[str, Callable[[], Tensor]] = {
        name: partial(ops.tensor, array) for name, array in translation.computed.items()
    }
    used: set[str] = set()
    for weight in translation.weights:
        if weight.name not in makers and not stored.keys().isdisjoint(weight.sources):
            for source in weight.sources:
                if source not in stored:
                    raise FormatError(f"{quoted(folder)} lacks the tensor {source!r}")
                _check(weight, source, stored[source].info, folder)
            makers[weight.name] = partial(_weight, weight, [stored[source] for source in weight.sources])
            used.update(weight.sources)
    for weight in translation.weights:
        if weight.name not in makers and not weight.optional:
            choices = " or ".join(repr(each.sources[0]) for each in translation.weights if each.name == weight.name)
            raise FormatError(f"{quoted(folder)} lacks the tensor {choices}")
    for name in sorted(stored.keys() - used):
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in translation.ignored):
            raise UnsupportedError(
                f"{quoted(folder)} has the tensor {quoted(name)}, for which a {mapping.architecture} model "
                f"with its {CONFIG} has no place"
            )

    settings = {**translation.settings, **pooling_settings(folder)}
    metadata = {
        "general.architecture": mapping.architecture,
        "general.type": "model",
        "general.name": _model_name(folder),
        **{f"{mapping.architecture}.{key}": value for key, value in settings.items()},
        **tokenizer_metadata(folder, translation.settings["vocab_size"], mapping.gemma4_tokenizer),
    }
    return ModelFile(metadata, LazyTensors(makers))


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def check_listing(names: Collection[str], place: str) -> None:
    """Refuse a folder or repository whose file names show that it holds no checkpoint that we can read."""
    if CONFIG not in names:
        if "adapter_config.json" in names:
            raise UnsupportedError(
                f"{place} holds an adapter, not a model; convert it with llama.cpp's convert_lora_to_gguf.py, "
                "and give the result to its base model with --lora or lora="
            )
        raise NotFoundError(f"{place} holds no model: it has neither a {CONFIG} nor a .gguf file")
    if WEIGHTS not in names and INDEX not in names:
        for name in sorted(names):
            if name.endswith((".bin", ".pt", ".pth", ".ckpt")) and name != "training_args.bin":
                raise UnsupportedError(
                    f"{place} has its weights as a pickle ({quoted(name)}), which can run code and is never loaded; "
                    "get a safetensors or GGUF version"
                )
        raise NotFoundError(f"{place} has no weights: it lacks both {WEIGHTS} and {INDEX}")


def translate(folder: Path) -> tuple[CheckpointMapping, Translation]:
    """What the folder's config says, in GGUF's terms. This needs no weights."""
    config = Config(read_json(folder / CONFIG), quoted(folder / CONFIG))
    mapping: CheckpointMapping = architecture_for(config).CHECKPOINT
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unnamed method")
        if method not in mapping.quant_methods:
            raise UnsupportedError(
                f"{config.origin} has a quantization_config ({method!r:.40}); get the unquantized checkpoint or a GGUF"
            )
    return mapping, mapping.translate(config)


def weight_files(folder: Path) -> list[str]:
    """The names of the folder's safetensors files: those that its index lists, if it is sharded."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise FormatError(f"{quoted(folder / INDEX)} has no weight_map")
    for name in places.values():
        if not isinstance(name, str) or not name.endswith(".safetensors") or set(name) & set("/\\:\0"):
            raise FormatError(f"{quoted(folder / INDEX)} lists {name!r:.80}, which is not a safetensors file beside it")
    return sorted(set(places.values()))


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which may have a byte-order mark."""
    with map_file(path) as data:
        return _parse_json(data, 0, len(data), path)


def _parse_json(data: mmap.mmap, start: int, size: int, path: Path) -> dict[str, Any]:
    if size > MAX_JSON_BYTES:
        raise FormatError(f"{quoted(path)} claims {size:,} bytes of JSON, and the limit is {MAX_JSON_BYTES:,}")
    if start + size > len(data):
        missing = start + size - len(data)
        raise FormatError(
            f"{quoted(path)} is cut off in its header, with at least {missing:,} bytes missing; download it again"
        )
    try:
        value = json.loads(data[start : start + size])
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{quoted(path)} does not hold valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{quoted(path)} does not hold a JSON object")
    return value


def _map_weights(folder: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for file_name in weight_files(folder):
        path = folder / file_name
        data = map_file(path)
        size = int.from_bytes(data[:8], "little")
        entries = _parse_json(data, 8, size, path)
        entries.pop("__metadata__", None)
        infos = {name: _info(name, entry, 8 + size, path) for name, entry in entries.items()}
        check_extents(infos, len(data), path)
        for name, info in infos.items():
            if name in stored:
                raise FormatError(f"{quoted(path)} repeats the tensor {quoted(name)} of an earlier shard")
            stored[name] = _Stored(data, info)
    return stored


def _info(name: str, entry: object, start: int, path: Path) -> TensorInfo:
    damaged = f"{quoted(path)} is damaged: the tensor {quoted(name)}"
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
            len(shape) <= spec.MAX_AXES
            and all(type(size) is int and size >= 0 for size in shape)
            and is_addressable(tuple(shape))
            and 0 <= begin <= end < 1 << 63
        ):
            info = TensorInfo(name, tuple(shape), kind.lower(), end - begin, start + begin)
        case _:
            raise FormatError(f"{damaged} has an invalid type, shape or place")
    if info.type in _BYTES and info.nbytes != math.prod(info.shape) * _BYTES[info.type]:
        raise FormatError(f"{damaged} takes {info.nbytes:,} bytes, which is not {info.type} of shape {info.shape}")
    return info


def _check(weight: Weight, source: str, info: TensorInfo, folder: Path) -> None:
    subject = f"the tensor {info.name!r} in {quoted(folder)}"
    if not (info.type == "u8" if weight.mxfp4 else info.type in _FLOAT_BYTES):
        wanted = "MXFP4 as U8" if weight.mxfp4 else "F16, BF16, F32 and F64"
        raise DTypeError(f"{subject} is stored as {quoted(info.type.upper())}; ggjit reads {wanted}")
    shape = mxfp4.stored_shapes(weight.shape)[weight.sources.index(source)] if weight.mxfp4 else weight.shape_of(source)
    if info.shape != shape:
        raise FormatError(f"{subject} has shape {info.shape}, but its {CONFIG} calls for {shape}")


def _weight(weight: Weight, stored: list[_Stored]) -> Tensor:
    if weight.mxfp4:  # whose transform picks the same rows of both sources
        parts = [mapped_tensor(each.data, replace(each.info, type="i8")) for each in stored]
        return mxfp4.joined(*(map(weight.transform, parts) if weight.transform else parts))
    sources = [mapped_tensor(each.data, each.info) for each in stored]
    tensor = weight.transform(*sources) if weight.transform else sources[0]
    # ggml adds and multiplies by norms and biases only in f32, and has no products in f64.
    return tensor.astype("f32") if len(tensor.shape) < 2 or tensor.dtype == "f64" else tensor


def _model_name(folder: Path) -> str:
    """The folder's name; but in the hub's cache that is a commit, under "models--owner--name/snapshots"."""
    folder = folder.resolve()
    return folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
