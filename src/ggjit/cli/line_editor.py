"""The prompt of `ggjit chat`: editing, pasting, history and completion, all from prompt_toolkit."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.utils import is_dumb_terminal

from ggjit.cli.output import note
from ggjit.errors import quoted


class LineEditor:
    """`commands` has the description of each command, for completion."""

    def __init__(self, commands: Mapping[str, str], save_history: bool) -> None:
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(lambda event: event.current_buffer.validate_and_handle())
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        self._session = PromptSession[str](
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            history=_saved_history() if save_history else InMemoryHistory(),
            completer=_CommandCompleter(commands),
            reserve_space_for_menu=len(commands) + 1,
            enable_suspend=True,
            output=None if sys.stdout.isatty() else create_output(sys.stderr),  # a redirected stdout gets only answers
        )

    def __iter__(self) -> Iterator[str]:
        """What is entered, until Ctrl-D."""
        while True:
            try:
                text = self._session.prompt()
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    note("ggjit: /exit or Ctrl-D ends the chat")
            except EOFError:
                return
            else:
                self._mark_pastes()
                yield text

    @contextlib.contextmanager
    def typing_ahead(self) -> Iterator[None]:
        """Holds what is typed or pasted while the model loads or answers, unechoed and whole, for the next prompt."""
        with contextlib.ExitStack() as undo:
            if sys.platform != "win32":
                import termios
                import tty

                undo.callback(termios.tcsetattr, sys.stdin, termios.TCSAFLUSH, termios.tcgetattr(sys.stdin))
                tty.setcbreak(sys.stdin, termios.TCSANOW)
            undo.callback(self._session.output.flush)
            undo.callback(self._session.output.disable_bracketed_paste)
            self._mark_pastes()
            yield

    def _mark_pastes(self) -> None:
        """A prompt switches the terminal's marks off as it ends, and without them each pasted line is a turn."""
        if not is_dumb_terminal():
            self._session.output.enable_bracketed_paste()
            self._session.output.flush()


class _CommandCompleter(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/image "):
            path = Document(typed.removeprefix("/image "))
            yield from PathCompleter(expanduser=True).get_completions(path, complete_event)
        elif typed.startswith("/"):
            for command, meaning in self._commands.items():
                if command.startswith(typed):
                    yield Completion(command, -len(typed), display_meta=meaning)


class _SavedHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # a full disk must not cost the message
            super().store_string(string)


def _saved_history() -> History:
    path = Path(platformdirs.user_state_dir("ggjit", appauthor=False)) / "chat" / "history"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.chmod(0o600)
    except OSError as error:
        warnings.warn(f"the history is not saved: {quoted(path)}: {error.strerror}", stacklevel=1)
        return InMemoryHistory()
    return _SavedHistory(path)
