"""Rewrites one column of the table of ops from a sweep, and every op's signature and summary from the source."""

import argparse
import sys
from pathlib import Path

from ggjit.conformance import checked_on, select, sweep, with_column
from ggjit.conformance.ops_table import COLUMNS, UNCHECKED
from ggjit.errors import DeviceError
from ggjit.system.progress import track


def main() -> int:
    parser = argparse.ArgumentParser("python -m ggjit.conformance", description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("column", choices=COLUMNS)
    parser.add_argument("--device", required=True)
    parser.add_argument("--op", action="append", type=str.upper, default=[], help="sweep only this op; may be repeated")
    parser.add_argument("--how", help="the hardware or emulator that the sweep runs on, if the page does not say")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    options = parser.parse_args()
    old = options.page.read_text("utf-8") if options.page.exists() else ""
    if (how := options.how or checked_on(old, options.column)) == UNCHECKED:
        parser.error("say with --how what this column is checked on")
    cases = [case for case in select() if not options.op or case.op in options.op]
    if unknown := set(options.op) - {case.op for case in cases}:
        parser.error(f"there are no cases for {', '.join(sorted(unknown))}")
    try:
        outcomes = sweep(options.device, track(cases, "Checking"))
    except DeviceError as error:
        parser.error(str(error))
    problems = [f"{outcome.case}: {outcome.failure}" for outcome in outcomes if outcome.failure]
    new = with_column(old, options.column, how, outcomes, options.op)
    if not options.check:
        options.page.write_text(new, "utf-8")
    elif new != old:
        problems.append(f"{options.page} is stale; run this again without --check")
    for problem in problems:
        print(problem, file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
