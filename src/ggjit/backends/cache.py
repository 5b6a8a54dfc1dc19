"""Compiled kernels on disk. The cache is disposable: any fault in it costs a recompile and nothing else."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

CHECKSUM_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("GGJIT_CACHE_DIR") or platformdirs.user_cache_dir("ggjit")) / "kernels"


@cache
def _renderers() -> str:
    """Identifies the code that turns IR into machine code, so that a change to it retires what it made."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def cached(target: str, digest: str, make: Callable[[], bytes]) -> bytes:
    """The code for the IR with this digest. `target` names the device's features and its compiler's version."""
    key = hashlib.sha256(f"{_renderers()} {target} {digest}".encode())
    path = folder() / key.hexdigest()

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(key.digest() + code).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:CHECKSUM_BYTES] == checksum(stored[CHECKSUM_BYTES:]):
            return stored[CHECKSUM_BYTES:]
    code = make()
    with contextlib.suppress(OSError):
        _write_whole(path, checksum(code) + code)
    return code


def _write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
