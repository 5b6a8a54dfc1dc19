"""Writes docs/ops.md. No machine has every device, so a sweep replaces one column and the others are kept."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ggjit import ops
from ggjit.conformance.coverage import families, support
from ggjit.conformance.sweep import Outcome

COLUMNS = ("CPU", "WebGPU", "OpenCL", "CUDA")
UNCHECKED = "not checked"

INTRODUCTION = """\
# Ops

```sh
ggjit ops --check --device webgpu                 # every case, on your own device
ggjit ops --check --op conv_2d                    # one op's
```

This page lists each of ggml's ops, its call in `ggjit`, and its support on each backend. `help(gg.rope)` gives an op's
full description, and [tensors.md](tensors.md) has the rules that all ops share. The page is generated, as
[CONTRIBUTING.md](../CONTRIBUTING.md#add-an-op) describes.

- **full**: the op takes every type and option that ggml's CPU backend takes, and all its test cases pass. Arithmetic on
  f64 and i64 is not counted: on a device without it, those ops run on the CPU.
- **partial**: some of its cases fail.
- **none**: ggjit does not have it.

Each case runs with its outputs filled with NaNs and 256 guard bytes on both sides of each buffer. Copy ops must match
NumPy bit for bit. The others must match NumPy in float64, within a bound derived from f32's rounding. For the CPU
column, each kernel also runs between unreadable pages, so reading one byte outside a tensor is fatal.

Vulkan has no column, because no run of all the cases is on record for it. `.ci/run` runs the quick cases, which cover
every op, on lavapipe, and `ggjit ops --check --device vulkan` runs them all.
"""


def with_column(page: str, column: str, how: str, outcomes: Sequence[Outcome], only: Collection[str] = ()) -> str:
    """`page`, which may be empty, with one column taken from a sweep of all ops, or of those named in `only`."""
    hows = {name: checked_on(page, name) for name in COLUMNS} | {column: how}
    rows, declared, found = _rows(page), support(), support(outcomes)

    def cell(op: str, name: str) -> str:
        if name == column and (not only or op in only):
            return found[op].status + (f" ({found[op].failures} failing)" if found[op].failures else "")
        if declared[op].status == "none":
            return "none"
        old = rows[op][COLUMNS.index(name)] if op in rows else UNCHECKED
        return UNCHECKED if old == "none" else old

    def totals(name: str) -> list[str]:
        counts = Counter(cell(op, name).split()[0] for op in declared)
        return [name, hows[name], *(str(counts[status]) for status in ("full", "partial", "none"))]

    parts = [INTRODUCTION, _table(["Backend", "Checked on", "Full", "Partial", "None"], map(totals, COLUMNS))]
    for family, names in families().items():
        lines = [[op, *(cell(op, name) for name in COLUMNS), _call(op.lower())] for op in names]
        parts += [f"## {family}\n", _table(["Op", *COLUMNS, "Call"], lines)]
    return "\n".join(parts)


def _call(name: str) -> str:
    """An op's signature, and the first paragraph of its docstring."""
    if name.endswith("_back"):
        return "Through `grad`."
    function = getattr(ops, name)
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
    # Markdown would read a bar as the cell's end, and two stars as emphasis.
    summary = re.sub(r"`[^`]*`|(\*)(?=\S)", lambda found: "\\*" if found[1] else found[0], summary).replace("|", "\\|")
    return f"`{name}{str(inspect.Signature(bare)).replace('=Ellipsis', '=...')}` {summary}"


def checked_on(page: str, column: str) -> str:
    """What the page says that a column was checked on."""
    return _rows(page).get(column, [UNCHECKED])[0]


def _rows(page: str) -> dict[str, list[str]]:
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines())
    return {cells[0]: cells[1:] for cells in lines if cells}


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
