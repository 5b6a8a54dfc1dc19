"""Compiled kernels on disk. The cache is disposable: any fault in it costs a recompile and nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ggjit.system import file_cache, source_version

MAX_BYTES = 256 << 20
LARGEST_ENTRY = 16 << 20
TOUCH_SECONDS = 600  # an entry's time of last use is updated at most this often, so most starts write nothing


def folder() -> Path:
    return file_cache.root() / "kernels"


@cache
def _renderers() -> str:
    """Identifies the code that turns IR into machine code, so that changing it invalidates the entries."""
    return source_version.digest(source_version.PACKAGE / "backends")


def cached(target: str, digest: str, make: Callable[[], bytes], rebuild: bool = False) -> bytes:
    """The code for the IR with this digest. `target` names the device's features and its compiler's version.

    `rebuild` ignores the stored code, for when a driver has refused it.
    """
    key = f"{_renderers()} {target} {digest}"
    if rebuild or (code := fetch(key)) is None:
        store(key, code := make())
    return code


def fetch(key: str) -> bytes | None:
    with contextlib.suppress(OSError), file_cache.opened(folder(), MAX_BYTES, LARGEST_ENTRY) as entries:
        content = entries.read(file_cache.name_of(key), TOUCH_SECONDS)
        return None if content is None else bytes(content)
    return None


def store(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError), file_cache.opened(folder(), MAX_BYTES, LARGEST_ENTRY, create=True) as entries:
        entries.write(file_cache.name_of(key), content)
