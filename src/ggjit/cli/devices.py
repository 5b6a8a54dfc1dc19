"""`ggjit devices`."""

from dataclasses import asdict

from ggjit.backends.registry import BACKENDS, devices_of
from ggjit.cli.options import Json
from ggjit.cli.output import note, print_json, print_table


def devices(as_json: Json = False) -> None:
    """List this machine's devices with their limits and features, and say why each other backend is absent."""
    listed = {backend: devices_of(backend) for backend in BACKENDS}
    found = [info for infos, _ in listed.values() for info in infos]
    absent = [(backend, " ".join(str(error).split())) for backend, (_, errors) in listed.items() for error in errors]
    if as_json:
        print_json([asdict(info) for info in found])
        for backend, reason in absent:
            note(f"{backend} is absent: {reason}")
        return
    rows = []
    for info in found:
        rows.append((info.name, "hardware", info.hardware))
        rows.append(("", "kind", "software (an emulator, not a GPU)" if info.kind == "software" else info.kind))
        rows += [("", name, f"{limit:,}") for name, limit in info.limits.items()]
        rows.append(("", "features", " ".join(info.features) or "none"))
    print_table(rows + [(backend, "absent", reason) for backend, reason in absent])
