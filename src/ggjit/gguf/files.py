"""Mapping a file to read it and replacing one atomically, with the system's errors turned into ours."""

import contextlib
import mmap
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from ggjit.errors import ArgumentError, FileError, FormatError, NotFoundError

SYNC_SECONDS = 0.1


def as_path(path: str | os.PathLike[str]) -> Path:
    """`path` with a leading `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ArgumentError(f"{text!r} is not a path")
    return Path(os.path.expanduser(text))


def quoted(text: str | Path) -> str:
    """Outside text for a message: control codes are escaped, and the middle of a very long text is left out."""
    text = str(text)
    return repr(text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}")


def map_file(path: Path) -> mmap.mmap:
    """Map all of a file, read-only. Placeholders that failed downloads leave behind are recognized and refused."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileError(f"{quoted(path)} is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise FileError(f"{quoted(path)} is not a regular file, so it cannot be mapped")
        if status.st_size == 0:
            raise FormatError(f"{quoted(path)} is empty; download it again")
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{quoted(path)} does not exist") from None
    except OSError as error:
        raise FileError(f"cannot read {quoted(path)}: {error.strerror or error}") from error

    start = mapping[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{quoted(path)} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith((b"<!doctype", b"<html", b"<head")):
        raise FormatError(f"{quoted(path)} is an HTML page; download the file itself, not the page that shows it")
    return mapping


@contextlib.contextmanager
def _syncing(file: BinaryIO) -> Iterator[None]:
    """Sends what has been written to the disk meanwhile, so that little is left to wait for at the end."""
    done = threading.Event()

    def sync() -> None:
        while not done.wait(SYNC_SECONDS):
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as beside:
        syncs = beside.submit(sync)
        try:
            yield
        finally:
            done.set()
    syncs.result()  # the system reports a failed write only once


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well. Mappings of the old file stay valid."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, as open() would
    if os.path.exists(target) and not os.path.isfile(target):
        what = "a folder" if os.path.isdir(target) else "not a regular file"
        raise FileError(f"cannot write {quoted(path)}: it is {what}")
    if not os.path.isdir(target.parent):
        raise NotFoundError(f"cannot write {quoted(path)}: the folder {quoted(target.parent)} does not exist")
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
    try:
        with draft.open("xb") as file:
            with _syncing(file):
                yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on missing data
        with contextlib.suppress(OSError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        os.replace(draft, target)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {quoted(path)}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
