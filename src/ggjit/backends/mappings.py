"""Memory-mapped files that detect being changed in place, as by `cp` over a model or a restarted download.

This is not in `system/` because surviving a truncation takes a native SIGBUS handler, which the CPU backend compiles.
"""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from ggjit.backends.registry import get_device, is_open
from ggjit.errors import Error, FileError, quoted
from ggjit.system import machine, process


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file. It stays valid if the file is deleted, renamed or replaced."""

    _path: str
    _opened: os.stat_result
    _invalid = False
    # Set by the CPU, once it catches this mapping's bus errors.
    faulted: Callable[[], bool] | None = None
    before_unmapping: Callable[[], None] | None = None

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        with open(path, "rb", opener=machine.open_shared) as file:
            status = os.fstat(file.fileno())
            try:
                mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            except ValueError:  # the file has become empty since the caller checked
                raise _changed(os.path.abspath(path)) from None
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
                raise process.no_memory(f"map the {status.st_size:,} bytes of {quoted(path)}") from None
        mapping._path, mapping._opened = os.path.abspath(path), status
        if is_open("cpu"):  # reading a header alone is not worth loading LLVM for
            with suppress(Error):  # a broken file should be named even where there is no room to compile
                get_device().watch(mapping)
        return mapping

    def close(self) -> None:
        self._unwatch()
        super().close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._unwatch()

    def _unwatch(self) -> None:
        unwatch, self.faulted, self.before_unmapping = self.before_unmapping, None, None
        if unwatch:
            unwatch()

    def check(self) -> None:
        """Raises if the file has changed. Call it before a read, and also after, to know that the read was valid."""
        if self._invalid or self._has_changed() or (self.faulted and self.faulted()):
            self._invalid = True
            raise _changed(self._path)

    def _has_changed(self) -> bool:
        try:
            now = os.stat(self._path)  # by name, since a second descriptor would halve the shards that can be open
        except OSError:
            now = None
        if now and os.path.samestat(now, self._opened):
            return now.st_size != len(self) or now.st_mtime_ns != self._opened.st_mtime_ns
        try:
            return self.size() < len(self)
        except OSError:  # a file on a network share has gone
            return True


def _changed(path: str) -> FileError:
    return FileError(
        f"{quoted(path)} was changed or became unreadable while it was in use; load it again. "
        "To replace a file that is in use, write a new one and rename it"
    )


@contextmanager
def reading(mapping: mmap.mmap) -> Iterator[None]:
    """Wraps a copy out of a mapping, and raises FileError if the file changed before or during it."""
    if not isinstance(mapping, MappedFile):
        yield
        return
    mapping.check()
    get_device().watch(mapping)
    yield
    mapping.check()
