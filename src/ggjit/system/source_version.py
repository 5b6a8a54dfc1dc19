"""Identifies the source that this process is running, so that caches are invalidated when it changes."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_IMPORTED = time.time_ns()  # before any module that builds kernels was read


def digest(folder: Path) -> str:
    """A hash of the names and contents of the Python files under a folder."""
    total = hashlib.sha256()
    for path in sorted(entry.path for entry in _files(str(folder))):
        with open(path, "rb", buffering=0) as file:
            content = file.read()
        total.update(os.fsencode(f"{path.removeprefix(str(folder))} {len(content)}\n") + content)
    return total.hexdigest()


def is_as_imported() -> bool:
    """Whether the source files match the running code. False after an edit or an upgrade, or with only bytecode."""
    try:
        changes = [max(each.stat().st_mtime_ns, each.stat().st_ctime_ns) for each in _files(str(PACKAGE))]
    except OSError:
        return False
    return __file__.endswith(".py") and max(changes, default=_IMPORTED) < _IMPORTED


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files(entry.path)
