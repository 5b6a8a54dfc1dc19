"""Cases for each op, checked against NumPy on any device, with poisoned outputs and guard bytes around every buffer."""

from ggjit.conformance.case import Level as Level
from ggjit.conformance.cases import select as select
from ggjit.conformance.coverage import support as support
from ggjit.conformance.fence import Fenced as Fenced
from ggjit.conformance.guard import Guarded as Guarded
from ggjit.conformance.guard import StrayWriteError as StrayWriteError
from ggjit.conformance.ops_table import checked_on as checked_on
from ggjit.conformance.ops_table import with_column as with_column
from ggjit.conformance.sweep import Outcome as Outcome
from ggjit.conformance.sweep import check as check
from ggjit.conformance.sweep import sweep as sweep
