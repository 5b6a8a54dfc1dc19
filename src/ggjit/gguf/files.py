"""Mapping a file to read it and replacing one atomically, with the system's errors turned into ours."""

import contextlib
import errno
import mmap
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from ggjit.backends.mappings import MappedFile
from ggjit.errors import ArgumentError, FileError, FormatError, NotFoundError, quoted
from ggjit.system import machine

SYNC_SECONDS = 0.1
_PAGE = re.compile(rb"(<!--.*?-->\s*|<\?xml.*?>\s*){0,2}<(!doctype|html|head)", re.DOTALL)
_OPEN_FILES = "/proc/self/fd"


def as_path(path: str | bytes | os.PathLike[str]) -> Path:
    """`path` with a leading `~` expanded."""
    try:
        text = os.fsdecode(path)
        raw = os.fsencode(text)
    except TypeError:
        raise ArgumentError(f"expected a path, not {type(path).__name__}") from None
    except UnicodeError as error:
        raise ArgumentError(f"{quoted(path)} cannot be a path in this system's encoding, {error.args[0]}") from None
    if not raw or b"\0" in raw:
        raise ArgumentError(f"{quoted(text)} is not a path")
    return Path(os.path.expanduser(text))


def unreadable(path: Path, error: OSError) -> FileError:
    """The error to raise when the system refuses to look at or open `path`."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        return FileError(f"cannot read {quoted(path)}: {error.strerror or error}")
    try:
        lost = os.readlink(path)
    except OSError:
        return NotFoundError(f"{quoted(path)} does not exist")
    return NotFoundError(f"{quoted(path)} is a link to {quoted(lost)}, which does not exist; get that file again")


def map_file(path: Path) -> mmap.mmap:
    """Map all of a file, read-only. Placeholders that failed downloads leave behind are recognized and refused."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileError(f"{quoted(path)} is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise FileError(f"{quoted(path)} is not a regular file, so it cannot be mapped; save its content as one")
        if status.st_size == 0:
            raise FormatError(f"{quoted(path)} is empty; download it again")
        mapping = MappedFile.open(path)
    except FileError:
        raise
    except OSError as error:
        raise unreadable(path, error) from error

    start = mapping[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{quoted(path)} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if _PAGE.match(start):
        raise FormatError(f"{quoted(path)} is an HTML page; download the file itself, not the page that shows it")
    return mapping


@contextlib.contextmanager
def _syncing(file: BinaryIO) -> Iterator[None]:
    """Calls fsync in the background while the file is written, so that the last one has little to wait for."""
    done = threading.Event()

    def sync() -> None:
        while not done.wait(SYNC_SECONDS):
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as pool:
        syncs = None
        with contextlib.suppress(RuntimeError):  # no thread is to be had, so all is sent at the end
            syncs = pool.submit(sync)
        try:
            yield
        finally:
            done.set()
    if syncs:
        syncs.result()  # the system reports a failed write only once


def check_writable(path: Path, overwrite: bool) -> Path:
    """The file that writing to `path` would make or replace: as with open(), a symbolic link is written through."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        mode = stat.S_IFREG
    except OSError as error:
        raise FileError(f"cannot write {quoted(path)}: {error.strerror or error}") from error
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise FileError(f"cannot write {quoted(path)}: it is {what}; give the name of a file")
    if not overwrite and os.path.lexists(path):
        raise _exists(path)
    target = Path(os.path.realpath(path))
    if not os.path.isdir(target.parent):
        raise NotFoundError(f"cannot write {quoted(path)}: the folder {quoted(target.parent)} does not exist")
    if not os.access(target.parent, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise FileError(f"cannot write {quoted(path)}: the folder {quoted(target.parent)} is read-only; choose another")
    return target


def _exists(path: Path) -> FileError:
    return FileError(f"{quoted(path)} exists already; choose another name, or pass --overwrite")


@contextlib.contextmanager
def replacing(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well. Mappings of the old file stay valid.

    Where the system allows, it has no name until it is whole, so that even a killed process leaves nothing.
    """
    target = check_writable(path, overwrite)
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
    try:
        nameless = _open_nameless(target.parent)
        with nameless or temporary.open("xb") as file:
            with contextlib.suppress(OSError):  # first, so that a private file's successor is never open to others
                os.chmod(file.fileno() if nameless else temporary, target.stat().st_mode & 0o777)
            with _syncing(file):
                yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on missing data
            if nameless:
                _give_name(file, temporary)
        if overwrite:
            machine.replace_file(temporary, target)
        else:
            _move_if_absent(temporary, target)
    except FileError:
        raise
    except FileExistsError:
        raise _exists(path) from None
    except OSError as error:
        remedy = "; make room, or choose another disk" if error.errno in (errno.ENOSPC, errno.EFBIG) else ""
        raise FileError(f"cannot write {quoted(path)}: {error.strerror or error}{remedy}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Only Linux has such files, and not on every file system."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir(_OPEN_FILES):
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    except OSError:
        return None


def _give_name(file: BinaryIO, path: Path) -> None:
    try:  # the absolute path overrides src_dir_fd, but without one Python would link to the entry in /proc itself
        os.link(f"{_OPEN_FILES}/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # a sandbox may forbid links
        file.seek(0)
        with path.open("xb") as copy:
            path.chmod(os.fstat(file.fileno()).st_mode & 0o777)
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())


def _move_if_absent(temporary: Path, target: Path) -> None:
    """Puts `temporary` at `target` only if nothing is there, even if another process is trying the same."""
    try:
        os.link(temporary, target)
    except FileExistsError:
        raise
    except OSError:  # FAT and some network file systems have no links
        target.touch(exist_ok=False)
        os.replace(temporary, target)
