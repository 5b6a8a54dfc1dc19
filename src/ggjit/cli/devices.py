"""`ggjit devices`."""

from dataclasses import asdict

from ggjit import backends
from ggjit.cli.options import Json
from ggjit.cli.output import print_json, print_table


def devices(as_json: Json = False) -> None:
    """List this machine's devices, with their limits and features."""
    found = backends.devices()
    if as_json:
        print_json([asdict(info) for info in found])
        return
    rows = []
    for info in found:
        rows.append((info.name, "hardware", info.hardware))
        rows.append(("", "kind", "software (an emulator, not a GPU)" if info.kind == "software" else info.kind))
        rows += [("", name, f"{limit:,}") for name, limit in info.limits.items()]
        rows.append(("", "features", " ".join(info.features) or "none"))
    print_table(rows)
