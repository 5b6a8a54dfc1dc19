"""The cases, in files named as in `ops/`. Every generator whose name ends in `cases` is collected.

Sizes are run-time arguments, so a new one costs nothing, but each new type, rank or class of innermost stride (0, 1 or
other) is a kernel to compile. A level therefore limits the kinds of operand, and varies sizes freely.
"""

import importlib
import pkgutil
from functools import cache

from ggjit.conformance.case import Case, Level


@cache
def _all() -> list[Case]:
    families = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    generators = [each for family in families for name, each in vars(family).items() if name.endswith("cases")]
    return [case for generator in generators for case in generator()]


def select(level: Level = Level.FULL, op: str | None = None) -> list[Case]:
    """The cases up to a level, of one op (in any letter case) or of all."""
    return [case for case in _all() if case.level <= level and (op is None or case.op == op.upper())]
