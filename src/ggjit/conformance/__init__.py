"""Cases for each op, checked against NumPy on any device, with poisoned outputs and guard bytes around every buffer."""

from ggjit.conformance.case import Case, Level
from ggjit.conformance.cases import select
from ggjit.conformance.fence import Fenced
from ggjit.conformance.guard import Guarded, StrayWriteError
from ggjit.conformance.page import checked_on, with_column
from ggjit.conformance.surface import Support, support
from ggjit.conformance.sweep import Outcome, check, sweep

__all__ = [
    "Case",
    "Fenced",
    "Guarded",
    "Level",
    "Outcome",
    "StrayWriteError",
    "Support",
    "check",
    "checked_on",
    "select",
    "support",
    "sweep",
    "with_column",
]
