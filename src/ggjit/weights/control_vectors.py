"""Reads control vectors, as llama.cpp's llama-cvector-generator and repeng write them."""

import numbers
import os
import re
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ggjit.errors import ArgumentError, FormatError, ShapeError, quoted
from ggjit.gguf import GGUF
from ggjit.gguf.files import as_path
from ggjit.weights.lora import Adapter, Location, finite_values


def check_layers(layers: Any, has_vectors: bool) -> None:
    if layers is None:
        return
    whole = isinstance(layers, list | tuple) and all(isinstance(each, numbers.Integral) for each in layers)
    if not (whole and len(layers) == 2 and 0 <= layers[0] <= layers[1]):
        raise ArgumentError(f"the control vectors' layers must be (first, last), such as (10, 20), not {layers!r:.60}")
    if not has_vectors:
        raise ArgumentError("a range of layers is for control vectors, and none was given")


def read_control_vector(source: Location, scale: float, layers: tuple[int, int] | None) -> Adapter:
    """Keeps the directions for `layers`, which includes both ends."""
    path, directions = as_path(source), {}
    file = GGUF(path)
    for name in file.tensors:
        if not (found := re.fullmatch(r"direction\.(0|[1-9][0-9]{0,8})", name)):
            raise FormatError(f"{quoted(path)} is not a control vector: its tensor {quoted(name)} is no direction.N")
        if not (layer := int(found[1])):
            raise FormatError(f"{quoted(path)} has direction.0, but a control vector's directions are numbered from 1")
        if layers is None or layers[0] <= layer <= layers[1]:
            directions[layer] = finite_values(file.tensors[name], name, path)
    if not directions:
        within = f" for layers {layers[0]} to {layers[1]}" if layers else ""
        raise FormatError(f"the control vector {quoted(path)} has no direction{within}")
    return Adapter(path, os.fsdecode(source), path.stem, None, scale, directions=directions)


def directions_by_layer(adapters: Sequence[Adapter], layers: int, width: int) -> list[dict[int, NDArray[Any]]]:
    """What is added to each layer's output, by the number of its adapter."""
    for adapter in adapters:
        subject, advice = f"the control vector {quoted(adapter.path)}", "it may have been made for another model"
        for layer, direction in adapter.directions.items():
            if direction.shape != (width,):
                raise ShapeError(
                    f"{subject} has direction.{layer} in shape {direction.shape}, "
                    f"but the model's width is {width}; {advice}"
                )
        if (last := max(adapter.directions, default=0)) >= layers:
            raise ShapeError(
                f"{subject} has directions up to layer {last}, but the model's layers are 0 to {layers - 1}; {advice}. "
                "If not, give a range of layers that leaves those out"
            )
    return [{n: a.directions[at] for n, a in enumerate(adapters) if at in a.directions} for at in range(layers)]
