"""`ggjit chat`."""

import contextlib
import importlib
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from ggjit.cli.generation import (
    SamplingOptions,
    System,
    Verbose,
    explain_cut,
    read_image,
    show,
    system_messages,
    user_message,
)
from ggjit.cli.loading import ModelOptions
from ggjit.cli.output import note
from ggjit.cli.text_input import STDIN, read_lines
from ggjit.engine.stream import Stream
from ggjit.errors import ArgumentError, ContextError, FileError, UnsupportedError
from ggjit.model import Model

Message = dict[str, Any]


def chat(loading: ModelOptions, sampling: SamplingOptions, system: System = None, verbose: Verbose = False) -> None:
    """Talk with a model. Each line is a turn; /image PATH adds an image, /clear starts over and /exit ends."""
    at_terminal, arguments = sys.stdin.isatty(), sampling.arguments()
    messages, images = list[Message](system_messages(system)), list[bytes]()
    with loading.load() as model:
        for line in _typed_lines() if at_terminal else read_lines(STDIN):
            if line.strip() == "/exit":
                break
            if line.strip() == "/clear":
                messages, images = system_messages(system), []
            elif line.strip():
                try:
                    if line.split()[0] == "/image":
                        images.append(read_image(_path_in(line)))
                        continue
                    question, images = user_message(line.removesuffix("\n"), images), []
                    answer = _ask(model, [*messages, question], arguments)
                except (ArgumentError, FileError, UnsupportedError) as error:
                    if not at_terminal:  # the turns that follow were written to come after this one
                        raise
                    note(f"ggjit: error: {error}")
                    continue
                try:
                    show(answer, verbose)
                except KeyboardInterrupt:
                    note("ggjit: the answer was stopped")
                explain_cut(answer.completion, model, sampling.max_tokens)
                if answer.completion.text or answer.completion.finish_reason:
                    messages += [question, {"role": "assistant", "content": answer.completion.text}]


def _path_in(line: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if not (path := line.strip().removeprefix("/image").strip()):
        raise ArgumentError("/image needs the path of an image")
    with contextlib.suppress(ValueError):
        if not os.path.exists(os.path.expanduser(path)) and len(words := shlex.split(path)) == 1:
            return words[0] if os.path.exists(os.path.expanduser(words[0])) else path
    return path


def _ask(model: Model, messages: list[Message], arguments: dict[str, object]) -> Stream:
    try:
        return model.chat(messages, stream=True, **arguments)
    except ContextError as error:
        raise ContextError(
            f"this turn does not fit: with the chat so far, {error}; start over with /clear, or give a larger -c"
        ) from None


def _typed_lines() -> Iterator[str]:
    on_screen = sys.stdout.isatty()  # `input` would put its prompt among the answers in a redirected stdout
    if on_screen:
        with contextlib.suppress(ImportError):  # Windows has none
            importlib.import_module("readline")  # gives `input` editing and a history
    end = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
    note(f"Ctrl-C stops an answer, /image PATH adds an image, /clear starts over, and /exit or {end} ends the chat.")
    while True:
        try:
            if not on_screen:
                note("> ", end="")
            yield input("> " if on_screen else "")
        except UnicodeDecodeError as error:
            note(f"ggjit: error: that line is not {error.encoding}, which is the terminal's encoding")
        except EOFError:
            note("")
            return
