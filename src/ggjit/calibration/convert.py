"""`gg.convert`: writes a model as GGUF, plainly or calibrated on a text."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Literal

from ggjit import dtypes, ops
from ggjit.calibration import sizing
from ggjit.calibration.layers import spread, windows
from ggjit.calibration.sequential import calibrated
from ggjit.calibration.threads import limited
from ggjit.errors import ArgumentError, FileError, quoted
from ggjit.gguf import LazyTensors
from ggjit.gguf.files import as_path
from ggjit.ops import Tensor
from ggjit.text.text_files import read_text
from ggjit.weights.adapters import Lora
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import check_not_source, convert_files, float_shapes, with_types
from ggjit.weights.imatrix import KEYS
from ggjit.weights.lora import Location
from ggjit.weights.quant_mixes import FILE_TYPES, choose_types, mix_named

MAX_WINDOWS = 128  # of a longer text. Each takes 8 KiB of memory for each unit of the model's width.


def convert(
    source: Location,
    out: Location,
    quant: str | None = None,
    overwrite: bool = False,
    imatrix: Location | None = None,
    mmproj: Location | Literal[False] | None = None,
    *,
    calibrate: Location | None = None,
    size: int | str | None = None,
    threads: int | None = None,
    lora: Lora = None,
) -> Path:
    """Write the model at `source` to the GGUF file `out`, which appears only once it is whole.

    `quant` is a mix such as "q4_k_m", or None to keep the types. `calibrate` is a text file: the weights are rounded so
    as to change least what the model makes of it. With that, `size` (bytes, or such as "80MB") may replace `quant`.
    `imatrix` is an importance matrix, a quicker guide than `calibrate`. The model's image encoder, or the file
    `mmproj`, is written beside it, with "mmproj-" before its name. False leaves that out. `lora` names adapters, as for
    `load`, which are merged into the weights.
    """
    return convert_all(source, out, quant, overwrite, imatrix, mmproj, calibrate, size, threads, lora)[0]


def convert_all(
    source: Location,
    out: Location,
    quant: str | None,
    overwrite: bool,
    imatrix: Location | None,
    mmproj: Location | Literal[False] | None,
    calibrate: Location | None,
    size: int | str | None,
    threads: int | None,
    lora: Lora = None,
) -> list[Path]:
    """`convert`, returning each file that it wrote."""
    limit = None if size is None else sizing.parse_size(size)
    if size is not None and quant is not None:
        raise ArgumentError("--size chooses the types itself; give it or --quant, not both")
    if size is not None and calibrate is None:
        raise ArgumentError("--size measures each tensor's effect on a text, so it needs --calibrate TEXT_FILE")
    if calibrate is not None and imatrix is not None:
        raise ArgumentError("--calibrate measures all that an importance matrix holds; give it or --imatrix, not both")
    if calibrate is not None and quant is None and size is None:
        raise ArgumentError("--calibrate guides quantizing, so it needs --quant or --size")
    with limited(threads), ExitStack() as stack:
        if calibrate is None:
            return convert_files(source, out, quant, overwrite, imatrix, mmproj, lora=lora)
        check_not_source(target := as_path(out), [as_path(calibrate)])
        text = read_text(str(as_path(calibrate)))

        def quantize(model: ModelFile) -> ModelFile:
            try:  # beside the output, since the system's temporary folder may be in memory
                spool = stack.enter_context(tempfile.TemporaryFile(dir=target.resolve().parent))
                return _calibrate(model, text, quant, limit, spool)
            except FileError:
                raise
            except OSError as error:
                raise FileError(f"cannot write {quoted(target)}: {error.strerror or error}") from error

        return convert_files(source, out, quant, overwrite, None, mmproj, quantize, lora)


def _calibrate(model: ModelFile, text: str, quant: str | None, limit: int | None, spool: IO[bytes]) -> ModelFile:
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith((KEYS, "general.file_type"))}
    model = replace(model, metadata=metadata)
    sample = spread(windows(model, text.rstrip()), MAX_WINDOWS)
    if limit is None:
        metadata["general.file_type"] = FILE_TYPES[mix := mix_named(quant)]
        choices = choose_types(mix, metadata, float_shapes(model), has_importance=True)
    else:
        choices = sizing.choose_types_within(limit, model, sample)
    plain = with_types(model, choices, widened=float_shapes(model) if quant and mix == "f32" else ())
    types = {name: dtypes.dtype(choice.dtype) for name, choice in choices.items()}
    formats = {
        name: each
        for name, each in types.items()
        if isinstance(each, dtypes.BlockFormat) and each is not model.tensors[name].dtype
    }
    return replace(plain, tensors=_spooled(plain.tensors, calibrated(model, formats, sample) if formats else (), spool))


def _spooled(tensors: Mapping[str, Tensor], better: Iterable[tuple[str, Tensor]], spool: IO[bytes]) -> LazyTensors:
    """Puts the `better` tensors in place of others. They wait in a file, so that memory holds only a layer."""

    def read(start: int, dtype: dtypes.DType, shape: tuple[int, ...], size: int) -> Tensor:
        spool.seek(start)
        return ops.from_bytes(spool.read(dtype.nbytes(size)), dtype, shape)

    loaders = {name: partial(tensors.__getitem__, name) for name in tensors}
    for name, tensor in better:
        loaders[name] = partial(read, spool.tell(), tensor.dtype, tensor.shape, tensor.size)
        spool.write(tensor.tobytes())
        spool.flush()
    return LazyTensors(loaders)
