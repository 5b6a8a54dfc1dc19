"""Cases for each op, checked against NumPy on any device, with poisoned outputs and guard bytes around every buffer."""

# ruff: noqa: F401
# mypy: implicit-reexport
from ggjit.conformance.case import Level
from ggjit.conformance.cases import select
from ggjit.conformance.coverage import support
from ggjit.conformance.guard import Guarded, StrayWriteError
from ggjit.conformance.ops_table import checked_on, with_column
from ggjit.conformance.sweep import Outcome, check, sweep
