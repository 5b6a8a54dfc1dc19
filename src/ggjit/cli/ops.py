"""`ggjit ops`."""

from collections import Counter
from typing import Annotated

import typer

from ggjit.backends import get_device
from ggjit.cli.options import Device, Json, option
from ggjit.cli.output import note, print_json, print_table
from ggjit.dtypes import dtype
from ggjit.errors import ArgumentError
from ggjit.system.progress import track


def ops(
    device: Device = "cpu",
    check: Annotated[bool, option("--check", "Run each op's cases on the device, against NumPy.")] = False,
    op: Annotated[list[str] | None, option("--op NAME", "Only this op, such as conv_2d. May be repeated.")] = None,
    kind: Annotated[str | None, option("--type NAME", "Only the cases that use this type, such as q4_k.")] = None,
    as_json: Json = False,
) -> None:
    """List ggml's ops, each as full, partial or none."""
    from ggjit import conformance  # slow to import, and no other command needs it

    target, known = get_device(device), conformance.support()
    if unknown := [name for name in op or () if name.upper() not in known]:
        raise ArgumentError(f"no op is named {unknown[0]!r}, or it has no cases; `ggjit ops` lists those that do")
    names = dict.fromkeys(name.upper() for name in op or known)
    cases = [case for name in names for case in conformance.select(op=name)]
    if kind is not None:
        wanted = dtype(kind).name
        cases = [case for case in cases if wanted in (case.gives, *(each.dtype for each in case.inputs))]
        if not (names := dict.fromkeys(case.op for case in cases)):
            raise ArgumentError(f"no case uses {wanted}")
    outcomes = conformance.sweep(target, track(cases, "Checking")) if check else []
    rows = {name: row for name, row in conformance.support(outcomes).items() if name in names}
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
