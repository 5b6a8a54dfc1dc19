"""Printing: results go to stdout and all else to stderr, with control codes escaped so that they cannot act."""

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

# C0 and C1 codes, lone surrogates, and the marks that reorder what a terminal shows.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def prepare_streams() -> None:
    """A pipe or a file gets UTF-8 with its line ends untouched, whatever the system's code page. A terminal keeps its
    encoding, and a character that it lacks is spelt out."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 - it lasts as long as the process
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="backslashreplace")


def discard(stream: TextIO) -> None:
    """Sends a stream that has failed to the null device, or Python would try the write again as it exits."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


def printable(text: str, keep: str = "") -> str:
    """`text` with its control codes spelt out, but for those in `keep`."""
    return _CONTROLS.sub(lambda code: code[0] if code[0] in keep else ascii(code[0])[1:-1], text)


def note(message: str, end: str = "\n") -> None:
    """Prints a message on stderr."""
    try:
        print(printable(message, keep="\n"), end=end, file=sys.stderr, flush=True)
    except OSError:  # the result may still have a reader
        discard(sys.stderr)


def print_text(text: str) -> None:
    """Generated text, at once. A pipe or a file gets it exactly."""
    print(printable(text, keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Rows of equal length in aligned columns."""
    lines = [[printable(str(cell)) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_json(value: object) -> None:
    """Strict JSON in ASCII. It has no way to write NaN or infinity, which become null."""
    print(json.dumps(_finite(value), indent=2))


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
