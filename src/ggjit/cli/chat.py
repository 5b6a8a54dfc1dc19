"""`ggjit chat`."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Annotated, Any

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
from ggjit.cli.options import option
from ggjit.cli.output import note
from ggjit.cli.text_input import STDIN, read_lines
from ggjit.engine.stream import Stream
from ggjit.errors import ArgumentError, ContextError, Error
from ggjit.model import Model

Message = dict[str, Any]

COMMANDS = {
    "/help": "List the commands and keys",
    "/image": "Add the image at a path to the next message",
    "/clear": "Start over, with the same system prompt",
    "/exit": "End the chat",
}
KEYS = {
    "Enter": "Send the message",
    "Alt-Enter": "Begin a new line; so does Esc and then Enter",
    "Up, Ctrl-R": "Bring back an earlier message, or search for one",
    "Tab": "Complete a command or an image's path",
    "Ctrl-C": "Clear the message, or stop the answer",
    "Ctrl-D": "End the chat",
}


def chat(
    loading: ModelOptions,
    sampling: SamplingOptions,
    system: System = None,
    no_history: Annotated[bool, option("--no-history", "Do not read or save the history of what is typed.")] = False,
    verbose: Verbose = False,
) -> None:
    """Talk with a model. /help lists the commands and keys. With piped input, each line is a turn."""
    at_terminal, arguments = sys.stdin.isatty(), sampling.arguments()
    with contextlib.ExitStack() as stack:
        lines: Iterable[str] = (line.removesuffix("\n") for line in read_lines(STDIN))
        if at_terminal and (sys.stdout.isatty() or sys.stderr.isatty()):
            from ggjit.cli.line_editor import LineEditor  # slow to import

            lines = editor = LineEditor(COMMANDS, not no_history)
            stack.enter_context(editor.typing_ahead())
        model = stack.enter_context(loading.load())
        conversation = Conversation(model, system, arguments, verbose, at_terminal)
        if at_terminal:
            note("Alt-Enter begins a new line, Ctrl-C stops an answer, and Ctrl-D ends the chat. /help lists the rest.")
        for line in lines:
            if line.strip() == "/exit":
                break
            try:
                conversation.take(line)
            except (Error, KeyboardInterrupt) as error:
                if not at_terminal:  # the turns that follow were written to come after this one
                    raise
                note(f"ggjit: error: {error}" if isinstance(error, Error) else "ggjit: the answer was stopped")


class Conversation:
    def __init__(
        self, model: Model, system: str | None, arguments: dict[str, Any], verbose: bool, at_terminal: bool
    ) -> None:
        self._model, self._arguments, self._verbose, self._at_terminal = model, arguments, verbose, at_terminal
        self._system = system_messages(system)
        self._turns: list[tuple[Message, Message]] = []
        self._images: list[bytes] = []  # for the next message
        self._waiting: Message | None = None  # the message that the context had no room for

    def take(self, line: str) -> None:
        """Runs a command, or answers a message. Several lines are always a message."""
        command = "" if "\n" in line.strip() else line.strip()
        if not line.strip():
            if self._waiting:
                self._answer(self._waiting, make_room=True)
        elif command == "/help":
            note("\n".join(f"{name:12}{meaning}" for name, meaning in (COMMANDS | KEYS).items()))
        elif command == "/clear":
            self._turns, self._images = [], []
        elif command.split()[:1] == ["/image"]:
            self._images.append(read_image(_path_in(command)))
        elif self._at_terminal and command and (word := re.match(r"/[\w?-]*(?!\S)", line)):
            fault = f"{word[0]} takes nothing after it" if word[0] in COMMANDS else f"there is no command {word[0]}"
            raise ArgumentError(f"{fault}; see /help. Up brings the line back, and a space before it sends it as text")
        elif self._at_terminal and re.search("[\ud800-\udfff]", line):
            raise ArgumentError(f"that text is not {sys.stdin.encoding}, which is the terminal's encoding")
        else:
            question, self._images = user_message(line, self._images), []
            self._answer(question)

    def _answer(self, question: Message, make_room: bool = False) -> None:
        self._waiting = None
        if make_room and (count := self._turns_to_drop(question)):
            note(f"ggjit: the oldest {count} of {len(self._turns)} turns are left out from here on")
            del self._turns[:count]
        try:
            answer = self._stream(self._turns, question)
        except ContextError as error:
            raise ContextError(self._refuse(question, error)) from None
        try:
            show(answer, self._verbose, self._arguments)
        except KeyboardInterrupt:
            note("ggjit: the answer was stopped")
        completion = answer.completion
        if completion.text or completion.finish_reason:
            self._turns.append((question, completion.message))
        explain_cut(completion, self._model, self._arguments["max_tokens"])

    def _stream(self, turns: list[tuple[Message, Message]], question: Message) -> Stream:
        messages = [*self._system, *(message for turn in turns for message in turn), question]
        answer: Stream = self._model.chat(messages, stream=True, **self._arguments)
        return answer

    def _refuse(self, question: Message, error: ContextError) -> str:
        """Says what can be done about a full context, and keeps the message if dropping turns would let it in."""
        remedy = "start over with /clear, or give a larger -c"
        if self._at_terminal:
            try:
                self._stream([], question)
            except ContextError as alone:
                return (
                    f"this message does not fit even alone: {alone}; Up brings it back to shorten, or give a larger -c"
                )
            self._waiting, remedy = question, "press Enter to send it without the oldest turns, or /clear first"
        return f"this turn does not fit: with the chat so far, {error}; {remedy}"

    def _turns_to_drop(self, question: Message) -> int:
        """Enough to free half the context, since what remains must be read again each time that its start moves."""
        for count in range(0, len(self._turns), len(self._turns) // 16 + 1):
            with contextlib.suppress(ContextError):
                if self._stream(self._turns[count:], question).completion.prompt_tokens <= self._model.context // 2:
                    return count
        return len(self._turns)


def _path_in(command: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if not (path := command.removeprefix("/image").strip()):
        raise ArgumentError("/image needs the path of an image")
    with contextlib.suppress(ValueError):
        if not os.path.exists(os.path.expanduser(path)) and len(words := shlex.split(path)) == 1:
            return words[0] if os.path.exists(os.path.expanduser(words[0])) else path
    return path
