"""Compiled kernels on disk. The cache is disposable: any fault in it costs a recompile and nothing else.

Its entries are machine code, so only what this user alone could have written is read. An entry is named by its key's
hash, and begins with a checksum of that name and its content, which also tells it from a file that is not ours.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs

from ggjit.system import source_version

CHECKSUM_BYTES = 32
MAX_BYTES = 256 << 20
LARGEST_ENTRY = 16 << 20
BLOCK_BYTES = 4096  # the least disk space that a file takes
TRIMS = 32  # a process trims the folder at its first write, and again after each MAX_BYTES / TRIMS that it writes
TOUCH_SECONDS = 600  # an entry's time of last use is updated at most this often, so most starts write nothing
PART_SECONDS = 60  # a .part file older than this was left by a process that was killed

_READING = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)

_until_trim: dict[Path, int] = {}  # bytes


def folder() -> Path:
    if chosen := os.environ.get("GGJIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), "kernels")
    try:
        usual = Path(platformdirs.user_cache_dir("ggjit"), "kernels")
    except (RuntimeError, KeyError):
        usual = Path()
    if not usual.is_absolute():
        raise FileNotFoundError("this user has no home folder")
    return usual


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
    with contextlib.suppress(OSError), _opened(folder()) as entries:
        return entries.read(_name(key), used=True)
    return None


def store(key: str, content: bytes) -> None:
    if CHECKSUM_BYTES + len(content) > LARGEST_ENTRY:
        return
    with contextlib.suppress(OSError):
        path = folder()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
        with _opened(path) as entries:
            _until_trim[path] = _until_trim.get(path, 0) - _disk_bytes(CHECKSUM_BYTES + len(content))
            if _until_trim[path] < 0:  # first, since the disk may be full
                _until_trim[path] = MAX_BYTES // TRIMS
                entries.trim(MAX_BYTES - MAX_BYTES // TRIMS - _disk_bytes(CHECKSUM_BYTES + len(content)))
            entries.write(_name(key), content)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(bytes.fromhex(name) + content).digest()


def _disk_bytes(nbytes: int) -> int:
    return nbytes + -nbytes % BLOCK_BYTES


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to it. Windows has no such bits, and keeps a user's folders private itself."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[_Entries]:
    """The folder is held open, so that nobody can put another in its place once it has been checked."""
    if not hasattr(os, "O_DIRECTORY"):
        yield _Entries(None, str(path))
        return
    try:
        handle = os.open(path, _READING | os.O_DIRECTORY)
    except OSError:
        if path.lstat().st_uid != os.geteuid():  # only the user's own link is followed
            raise
        handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(handle)):
            raise PermissionError(f"others can write to {path}")
        yield _Entries(handle, "")
    finally:
        os.close(handle)


@dataclass(frozen=True)
class _Entries:
    handle: int | None
    prefix: str  # the folder's path, where there is no handle

    def _at(self, name: str) -> str:
        return os.path.join(self.prefix, name)

    def read(self, name: str, used: bool = False) -> bytes | None:
        handle = os.open(self._at(name), _READING, dir_fd=self.handle)
        try:
            status = os.fstat(handle)
            if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= LARGEST_ENTRY):
                return None
            stored = os.read(handle, status.st_size)
        finally:
            os.close(handle)
        if stored[:CHECKSUM_BYTES] != _checksum(name, content := stored[CHECKSUM_BYTES:]):
            return None
        if used and abs(time.time() - status.st_mtime) > TOUCH_SECONDS:
            with contextlib.suppress(OSError):  # a read-only cache is still usable
                os.utime(self._at(name), dir_fd=self.handle)
        return content

    def write(self, name: str, content: bytes) -> None:
        part = f"{name}.{os.urandom(8).hex()}.part"
        try:
            with open(os.open(self._at(part), _WRITING, 0o600, dir_fd=self.handle), "wb") as file:
                file.write(_checksum(name, content) + content)
            os.replace(self._at(part), self._at(name), src_dir_fd=self.handle, dst_dir_fd=self.handle)
        finally:
            self._remove(part)

    def trim(self, most: int) -> None:
        """Removes stale .part files, and then the least recently used entries until the rest take `most` bytes."""
        found, ours = [], re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.part)?")
        with os.scandir(self.prefix if self.handle is None else self.handle) as listing:
            for each in listing:
                with contextlib.suppress(OSError):  # another process has removed it
                    if (match := ours.fullmatch(each.name)) and each.is_file(follow_symlinks=False):
                        status = each.stat(follow_symlinks=False)
                        if match[1] and abs(time.time() - status.st_mtime) > PART_SECONDS:
                            self._remove(each.name)
                        elif not match[1] and status.st_size <= LARGEST_ENTRY:
                            found.append((status.st_mtime, each.name, _disk_bytes(status.st_size)))
        total = sum(nbytes for _, _, nbytes in found)
        for _, name, nbytes in sorted(found):
            if total <= most:
                break
            total -= nbytes
            with contextlib.suppress(OSError):
                if self.read(name) is not None:
                    self._remove(name)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._at(name), dir_fd=self.handle)
