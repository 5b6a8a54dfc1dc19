"""MXFP4 as checkpoints and Ollama's first files store it, with neighbouring codes in one byte."""

from ggjit import dtypes, lang
from ggjit.dtypes.nonlinear import MXFP4
from ggjit.errors import FormatError
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.grid import row_slices
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.ops import Tensor
from ggjit.ops.core.define import apply

BLOCK = 32
_CODE_BYTES = BLOCK // 2


def stored_shapes(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the exponents of a tensor of `shape`."""
    if shape[-1] % BLOCK:
        raise FormatError(f"a tensor of shape {shape} cannot be MXFP4, whose rows are blocks of {BLOCK}")
    blocks = (*shape[:-1], shape[-1] // BLOCK)
    return (*blocks, _CODE_BYTES), blocks


def joined(codes: Tensor, exponents: Tensor) -> Tensor:
    """Repacks codes (..., B, 16) and exponents (..., B) as ggml's MXFP4 of shape (..., 32 B), changing no value."""
    shape = (*exponents.shape[:-1], exponents.shape[-1] * BLOCK)
    return apply(_JOIN, shape, dtypes.dtype("mxfp4"), [(codes, Read.STORED), (exponents, Read.STORED)])


def _join(output: Source, stored_codes: Source, stored_exponents: Source) -> None:
    target, codes, exponents = View(output, writable=True), Operand(stored_codes), Operand(stored_exponents)
    with row_slices(exponents.shape, False, run=256) as mine, mine.loop() as number:
        at, half = (*mine.outer, number), _CODE_BYTES // 2
        block = target.block(target.place((*mine.outer, number * BLOCK)))
        block.write(MXFP4.EXPONENT, 0, exponents[at] & 0xFF, 1)
        # ggml's byte i holds codes i and i + 16, so a byte from each half of the source makes two of them.
        low, high = (codes.row(at)[lang.ramp(start, half)] & 0xFF for start in (0, half))
        block.write(MXFP4.QS, 0, (low | low << 4) & 0x0F0F | (high << 4 | high << 8) & 0xF0F0, 2)


_JOIN = Schedule("join_mxfp4", _join)
