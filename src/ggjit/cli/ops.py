"""`ggjit ops`."""

from collections import Counter
from typing import Annotated

import typer

from ggjit.backends import get_device
from ggjit.cli.options import Device, Json, option
from ggjit.cli.output import note, print_json, print_table
from ggjit.errors import ArgumentError
from ggjit.system.progress import track


def ops(
    device: Device = "cpu",
    check: Annotated[bool, option("--check", "Run each op's cases on the device, against NumPy.")] = False,
    op: Annotated[str | None, option("--op NAME", "Only this op, such as conv_2d.")] = None,
    as_json: Json = False,
) -> None:
    """List ggml's ops, each as full, partial or none."""
    from ggjit import conformance  # slow to import, and no other command needs it

    target, known = get_device(device), conformance.support()
    if op is not None and op.upper() not in known:
        raise ArgumentError(f"ggml has no op {op!r}; `ggjit ops` lists them")
    outcomes = conformance.sweep(target, track(conformance.select(op=op), "Checking")) if check else []
    rows = {name: row for name, row in conformance.support(outcomes).items() if op is None or name == op.upper()}
    if as_json:
        print_json({name: row.status for name, row in rows.items()})
    elif check:
        ran = Counter(outcome.case.op for outcome in outcomes if not outcome.declined)
        passed = {name: f"{count - rows[name].failures}/{count}" for name, count in ran.items()}
        lines = [(name, row.status, passed.get(name, "")) for name, row in rows.items()]
        print_table(lines, ("op", target.name, "passed"))
    else:
        print_table([(name, row.status) for name, row in rows.items()], ("op", target.name))
    failed = [outcome for outcome in outcomes if outcome.failure]
    for outcome in failed:
        note(f"{outcome.case}: {outcome.failure}")
    if declined := sum(outcome.declined for outcome in outcomes):
        note(f"{declined} cases need 64-bit arithmetic, which {target.name} lacks")
    if failed:
        note(f"ggjit: error: {len(failed)} of {len(outcomes)} cases failed on {target.name}")
        raise typer.Exit(1)
