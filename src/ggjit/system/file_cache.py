"""A bounded folder of cached files, which processes may share. A fault in it raises OSError or is a miss.

Only what this user alone could have written is read. An entry is named by a hash, and begins with a checksum of that
name and its content, which also tells it from a file that is not ours.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

CHECKSUM_BYTES = 32
BLOCK_BYTES = 4096  # the least disk space that a file takes
TRIMS = 32  # a process trims a folder at its first write, and again each time that it has written this part of it
PART_SECONDS = 60  # a .part file older than this was left by a process that was killed

_READING = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)

_until_trim: dict[Path, int] = {}  # bytes


def root() -> Path:
    """The folder that holds ggjit's caches."""
    if chosen := os.environ.get("GGJIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    try:
        usual = Path(platformdirs.user_cache_dir("ggjit"))
    except (RuntimeError, KeyError):
        usual = Path()
    if not usual.is_absolute():
        raise FileNotFoundError("this user has no home folder")
    return usual


def name_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(bytes.fromhex(name))
    digest.update(content)
    return digest.digest()


def disk_bytes(content_bytes: int) -> int:
    return -(-(CHECKSUM_BYTES + content_bytes) // BLOCK_BYTES) * BLOCK_BYTES


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to it. Windows has no such bits, and keeps a user's folders private itself."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


@contextlib.contextmanager
def opened(path: Path, most: int, largest: int, create: bool = False, own: bool = False) -> Iterator[Folder]:
    """The folder is held open, so that nobody can put another in its place once it has been checked."""
    if create:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
    if not hasattr(os, "O_DIRECTORY"):
        yield Folder(None, path, most, largest, own)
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
        yield Folder(handle, path, most, largest, own)
    finally:
        os.close(handle)


@dataclass(frozen=True)
class Folder:
    handle: int | None
    path: Path
    most: int  # bytes in all
    largest: int  # bytes in an entry
    own: bool  # every file that is named like an entry is one, so damaged ones are evicted too

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name) if self.handle is None else name

    def names(self) -> set[str]:
        return set(os.listdir(self.path if self.handle is None else self.handle))

    def read(self, name: str, touch_seconds: float | None = None) -> memoryview | None:
        """None if it is damaged. An entry that was last used over `touch_seconds` ago is marked as used now."""
        with open(os.open(self._at(name), _READING, dir_fd=self.handle), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= self.largest):
                return None
            stored = memoryview(file.readall())
        if stored[:CHECKSUM_BYTES] != _checksum(name, content := stored[CHECKSUM_BYTES:]):
            return None
        if touch_seconds is not None and abs(time.time() - status.st_mtime) > touch_seconds:
            self.touch(name, time.time_ns())
        return content

    def touch(self, name: str, nanoseconds: int) -> None:
        """Sets the time of an entry's last use."""
        with contextlib.suppress(OSError):  # a read-only cache is still usable
            os.utime(self._at(name), ns=(nanoseconds, nanoseconds), dir_fd=self.handle)

    def write(self, name: str, content: bytes | memoryview) -> None:
        if CHECKSUM_BYTES + len(content) > self.largest:
            return
        _until_trim[self.path] = _until_trim.get(self.path, 0) - (nbytes := disk_bytes(len(content)))
        if _until_trim[self.path] < 0:  # first, since the disk may be full
            _until_trim[self.path] = self.most // TRIMS
            self._trim(self.most - self.most // TRIMS - nbytes)
        part = f"{name}.{os.urandom(8).hex()}.part"
        try:
            with open(os.open(self._at(part), _WRITING, 0o600, dir_fd=self.handle), "wb") as file:
                file.writelines([_checksum(name, content), content])
            os.replace(self._at(part), self._at(name), src_dir_fd=self.handle, dst_dir_fd=self.handle)
        finally:
            self.remove(part)

    def _trim(self, most: int) -> None:
        """Removes stale .part files, and then the least recently used entries until the rest take `most` bytes."""
        found, ours = [], re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.part)?")
        with os.scandir(self.path if self.handle is None else self.handle) as listing:
            for each in listing:
                with contextlib.suppress(OSError):  # another process has removed it
                    if (match := ours.fullmatch(each.name)) and each.is_file(follow_symlinks=False):
                        status = each.stat(follow_symlinks=False)
                        if match[1] and abs(time.time() - status.st_mtime) > PART_SECONDS:
                            self.remove(each.name)
                        elif not match[1] and (self.own or status.st_size <= self.largest):
                            found.append((status.st_mtime_ns, each.name, disk_bytes(status.st_size - CHECKSUM_BYTES)))
        total = sum(nbytes for _, _, nbytes in found)
        for _, name, nbytes in sorted(found):
            if total <= most:
                break
            total -= nbytes
            with contextlib.suppress(OSError):
                if self.own or self.read(name) is not None:
                    self.remove(name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._at(name), dir_fd=self.handle)
