"""Turns a step into a compiled kernel and its arguments. This decides what a kernel is specialized on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ggjit import lang
from ggjit.backends import Device
from ggjit.graph.dims import Dim, Size
from ggjit.graph.fusion import Step
from ggjit.graph.nodes import Node
from ggjit.kernels.sources import Arg, Carried, Computed, Source, Stored
from ggjit.lang import Capabilities, Kernel


@dataclass(frozen=True)
class Lowered:
    kernel: Kernel
    buffers: tuple[Node, ...]
    scalars: tuple[float | Size, ...]


def lower(step: Step, device: Device, specialize: bool) -> Lowered:
    """With `specialize`, every size that is not symbolic is built into the kernel; without, sizes are arguments."""
    assert step.template is not None
    binder = _Binder(specialize)
    arguments = (*map(binder.source, (step.output, *step.inputs)), *map(binder.number, step.scalars))
    kernel = _build(step.name, step.template, arguments, step.options, device.caps)
    device.compile(kernel)
    return Lowered(kernel, tuple(binder.buffers), tuple(binder.scalars))


@lru_cache(maxsize=4096)
def _build(
    name: str, template: Callable[..., None], arguments: tuple[Any, ...], options: tuple[Any, ...], caps: Capabilities
) -> Kernel:
    return lang.build(name, caps, lambda: template(*arguments, **dict(options)))


class _Binder:
    def __init__(self, specialize: bool) -> None:
        self.specialize = specialize
        self.buffers: dict[Node, int] = {}
        self.scalars: list[float | Size] = []

    def number(self, number: float | Size, block: int = 1) -> Arg | int:
        """Where `block` divides a size, the kernel is told so, and finds whole blocks without a division for each lane."""
        if isinstance(number, int) and self.specialize:
            return number
        self.scalars.append(number)
        if isinstance(number, float):
            return Arg(len(self.scalars) - 1, is_float=True)
        multiple = abs(number.factor) if isinstance(number, Dim) else block if number % block == 0 else 1
        return Arg(len(self.scalars) - 1, multiple)

    def source(self, source: Source) -> Source:
        block = source.dtype.block
        shape = (*map(self.number, source.shape[:-1]), self.number(source.shape[-1], block))
        if isinstance(source, Carried):
            return Carried(source.dtype, shape)
        if isinstance(source, Computed):
            operands, scalars = tuple(map(self.source, source.operands)), tuple(map(self.number, source.scalars))
            return Computed(source.formula, source.dtype, shape, operands, scalars)
        *outer, inner = source.strides  # the innermost decides between a vector load, a broadcast and a gather
        strides = (*(self.number(stride, block) for stride in outer), inner if inner in (0, 1) else self.number(inner))
        position = self.buffers.setdefault(source.buffer, len(self.buffers))
        return Stored(position, source.dtype, source.layout, shape, strides, self.number(source.offset, block))
