"""Reads the adapters and control vectors that `load` names, and turns a request's choice among them into scales."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggjit.errors import ArgumentError, UnsupportedError, quoted
from ggjit.gguf.files import as_path
from ggjit.weights.checkpoint import PEFT_CONFIG, PEFT_WEIGHTS, ModelFile
from ggjit.weights.control_vectors import check_layers, read_control_vector
from ggjit.weights.lora import Adapter, Location, is_finite, read_lora
from ggjit.weights.peft import PeftAdapter, read_peft
from ggjit.weights.peft_mapping import map_peft
from ggjit.weights.sources import resolve

Scaled = Location | tuple[Location, float]
Lora = Scaled | Sequence[Scaled] | Mapping[Any, float] | None  # what to load
Choice = Lora | int  # among what is loaded: by name, or by number


def read_adapters(
    lora: Lora, control_vectors: Lora = None, layers: tuple[int, int] | None = None
) -> tuple[Adapter | PeftAdapter, ...]:
    """The LoRA adapters and then the control vectors, in the order in which a request's scales are listed."""
    loras, vectors = _scaled("lora", lora), _scaled("control_vectors", control_vectors)
    check_layers(layers, bool(vectors))
    return *(_read(*each) for each in loras), *(read_control_vector(*each, layers) for each in vectors)


def with_adapters(file: ModelFile, adapters: Sequence[Adapter | PeftAdapter]) -> ModelFile:
    """They follow any that came with the model, as an Ollama model's do."""
    mapped = tuple(map_peft(each, file) if isinstance(each, PeftAdapter) else each for each in adapters)
    return replace(file, adapters=file.adapters + mapped)


def _read(source: Location, scale: float) -> Adapter | PeftAdapter:
    """A GGUF file, a PEFT adapter's folder or one of its files, or either kind on the hub."""
    path, given = as_path(source), os.fsdecode(source)
    if not os.path.lexists(path):
        path = resolve(source, adapter=True)
        name = re.split("[@:]", given.strip().rstrip("/").rpartition("/")[2])[0] if path.is_dir() else path.stem
    else:
        path = path.parent if path.name in (PEFT_CONFIG, PEFT_WEIGHTS) else path
        name = os.path.basename(os.path.abspath(path)) if path.is_dir() else path.stem
    if path.suffix == ".safetensors" and not path.is_dir():
        raise UnsupportedError(f"{quoted(path)} is a lone file; give a folder with {PEFT_CONFIG} and {PEFT_WEIGHTS}")
    return (read_peft if path.is_dir() else read_lora)(path, given, name, scale)


def _scaled(option: str, given: Any, numbered: bool = False) -> list[tuple[Any, float]]:
    """The (name, scale) pairs of a name, a pair, a list of those or a dict. With `numbered`, a name may be a number."""

    def is_pair(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) == 2

    if isinstance(given, Mapping):
        items = list(given.items())
    elif is_pair(given) and isinstance(given[0], str | os.PathLike) and isinstance(given[1], numbers.Number):
        items = [given]
    elif isinstance(given, list | tuple):
        if numbered and any(isinstance(each, numbers.Number) for each in given):
            raise ArgumentError(f"{option}={given!r:.60} could list indices or scales; give {{index: scale}}")
        items = list(given)
    else:
        items = [] if given is None else [given]
    pairs = [tuple(each) if is_pair(each) else (each, 1.0) for each in items]
    for name, scale in pairs:
        is_number = isinstance(name, numbers.Integral) and not isinstance(name, bool)
        if not (isinstance(name, str | os.PathLike) or (numbered and is_number)):
            kind = "name or index" if numbered else "path"
            raise ArgumentError(
                f"{option} takes a {kind}, a ({kind}, scale), a list of those or a dict, not {name!r:.80}"
            )
        if not is_finite(scale):
            raise ArgumentError(f"the scale of {quoted(str(name))} must be a finite number, not {scale!r:.40}")
    return [(name, float(scale)) for name, scale in pairs]


@dataclass(frozen=True)
class LoadedAdapter:
    name: str  # the file's stem, or the folder's name
    path: str  # as it was given
    scale: float  # for requests that choose none


class LoadedAdapters:
    """A model's adapters, without their tensors."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.loras, self.control_vectors = (
            tuple(LoadedAdapter(a.name, a.source, a.scale) for a in adapters if bool(a.directions) == steers)
            for steers in (False, True)
        )

    def scales(self, lora: Choice = None, control_vectors: Choice = None) -> tuple[float, ...]:
        """A scale for each adapter, or () for the load's own. Choices that give the same answers give equal tuples."""

        def rounded(lora: Choice, vectors: Choice) -> tuple[float, ...]:
            both = _chosen("lora", self.loras, lora) + _chosen("control_vectors", self.control_vectors, vectors)
            return tuple(float(np.float32(scale)) + 0.0 for scale in both)  # the sum has no negative zero

        if lora is None and control_vectors is None:
            return ()
        return () if (scales := rounded(lora, control_vectors)) == rounded(None, None) else scales


def _chosen(option: str, loaded: Sequence[LoadedAdapter], choice: Choice) -> list[float]:
    if choice is None:
        return [each.scale for each in loaded]
    scales: dict[int, float] = {}
    for name, scale in _scaled(option, () if isinstance(choice, str) and not choice else choice, numbered=True):
        if (number := _number(option, loaded, name)) in scales:
            raise ArgumentError(f"{option} names {quoted(loaded[number].name)} twice")
        scales[number] = scale
    return [scales.get(number, 0.0) for number in range(len(loaded))]


def _number(option: str, loaded: Sequence[LoadedAdapter], name: Location | int) -> int:
    """Only compares names: a request never makes a file open."""
    if isinstance(name, str | os.PathLike):
        name = os.fsdecode(name)
        found = [n for n, each in enumerate(loaded) if os.path.normpath(each.path) == os.path.normpath(name)]
        found = found or [n for n, each in enumerate(loaded) if each.name == name]
    else:
        found = [int(name)] if 0 <= name < len(loaded) else []
    if len(found) > 1:
        raise ArgumentError(f"{option}: {len(found)} that are loaded are called {name!r:.80}; give a path or an index")
    if not found:
        known = ", ".join(f"{number} is {quoted(each.name)}" for number, each in enumerate(loaded)) or "none is"
        raise ArgumentError(f"{option}: {name!r:.80} was not loaded with the model ({known:.300})")
    return found[0]
