"""`ggjit convert`."""

import signal
import sys
from typing import Annotated

from typer import Option

from ggjit.cli.loading import SourceOptions
from ggjit.cli.options import Quant
from ggjit.cli.output import note
from ggjit.errors import quoted
from ggjit.weights import convert as conversion


def convert(
    source: SourceOptions,
    output: Annotated[str, Option("--output", "--outfile", "-o", metavar="OUT.gguf", help="The file to write.")],
    quant: Quant = None,
    overwrite: Annotated[bool, Option("--overwrite", "--force", help="Replace the file if it exists.")] = False,
    imatrix: Annotated[
        str | None, Option("--imatrix", metavar="FILE", help="An importance matrix from llama.cpp, to guide --quant.")
    ] = None,
) -> None:
    """Write a checkpoint or a GGUF as a GGUF file."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that a draft is removed
    try:
        written = conversion.convert(source.source, output, quant, overwrite, imatrix)
    finally:
        signal.signal(signal.SIGTERM, before)
    note(f"Wrote {quoted(written)}: {written.stat().st_size:,} bytes")
