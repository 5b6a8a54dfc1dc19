"""The errors that input can cause. Each also inherits the built-in that a caller would expect."""

import math
import numbers


def quoted(text: object) -> str:
    """A path or other outside text for a message. Control codes are escaped, but a backslash is left as it was typed,
    and the middle of a very long text is left out."""
    text = str(text)
    return repr(text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}").replace("\\\\", "\\")


class Error(Exception):
    """The base of every error that ggjit raises for its input."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the function does not accept."""


class ShapeError(ArgumentError):
    """Shapes do not fit an op, or each other."""


class DTypeError(Error, TypeError, ValueError):
    """A type is unknown, or an op does not take it."""


class RangeError(Error, IndexError, ValueError):
    """An index, an axis or a token id is out of range."""


class ContextError(ArgumentError):
    """A sequence is longer than the model's context."""


class FileError(Error, OSError):
    """A file cannot be read, written or downloaded."""


class NotFoundError(FileError, FileNotFoundError):
    """A file, a folder or a hub repository does not exist."""


class FormatError(Error, ValueError):
    """A file's content is damaged, or is not what it should be."""


class UnsupportedError(Error, NotImplementedError):
    """The input is valid, but asks for something that ggjit lacks."""


class DeviceError(Error, RuntimeError):
    """A device is absent or lost, or cannot build a kernel."""


class OutOfMemoryError(Error, MemoryError):
    """A device has too little memory."""


def check_number(name: str, value: object, lowest: float, highest: float = math.inf, whole: bool = False) -> None:
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not lowest <= value <= highest:  # type: ignore[operator]
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ArgumentError(f"{name} must be {'an integer' if whole else 'a number'} {span}, not {value!r:.60}")
