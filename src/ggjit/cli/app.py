"""The list of commands, and the one place where an error becomes a message and an exit status."""

import atexit
import errno
import gc
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from ggjit.cli.options import with_groups
from ggjit.cli.output import discard, note, prepare_streams
from ggjit.cli.plain import PlainCommand, PlainGroup
from ggjit.errors import Error, quoted

# Each is a function in the module of the same name.
COMMANDS = (
    "run",
    "chat",
    "serve",
    "transcribe",
    "pull",
    "list",
    "rm",
    "convert",
    "imatrix",
    "finetune",
    "inspect",
    "tokenize",
    "perplexity",
    "bench",
    "devices",
    "ops",
)
# Allocations between garbage collections. With Python's 700, start-up keeps scanning modules and graphs that stay.
YOUNG_OBJECTS = 100_000


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import, and nothing else needs it

        print(f"ggjit {version('ggjit')}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run language models on kernels that are compiled from Python."""


def _app(words: Sequence[str]) -> typer.Typer:
    """Imports only the command that `words` begin with, or all commands if they name none."""
    app = typer.Typer(
        cls=PlainGroup,
        callback=_top,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in [name for name in COMMANDS if name in words[:1]] or COMMANDS:
        app.command(cls=PlainCommand)(with_groups(getattr(importlib.import_module(f"ggjit.cli.{name}"), name)))
    return app


def _is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and exits: with 1 for an error, 2 for a misused option and 130 for Ctrl-C."""
    prepare_streams()
    if arguments is None:  # the process is ours
        gc.set_threshold(YOUNG_OBJECTS)
        atexit.register(gc.freeze)  # what is left needs no search for cycles
        arguments = sys.argv[1:]  # left to find them, typer would expand *, ~ and $NAME in a prompt on Windows
    app = _app(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"ggjit: warning: {message}")
            try:
                typer.main.get_command(app).main(arguments, prog_name="ggjit")
            finally:
                sys.stdout.flush()  # here a full disk or a closed pipe can still be handled
    except Error as error:
        note(f"ggjit: error: {error}")
    except MemoryError:
        note("ggjit: error: the machine ran out of memory")
    except OSError as error:
        if error.filename is not None:
            note(f"ggjit: error: {quoted(error.filename)}: {error.strerror}")
        elif not _is_closed_pipe(error):
            note(f"ggjit: error: {error}")
        discard(sys.stdout)
    sys.exit(1)
