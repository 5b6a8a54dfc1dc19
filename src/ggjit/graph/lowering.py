"""Turns a step into a compiled kernel and its arguments. This decides what a kernel is specialized on."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, cast

from ggjit import lang
from ggjit.backends import Device
from ggjit.backends.device import BuildError, WorkgroupError
from ggjit.errors import OutOfMemoryError
from ggjit.graph import autotune, self_test
from ggjit.graph.dims import Argument, Dim, FloatArgument, Size, bound, multiple, product
from ggjit.graph.fusion import Step
from ggjit.graph.kernel_keys import cached_kernel
from ggjit.graph.nodes import Node
from ggjit.kernels.core.sources import Arg, Carried, Computed, Source, Stored
from ggjit.lang import Capabilities, Kernel
from ggjit.lang.fold import evaluate
from ggjit.lang.ir import Op

LARGEST_32 = (1 << 31) - (1 << 24)  # with room for the threads that run past the end of a tensor

_warned: weakref.WeakSet[Device] = weakref.WeakSet()


@dataclass(frozen=True)
class Rivals:
    """Kernels that give the same bits, compiled only when asked for. The first is the default."""

    subject: str
    names: Sequence[str]
    compile: Callable[[str], Kernel]
    least_size: int = 1  # of a varying argument, for a run's time to count


@dataclass(frozen=True)
class Lowered:
    kernels: tuple[Kernel, ...]  # variants with the same arguments; at any size, only one of them has work to do
    buffers: tuple[Node, ...]
    scalars: tuple[float | Size, ...]
    # If given, the kernels with 32-bit indices run until one of these reaches LARGEST_32, and then those with 64.
    extents: tuple[Size, ...] = ()
    rivals: Mapping[Kernel, Rivals] = field(default_factory=dict)


def lower(step: Step, device: Device, specialize: bool) -> Lowered:
    """With `specialize`, every size that is not symbolic is built into the kernel; without, sizes are arguments."""
    assert step.template is not None
    binder = _Binder(specialize)
    arguments = (*map(binder.source, (step.output, *step.inputs)), *map(binder.number, step.scalars))
    caps = device.caps if device.caps.index == lang.I64 or _fits_32_bits(step, binder) else _widened(device, step)
    template, racing = step.template, autotune.is_racing()
    tuned = step.tuned and autotune.fastest(device, step.tuned, arguments, may_race=specialize)

    def variants(caps: Capabilities) -> Sequence[Callable[..., None]]:
        return tuned.variants(caps, *arguments, **dict(step.options)) if tuned and tuned.variants else ()

    def build(caps: Capabilities) -> list[Kernel]:
        kernels = [_build(step.name, each, arguments, step.options, caps) for each in variants(caps) or [template]]
        sizes = [0 if isinstance(each, Argument) else each for each in binder.scalars]
        if len(kernels) == 1 or any(isinstance(each, Dim) for each in sizes):
            return kernels
        # The sizes are known, so only the variants that have work need be compiled.
        return [each for each in kernels if evaluate(each.tasks, cast("list[float]", sizes))] or kernels[:1]

    uses_matrices = Op.MATRIX in caps.features and variants(caps) != variants(caps.without(Op.MATRIX))
    caps = self_test.verified_caps(device, caps, None if racing else tuned, uses_matrices)  # only a winner is tested
    # A cache's bound is far past its usual size, so the fastest kernels are built for both widths of index.
    both = specialize and caps.index != device.caps.index and variants(caps)
    widths = [replace(caps, index=device.caps.index), caps] if both else [caps]
    kernels = tuple(kernel for each in widths for kernel in _compile(build, device, each))
    rivals, spec = dict[Kernel, Rivals](), (device, step.name, arguments, step.options, caps)
    if specialize and tuned and tuned.rivals:
        for variant in variants(caps):
            templates, least = tuned.rivals(caps, variant)
            if templates:
                default = _build(step.name, variant, arguments, step.options, caps)
                subject = f"{tuned.subject} by {next(iter(templates))}"
                rivals[default] = Rivals(subject, list(templates), partial(_rival, templates, *spec), least)
    extents, rivals = _extents(step, binder) if both else (), {k: v for k, v in rivals.items() if k in kernels}
    return Lowered(kernels, tuple(binder.buffers), tuple(binder.scalars), extents, rivals)


def _rival(
    templates: Mapping[str, Callable[..., None]],
    device: Device,
    name: str,
    arguments: Any,
    options: Any,
    caps: Any,
    which: str,
) -> Kernel:
    device.compile(kernel := _build(name, templates[which], arguments, options, caps))
    return kernel


def _extents(step: Step, binder: _Binder) -> tuple[Size, ...]:
    counts = [product(part.shape) for part in step.sources]
    nbytes = [product((*node.shape, -(-node.dtype.size // node.dtype.block))) for node in binder.buffers]
    return tuple(dict.fromkeys(counts + nbytes))


def _fits_32_bits(step: Step, binder: _Binder) -> bool:
    shapes = [part.shape for part in step.sources]
    counts = [bound(product(shape)) for shape in (*shapes, *(node.shape for node in binder.buffers))]
    return max(*counts, *(node.nbytes(bound) for node in binder.buffers)) < LARGEST_32


def _widened(device: Device, step: Step) -> Capabilities:
    if "i64" in device.caps.features and device.caps.wide_index:
        return replace(device.caps, index=lang.I64)
    # A size's bound says little, and the device refuses a buffer that is really too large.
    sizes = [product(part.shape) for part in step.sources]
    if any(isinstance(size, int) and size >= LARGEST_32 for size in sizes):
        raise OutOfMemoryError(f"{device} addresses memory in 32 bits, too few for this {step.name}; split the tensor")
    return device.caps


def _compile(build: Callable[[Capabilities], list[Kernel]], device: Device, caps: Capabilities) -> list[Kernel]:
    """The best kernel that the device accepts: with fewer threads if it must be, and failing that the portable one."""
    kernels = build(caps)
    try:
        for kernel in kernels:
            device.compile(kernel)
        return kernels
    except BuildError as error:
        if isinstance(error, WorkgroupError) and error.limit:
            return _compile(build, device, replace(caps, workgroup=1 << error.limit.bit_length() - 1))
        if autotune.is_racing() or build(caps.portable())[0].digest == kernel.digest:
            raise
        portable = _compile(build, device, caps.portable())
        if device not in _warned:
            _warned.add(device)
            warnings.warn(f"{device} is using slower, portable kernels, because {error}", RuntimeWarning, stacklevel=2)
        return portable


@lru_cache(maxsize=4096)
def _build(
    name: str, template: Callable[..., None], arguments: tuple[Any, ...], options: tuple[Any, ...], caps: Capabilities
) -> Kernel:
    def trace() -> Kernel:
        return lang.build(name, caps, lambda: template(*arguments, **dict(options)))

    return cached_kernel((name, template, arguments, options, caps), trace)


class _Binder:
    def __init__(self, specialize: bool) -> None:
        self.specialize = specialize
        self.buffers: dict[Node, int] = {}
        self.scalars: list[float | Size] = []

    def number(self, number: float | Size, block: int = 1) -> Arg | int:
        """Where `block` divides a size, the kernel is told so, and need not divide in each lane to find a block."""
        if isinstance(number, int) and self.specialize:
            return number
        self.scalars.append(number)
        if isinstance(number, float | FloatArgument):
            return Arg(len(self.scalars) - 1, is_float=True)
        divisor = multiple(number) if isinstance(number, Dim) else block if number % block == 0 else 1
        return Arg(len(self.scalars) - 1, divisor)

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
