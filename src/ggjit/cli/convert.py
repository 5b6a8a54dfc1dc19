"""`ggjit convert`."""

import signal
import sys
from typing import Annotated

from ggjit.calibration.convert import convert_all
from ggjit.cli.loading import MmprojOptions, SourceOptions, scaled_files
from ggjit.cli.options import Quant, Threads, option
from ggjit.cli.output import note
from ggjit.errors import quoted


def convert(
    source: SourceOptions,
    tower: MmprojOptions,
    output: Annotated[str, option("--output --outfile -o OUT.gguf", "The file to write.")],
    quant: Quant = None,
    overwrite: Annotated[bool, option("--overwrite --force", "Replace the file if it exists.")] = False,
    imatrix: Annotated[
        str | None, option("--imatrix FILE", "An importance matrix from llama.cpp, to guide --quant.")
    ] = None,
    calibrate: Annotated[
        str | None,
        option("--calibrate TEXT_FILE", "Round the weights for the least change on this text."),
    ] = None,
    size: Annotated[
        str | None,
        option("--size SIZE", "With --calibrate, the best types for a size such as 80MB."),
    ] = None,
    threads: Threads = -1,
    lora: Annotated[list[str] | None, option("--lora FILE", "An adapter to merge: GGUF, or PEFT's.")] = None,
    lora_scaled: Annotated[
        list[str] | None, option("--lora-scaled FILE:SCALE", "--lora, with a scale other than 1.")
    ] = None,
) -> None:
    """Write a checkpoint or a GGUF as a GGUF file, and its image encoder beside that."""
    adapters, most = scaled_files("--lora-scaled", lora, lora_scaled), max(threads, 0) or None
    # SIGTERM becomes an exception, so that the partial file is removed.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        written = convert_all(
            source.source, output, quant, overwrite, imatrix, tower.mmproj, calibrate, size, most, adapters
        )
    finally:
        signal.signal(signal.SIGTERM, before)
    for path in written:
        note(f"Wrote {quoted(path)}: {path.stat().st_size:,} bytes")
