"""`ggjit imatrix`."""

from typing import Annotated

from ggjit.calibration.imatrix import imatrix as measure
from ggjit.cli.loading import SourceOptions
from ggjit.cli.options import Threads, option
from ggjit.cli.output import note
from ggjit.errors import quoted
from ggjit.runtime.model_runner import MAX_TOKENS


def imatrix(
    source: SourceOptions,
    file: Annotated[str, option("--file -f FILE", "A text like those that the model will read; - is stdin.")],
    output: Annotated[str, option("--output --output-file -o OUT.gguf", "The file to write.")] = "imatrix.gguf",
    context: Annotated[int, option("--ctx-size -c N", "Tokens in a chunk.", min=2, max=MAX_TOKENS)] = MAX_TOKENS,
    chunks: Annotated[int, option("--chunks N", "Chunks to read at most; -1 is all.", min=-1)] = -1,
    process_output: Annotated[bool, option("--process-output", "Measure the output matrix too.")] = False,
    overwrite: Annotated[bool, option("--overwrite --force", "Replace the file if it exists.")] = False,
    threads: Threads = -1,
) -> None:
    """Measure an importance matrix on a text, to guide `ggjit convert` or llama-quantize."""
    path = measure(
        source.source,
        output,
        file,
        context=context,
        chunks=max(chunks, 0) or None,
        process_output=process_output,
        overwrite=overwrite,
        threads=max(threads, 0) or None,
    )
    note(f"Wrote {quoted(path)}: {path.stat().st_size:,} bytes")
