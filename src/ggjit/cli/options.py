"""Declaring options: `option`, those that several commands share, and dataclasses as groups of options."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from ggjit.ops.core.threads import MAX_THREADS


def option(usage: str, help: str, **checks: Any) -> Any:
    """A typer option from its usage: the flags, and then the name of its value, as in "--threads -t N"."""
    flags = [word for word in usage.split() if word.startswith("-")]
    return Option(*flags, metavar=" ".join(usage.split()[len(flags) :]) or None, help=help, **checks)


Json = Annotated[bool, option("--json", "Print the result as JSON.")]
Device = Annotated[str, option("--device -dev NAME", "A name that `ggjit devices` lists.")]
Threads = Annotated[int, option("--threads -t N", "CPU threads; -1 is one a core.", min=-1, max=MAX_THREADS)]
Quant = Annotated[
    str | None, option("--quant TYPE", "Convert the weights to a type such as q4_k_m, q4_0, q8_0 or f16.")
]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Adapts `command` for typer: each dataclass parameter is replaced by its fields, and is rebuilt from them."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if dataclasses.is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def call(**given: Any) -> None:
        built = {name: group(**{field: given.pop(field) for field in members[name]}) for name, group in groups.items()}
        command(**built, **given)

    flat = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in members.get(name, {name: parameter}).values()
    ]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
