"""Text that users bring: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ends."""

import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, cast

from typer import BadParameter, Option

from ggjit.errors import FileError, FormatError, NotFoundError
from ggjit.gguf.files import as_path, quoted

STDIN = "-"


def read_lines(name: str) -> Iterator[str]:
    """The lines of a file or of stdin, each as soon as it arrives."""
    subject = "the input" if name == STDIN else quoted(name)
    try:
        # JSON's rule serves any text: a byte-order mark, or else the places of the zero bytes at the start.
        with (
            cast(io.BufferedReader, sys.stdin.buffer) if name == STDIN else as_path(name).open("rb") as stream,
            io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4])) as text,
        ):
            for line in text:
                if "\0" in line:
                    raise FormatError(f"{subject} is not text: it holds a zero byte")
                yield line
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise FormatError(f"{subject} is not {error.encoding.upper()} near {near!r}; save it as UTF-8") from None
    except FileNotFoundError:
        raise NotFoundError(f"{subject} does not exist") from None
    except OSError as error:
        raise FileError(f"cannot read {subject}: {error.strerror or error}") from None


@dataclass(frozen=True)
class TextOptions:
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="The text itself.")] = None
    file: Annotated[
        str | None, Option("--file", "-f", metavar="FILE", help="A file with the text. With neither, stdin is read.")
    ] = None

    def read(self) -> str:
        if self.prompt is not None and self.file is not None:
            raise BadParameter("give the text with -p or with -f, not both")
        if self.prompt is not None:
            return self.prompt
        if self.file is None and sys.stdin.isatty():
            raise BadParameter("give the text with -p TEXT or -f FILE, or pipe it in")
        # The newline that ends a file's last line is no part of what its writer meant.
        return "".join(read_lines(STDIN if self.file is None else self.file)).removesuffix("\n")
