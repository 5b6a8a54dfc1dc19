"""`ggjit rm`."""

from typing import Annotated

from typer import Argument

from ggjit.cli.output import printable
from ggjit.runtime.memory_estimate import format_size
from ggjit.weights.downloads import remove


def rm(model: Annotated[str, Argument(metavar="MODEL", help="A name that `ggjit list` shows.")]) -> None:
    """Remove a model from the hub's cache. Other models of its repository stay."""
    print(printable(f"removed {model}, which frees {format_size(remove(model))}"))
