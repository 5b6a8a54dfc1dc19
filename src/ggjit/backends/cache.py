"""Compiled kernels on disk. The cache is disposable: any fault in it costs a recompile and nothing else."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from ggjit import origin

CHECKSUM_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("GGJIT_CACHE_DIR") or platformdirs.user_cache_dir("ggjit")) / "kernels"


@cache
def _renderers() -> str:
    """Identifies the code that turns IR into machine code, so that a change to it retires what it made."""
    return origin.digest(Path(__file__).parent)


def cached(target: str, digest: str, make: Callable[[], bytes]) -> bytes:
    """The code for the IR with this digest. `target` names the device's features and its compiler's version."""
    key = f"{_renderers()} {target} {digest}"
    if (code := fetch(key)) is None:
        store(key, code := make())
    return code


def fetch(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = _path(key).read_bytes()
        if stored[:CHECKSUM_BYTES] == _checksum(key, stored[CHECKSUM_BYTES:]):
            return stored[CHECKSUM_BYTES:]
    return None


def store(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        _write_whole(_path(key), _checksum(key, content) + content)


def _path(key: str) -> Path:
    return folder() / hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + content).digest()


def _write_whole(path: Path, content: bytes) -> None:
    import tempfile  # slow to import, and a warm start writes nothing

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
