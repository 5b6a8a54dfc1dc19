"""Picks the CPU's or the GPU's matmul kernel, and the weights' layout for it, from a device's capabilities."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from ggjit.dtypes import Interleaved
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul import (
    activations,
    activations_gpu,
    matmul_cpu,
    matmul_gpu,
    matmul_tensor_cores,
    packed_cpu,
    register_tiles,
)
from ggjit.kernels.matmul.activations import PackedMatmul, Q8Layout
from ggjit.kernels.matmul.panels import PANEL
from ggjit.kernels.matmul.register_tiles import LARGE, MEDIUM, SMALL, TINY, Tiling
from ggjit.lang import Capabilities
from ggjit.lang.ir import Op


def weight_layout(caps: Capabilities, columns: int) -> Interleaved:
    """A CPU loads a word for each lane; each thread of a GPU loads 16 bytes."""
    return (
        Interleaved(columns, min(caps.lanes, packed_cpu.GROUP_ROWS), 4)
        if caps.lanes > 1
        else Interleaved(columns, matmul_gpu.ROWS, 16)
    )


def has_outer_product(caps: Capabilities) -> bool:
    """Whether weights that lie as (K, M) are multiplied as they are. On a GPU they are transposed first."""
    return caps.lanes > 1


def quantize(*sources: Source, q8: Q8Layout) -> None:
    (activations_gpu if activations_gpu.suits() else activations).quantize(*sources, q8=q8)


def packed_matmul(*sources: Source) -> None:
    """For a GPU without the tuned kernels. A CPU always has its `MatmulVariants`."""
    matmul_gpu.packed_portable(PackedMatmul(*sources))


@dataclass(frozen=True)
class MatmulVariants:
    """A matmul's kernels for each batch size. Where there are none, a GPU uses the portable one.

    Without a `tiling`, prompts use matrix tiles if the device has them.
    """

    packed: bool
    tiling: Tiling | None = None

    def __call__(self, caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
        if caps.lanes > 1:
            return packed_cpu.kernels(caps, sources[2]) if self.packed else matmul_cpu.kernels(caps, sources[2])
        if self.tiling is None and (on_matrix_tiles := self._on_matrix_tiles(caps, sources)):
            return on_matrix_tiles
        if not TINY.fits(caps):
            return ()
        tiling = self.tiling if self.tiling and self.tiling.fits(caps) else SMALL if SMALL.fits(caps) else TINY
        if self.packed and Op.DOT not in caps.features:
            tiling = replace(tiling, floats=True)
        return _on_register_tiles(self.packed, tiling.for_experts() if len(sources) > 4 else tiling)

    def candidates(self, caps: Capabilities, *sources: Source) -> dict[str, MatmulVariants]:
        """Other tilings, by name. A driver may only emulate int8 dots, so floats compete with them."""
        kinds = [False] if not self.packed else [False, True] if Op.DOT in caps.features else [True]
        tilings = [replace(each, floats=floats) for each in (MEDIUM, LARGE, SMALL) for floats in kinds]
        others = {str(each): replace(self, tiling=each) for each in tilings if each.fits(caps)}
        return {name: other for name, other in others.items() if other(caps, *sources) != self(caps, *sources)}

    def _on_matrix_tiles(self, caps: Capabilities, sources: Sequence[Source]) -> Sequence[Callable[..., None]]:
        variants = matmul_tensor_cores.packed_variants if self.packed else matmul_tensor_cores.dense_variants
        return variants(caps, *sources)


@cache
def _on_register_tiles(packed: bool, tiling: Tiling) -> Sequence[Callable[..., None]]:
    """A large tiling would leave most of a GPU idle on a batch smaller than its block, so SMALL takes those."""
    few = matmul_gpu.FEW_TOKENS
    gemvs, gemm = (
        (matmul_gpu.GEMVS, register_tiles.packed) if packed else ([matmul_gpu.dense_gemv], register_tiles.dense)
    )
    spans: list[tuple[Tiling, int, int | None]] = [(tiling, few, None)]
    if tiling.tokens > SMALL.tokens:
        spans = [(replace(SMALL, floats=tiling.floats), few, tiling.tokens), (tiling, tiling.tokens, None)]
    return (*gemvs, *(partial(_for_batches, gemm, *span) for span in spans))


def _for_batches(gemm: Callable[..., None], tiling: Tiling, above: int, most: int | None, *sources: Source) -> None:
    batch = matmul_gpu.batch_size(*sources)
    gemm(tiling, *sources, wanted=batch > above if most is None else (batch > above) & (batch <= most))


@cache  # every layer asks
def rivals(caps: Capabilities, variant: Callable[..., None]) -> tuple[Mapping[str, Callable[..., None]], int]:
    """A kernel for prompts also serves drafts and small batches, but those must not choose its tiling."""
    if isinstance(variant, packed_cpu.Product):
        return variant.rivals(caps), 1 if variant.multiply is packed_cpu.gemv else PANEL
    return variant.rivals() if isinstance(variant, matmul_cpu.Dense) else {}, 1
