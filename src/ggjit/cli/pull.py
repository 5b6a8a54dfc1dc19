"""`ggjit pull`."""

from typing import Annotated

from typer import Argument

from ggjit.cli.options import option
from ggjit.cli.output import printable
from ggjit.weights import downloads


def pull(
    model: Annotated[str, Argument(metavar="MODEL", help="owner/name[@revision][:Q4_0], or its address on the hub.")],
    no_mmproj: Annotated[bool, option("--no-mmproj", "Leave a GGUF model's image encoder out.")] = False,
) -> None:
    """Download or update a model, and print its path. It then loads offline."""
    print(printable(str(downloads.pull(model, not no_mmproj))))
