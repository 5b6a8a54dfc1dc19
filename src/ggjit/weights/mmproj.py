"""Reads a vision tower as llama.cpp's `mmproj` file has it, from such a file or from a checkpoint."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ggjit import ops
from ggjit.errors import FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf import GGUF, LazyTensors
from ggjit.text.json_files import read_json
from ggjit.weights import checkpoint, fp8
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import CheckpointMapping, Settings
from ggjit.weights.registry import architecture_for
from ggjit.weights.safetensors import read_safetensors

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters
CLIP_MEAN, CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class TowerArchitecture:
    """What a file in `towers/` declares, beside its `load` function."""

    projector_type: str  # llama.cpp's name for it
    model_types: Sequence[str]  # of the checkpoints that have it
    roots: Sequence[str]  # its modules. A tensor's name is taken from there on, less any ".vision_model" within it.
    # From config.json and the processor's settings. The keys of its settings lack "clip.".
    map_checkpoint: Callable[[Settings, Settings], CheckpointMapping]
    decoders: Sequence[str]  # the GGUF architectures that it serves
    # From the tower and the decoder's file, to the tower with what it takes from that file.
    complete: Callable[[ModelFile, ModelFile], ModelFile] | None = None


def _modules() -> Iterator[ModuleType]:
    for found in pkgutil.iter_modules(importlib.import_module("ggjit.towers").__path__):
        yield importlib.import_module(f"ggjit.towers.{found.name}")


def towers() -> Iterator[TowerArchitecture]:
    return (module.TOWER for module in _modules())


def projector_type(metadata: Mapping[str, Any]) -> object:
    return metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type"))


def tower_module(kind: object) -> ModuleType:
    for module in _modules():
        if module.TOWER.projector_type == kind:
            return module
    known = ", ".join(sorted(module.TOWER.projector_type for module in _modules()))
    raise UnsupportedError(f"ggjit does not have the image projector {kind!r:.80}; it has {known}")


def completed(tower: ModelFile, read_model: Callable[[], ModelFile]) -> ModelFile:
    kind: TowerArchitecture = tower_module(projector_type(tower.metadata)).TOWER
    return kind.complete(tower, read_model()) if kind.complete else tower


def read_mmproj(path: Path) -> ModelFile:
    file = GGUF(path)
    if file.metadata.get("general.architecture") != "clip" or not file.metadata.get("clip.has_vision_encoder"):
        raise FormatError(f"{quoted(path)} is not an mmproj file with an image encoder")
    return ModelFile(file.metadata, file.tensors, paths=file.paths)


def tower_of(folder: Path) -> TowerArchitecture | None:
    """The kind of tower that a checkpoint's config describes, if it describes one."""
    config = checkpoint.read_config(folder)
    if not config.get("vision_config"):
        return None
    _, model_type = architecture_for(config)
    if tower := next((each for each in towers() if model_type in each.model_types), None):
        return tower
    raise UnsupportedError(f"ggjit reads only text with a {model_type!r:.80} model: it lacks its image encoder")


def read_tower(folder: Path, tower: TowerArchitecture) -> ModelFile:
    config, own = checkpoint.read_config(folder), {}
    for name, each in fp8.with_scales(read_safetensors(folder), config, "f16").items():
        if found := re.search(rf"(?:^|\.)((?:{'|'.join(tower.roots)})\..*)", name):
            own[found[1].replace(".vision_model.", ".")] = each
    if not own:
        raise NotFoundError(f"{quoted(folder)} was saved without its image encoder")
    mapping = tower.map_checkpoint(config, _processor(folder))
    loaders = checkpoint.tensor_loaders(
        folder, own, mapping.weights, [*mapping.ignored, *fp8.UNUSED], "the image encoder"
    )
    loaders |= {name: partial(ops.tensor, array) for name, array in mapping.computed.items()}
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": checkpoint.model_name(folder),
        "clip.has_vision_encoder": True,
        "clip.projector_type": tower.projector_type,
        **{f"clip.{key}": value for key, value in mapping.settings.items()},
    }
    return ModelFile(metadata, LazyTensors(loaders), paths=(folder,))


def _processor(folder: Path) -> Settings:
    """The image processor's settings, which newer checkpoints nest among the processor's own."""
    older, newer = (Settings(read_json(folder / name) if (folder / name).exists() else {}) for name in PROCESSOR_FILES)
    if not (values := newer.section("image_processor").values or older.values):
        raise NotFoundError(f"{quoted(folder)} lacks {PROCESSOR_FILES[0]}, which images need; download that too")
    return Settings({**newer.values, **values}, f"the image processor's config in {quoted(folder)}")


def pixel_settings(processor: Settings, mean: list[float], std: list[float], resample: int) -> dict[str, Any]:
    """The keys for normalizing and resampling, given transformers' defaults. The mean is of values from 0 to 1."""

    def channels(key: str, default: list[float]) -> list[float]:
        value = processor.get(key, default)
        values = value if isinstance(value, list) else [value] * 3
        if len(values) != 3 or not all(isinstance(each, int | float) for each in values):
            raise processor.invalid(key, value, "three numbers")
        return values

    normalizes = processor.flag("do_normalize", True)
    mean, std = (channels("image_mean", mean), channels("image_std", std)) if normalizes else ([0.0] * 3, [1.0] * 3)
    scale = 255 * processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 255
    return {
        "vision.image_mean": [each / scale for each in mean],
        "vision.image_std": [each / scale for each in std],
        "vision.resample": resampling(processor, resample),
    }


def resampling(settings: Settings, default: int) -> int:
    """Pillow's filter. llama.cpp's converter does not record it."""
    return settings.count("resample", default, least=0, most=5)


def misfit(model: Mapping[str, Any], mmproj: Mapping[str, Any]) -> str | None:
    """Why the metadata of an mmproj file shows that it is not this model's, if it does."""
    name, kind = model["general.architecture"], projector_type(mmproj)
    if name not in tower_module(kind).TOWER.decoders:
        return f"its projector is {kind!r}, and the model's architecture is {name!r}"
    if (given := mmproj.get("clip.vision.projection_dim")) != (width := model.get(f"{name}.embedding_length")):
        return f"its embeddings have {given!r:.20} elements, and the model's have {width}"
    return None
