"""Picks the CPU's or the GPU's matmul kernel, and the weights' layout for it, from a device's capabilities."""

from ggjit.dtypes import Interleaved
from ggjit.kernels.core.grid import is_gpu
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul import activations, activations_gpu, matmul_cpu, matmul_gpu
from ggjit.kernels.matmul.activations import PackedMatmul, Q8Layout
from ggjit.lang import Capabilities


def weight_layout(caps: Capabilities, columns: int) -> Interleaved:
    """A CPU loads a word for each lane; each thread of a GPU loads 16 bytes."""
    return Interleaved(columns, caps.lanes, 4) if caps.lanes > 1 else Interleaved(columns, matmul_gpu.ROWS, 16)


def has_outer_product(caps: Capabilities) -> bool:
    """Whether weights that lie as (K, M) are multiplied as they are. On a GPU they are transposed first."""
    return caps.lanes > 1


def quantize(*sources: Source, q8: Q8Layout) -> None:
    (activations_gpu if activations_gpu.suits() else activations).quantize(*sources, q8=q8)


def packed_matmul(*sources: Source) -> None:
    gpu = matmul_gpu.packed if matmul_gpu.suits() else matmul_gpu.packed_portable
    (gpu if is_gpu() else matmul_cpu.packed)(PackedMatmul(*sources))


def dense_matmul(*sources: Source) -> None:
    gpu = matmul_gpu.dense if matmul_gpu.suits() else matmul_gpu.dense_portable
    (gpu if is_gpu() else matmul_cpu.dense)(*sources)
