"""`ggjit inspect`."""

import math
from collections import Counter
from typing import Any

from ggjit.cli.loading import SourceOptions
from ggjit.cli.options import Json
from ggjit.cli.output import print_json, print_table
from ggjit.gguf import GGUF
from ggjit.weights.checkpoint import read_checkpoint
from ggjit.weights.sources import resolve

SHOWN_ITEMS = 6
SHOWN_CHARACTERS = 100


def inspect(source: SourceOptions, as_json: Json = False) -> None:
    """List a file's metadata and tensors. Only --json gives long values in full."""
    path = resolve(source.source)
    if path.is_dir():
        model = read_checkpoint(path)
        metadata = model.metadata
        rows = [(name, x.dtype.name, x.shape, x.dtype.nbytes(math.prod(x.shape))) for name, x in model.tensors.items()]
    else:  # from the header alone, so that architectures and types that we cannot run are listed too
        file = GGUF(path)
        metadata = file.metadata
        rows = [(info.name, info.type, info.shape, info.nbytes) for info in file.infos.values()]
    parameters, nbytes = sum(math.prod(shape) for _, _, shape, _ in rows), sum(size for *_, size in rows)
    columns = ("name", "type", "shape", "bytes")
    if as_json:
        tensors = [dict(zip(columns, row, strict=True)) for row in rows]
        print_json(
            {"path": str(path), "parameters": parameters, "bytes": nbytes, "metadata": metadata, "tensors": tensors}
        )
        return
    types = ", ".join(f"{count} {name}" for name, count in Counter(row[1] for row in rows).most_common())
    print_table([("path", path), ("tensors", types or 0), ("parameters", f"{parameters:,}"), ("bytes", f"{nbytes:,}")])
    print()
    print_table([(_short(key), _summary(value)) for key, value in metadata.items()], ("key", "value"))
    print()
    print_table([(_short(name), kind, shape, f"{size:,}") for name, kind, shape, size in rows], columns)


def _summary(value: Any) -> str:
    if isinstance(value, list) and len(value) > SHOWN_ITEMS:
        return _short(f"{len(value):,} items: {', '.join(map(repr, value[:SHOWN_ITEMS]))}, ...")
    return _short(f"{value:.7g}" if isinstance(value, float) else str(value))


def _short(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 3] + "..."
