"""The options by which a command is given text."""

import sys
from dataclasses import dataclass
from typing import Annotated

from typer import BadParameter

from ggjit.cli.options import option
from ggjit.errors import ArgumentError
from ggjit.text import text_files
from ggjit.text.text_files import STDIN as STDIN
from ggjit.text.text_files import read_lines as read_lines


def read_text(name: str) -> str:
    try:
        return text_files.read_text(name)
    except ArgumentError as error:
        raise BadParameter(str(error)) from None


@dataclass(frozen=True)
class TextOptions:
    prompt: Annotated[str | None, option("--prompt -p TEXT", "The text itself.")] = None
    file: Annotated[str | None, option("--file -f FILE", "A file with the text. With neither, stdin is read.")] = None

    def read(self) -> str:
        if self.prompt is not None and self.file is not None:
            raise BadParameter("give the text with -p or with -f, not both")
        if self.prompt is not None:
            return self.prompt
        if self.file is None and sys.stdin.isatty():
            raise BadParameter("give the text with -p TEXT or -f FILE, or pipe it in")
        # The newline that ends a file's last line is not part of the prompt.
        return read_text(STDIN if self.file is None else self.file).removesuffix("\n")
