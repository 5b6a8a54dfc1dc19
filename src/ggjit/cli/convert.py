"""`ggjit convert`."""

import signal
import sys
from typing import Annotated

from ggjit.cli.loading import MmprojOptions, SourceOptions
from ggjit.cli.options import Quant, option
from ggjit.cli.output import note
from ggjit.errors import quoted
from ggjit.weights import convert as conversion


def convert(
    source: SourceOptions,
    tower: MmprojOptions,
    output: Annotated[str, option("--output --outfile -o OUT.gguf", "The file to write.")],
    quant: Quant = None,
    overwrite: Annotated[bool, option("--overwrite --force", "Replace the file if it exists.")] = False,
    imatrix: Annotated[
        str | None, option("--imatrix FILE", "An importance matrix from llama.cpp, to guide --quant.")
    ] = None,
) -> None:
    """Write a checkpoint or a GGUF as a GGUF file, and its image encoder beside that."""
    # SIGTERM becomes an exception, so that the partial file is removed.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        written = conversion.convert_files(source.source, output, quant, overwrite, imatrix, tower.mmproj)
    finally:
        signal.signal(signal.SIGTERM, before)
    for path in written:
        note(f"Wrote {quoted(path)}: {path.stat().st_size:,} bytes")
