"""`gg.imatrix`: measures an importance matrix on a text, and writes it in llama.cpp's GGUF form."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggjit.calibration.layers import Stream, layers, windows
from ggjit.calibration.threads import limited
from ggjit.errors import ArgumentError, FormatError, check_number, quoted
from ggjit.gguf.files import as_path, check_writable
from ggjit.gguf.writer import write_gguf
from ggjit.runtime.model_loader import trained_context
from ggjit.runtime.model_runner import MAX_TOKENS
from ggjit.text.text_files import read_text
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import check_not_source, open_model
from ggjit.weights.lora import Location

CHUNKS_AT_ONCE = 128  # go through the layers together, so that memory does not grow with the text

Totals = dict[str, tuple[NDArray[np.float64], NDArray[np.float64]]]  # sums (experts, K) and counts (experts, 1)


def imatrix(
    source: Location,
    out: Location,
    text_file: Location,
    *,
    context: int = MAX_TOKENS,
    chunks: int | None = None,
    process_output: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> Path:
    """Run the model at `source` on a text, and write the importance matrix `out`, which appears only once it is whole.

    The text is cut into chunks of `context` tokens, of which the first `chunks` are read. `process_output` also
    measures the output matrix.
    """
    check_number("context", context, 2, MAX_TOKENS, whole=True)
    if chunks is not None:
        check_number("chunks", chunks, 1, whole=True)
    check_not_source(target := as_path(out), [as_path(source), as_path(text_file)])
    check_writable(target, overwrite)  # before a download
    text = read_text(str(as_path(text_file))).removesuffix("\n")
    with limited(threads):
        model = open_model(source, mmproj=False)
        check_not_source(target, model.paths)
        size, cut = min(int(context), trained_context(model)), windows(model, text, int(context))
        if not (whole := [each for each in cut if len(each) == size][: chunks and int(chunks)]):
            raise ArgumentError(
                f"the text has {len(cut[0])} tokens, too few for one chunk of {size}; give a longer one, such as 100 kB"
            )
        totals = _measure(model, whole, process_output)

    tensors: dict[str, NDArray[np.float32]] = {}
    for name, (sums, counts) in sorted(totals.items()):
        if not sums.max() < np.finfo(np.float32).max:
            raise FormatError(f"the inputs of {quoted(name)} are not finite; the model's weights may be damaged")
        tensors |= {f"{name}.in_sum2": sums.astype(np.float32), f"{name}.counts": counts.astype(np.float32)}
    if unused := [name for name, (_, counts) in totals.items() if not counts.all()]:
        message = f"no token chose some experts of {len(unused)} tensors, such as {quoted(unused[0])}"
        warnings.warn(f"{message}; a longer or more varied text would guide those too", stacklevel=2)
    facts = {"datasets": [str(text_file)], "chunk_count": len(whole), "chunk_size": size}
    metadata = {"general.type": "imatrix"} | {f"imatrix.{key}": value for key, value in facts.items()}
    write_gguf(target, tensors, metadata, tensors.__getitem__, progress=False, overwrite=overwrite)
    return target


def _measure(model: ModelFile, chunks: Sequence[list[int]], process_output: bool) -> Totals:
    """For each matrix, or each of its experts: the sum of the squares of each column's inputs, and their count."""
    totals: Totals = {}
    for first in range(0, len(chunks), CHUNKS_AT_ONCE):
        stream = Stream(chunks[first : first + CHUNKS_AT_ONCE])
        for layer in layers(model, f"Reading chunks {first + 1} to {first + len(stream.windows)} of {len(chunks)}"):
            for matmul, x, ids in layer.observe(stream) if process_output or not layer.is_head else ():
                if (name := matmul.names[0]) not in totals:
                    experts = 1 if ids is None else model.tensors[name].shape[0]
                    shared = np.zeros((experts, x.shape[1])), np.zeros((experts, 1))
                    totals |= dict.fromkeys(matmul.names, shared)
                sums, counts = totals[name]
                for expert in [0] if ids is None else np.unique(ids).tolist():
                    rows = x if ids is None else x[ids == expert]
                    sums[expert] += np.einsum("nk,nk->k", rows, rows)
                    counts[expert] += len(rows)
    return totals
