"""Text that users bring: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ends."""

import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator
from typing import cast

from ggjit.errors import ArgumentError, FormatError, quoted
from ggjit.gguf.files import as_path, unreadable

STDIN = "-"
MAX_TEXT_BYTES = 1 << 26
MAX_LINE = 1 << 24  # characters


def read_text(name: str) -> str:
    """All of a file, or of stdin."""
    with _opened(name) as stream:
        data = stream.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise FormatError(f"{_subject(name)} is longer than the limit of {MAX_TEXT_BYTES:,} bytes; give a part")
    # JSON's rule serves any text: a byte-order mark, or else the places of the zero bytes at the start.
    return _checked(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read, name)


def read_lines(name: str) -> Iterator[str]:
    """Yields the lines of a file or of stdin, each as soon as it arrives."""
    with _opened(name) as stream, io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4])) as text:
        number = 1
        while line := _checked(lambda: text.readline(MAX_LINE + 1), name, number):
            if len(line) > MAX_LINE:
                raise FormatError(
                    f"line {number} of {_subject(name)} is longer than the limit of {MAX_LINE:,} characters"
                )
            yield line
            number += 1


@contextlib.contextmanager
def _opened(name: str) -> Iterator[io.BufferedReader]:
    if name == STDIN and sys.stdin.closed:
        raise ArgumentError("stdin can be read only once; give the other text as a file")
    try:
        with cast(io.BufferedReader, sys.stdin.buffer) if name == STDIN else as_path(name).open("rb") as stream:
            yield stream
    except OSError as error:
        raise unreadable(as_path("stdin" if name == STDIN else name), error) from None


def _checked(read: Callable[[], str], name: str, line: int = 1) -> str:
    """What `read` gives. It starts in this line."""
    try:
        before, zero, _ = (text := read()).partition("\0")
        if not zero:
            return text
        fault = "is not text: it holds a zero byte"
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        fault = f"is not {error.encoding.upper()} near {near!r}; save it as UTF-8"
    line += before.count("\n")
    raise FormatError(f"line {line} of {_subject(name)} {fault}")


def _subject(name: str) -> str:
    return "the input" if name == STDIN else quoted(name)
