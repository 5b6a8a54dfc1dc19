"""ggjit: ggml's ops and weight formats, each written once and compiled at run time.

The names in `__all__` are the public interface: those imported here, and the ops that `ggjit.ops` exports. Every
submodule but `kernel` is internal.
"""

import importlib.util
from typing import TYPE_CHECKING

from ggjit.system import source_version as source_version  # first, since it notes the time before the rest is read

# isort: split
from ggjit import ops
from ggjit.backends import devices as devices
from ggjit.engine.outputs import Completion as Completion
from ggjit.engine.stream import Stream as Stream
from ggjit.errors import ArgumentError as ArgumentError
from ggjit.errors import ContextError as ContextError
from ggjit.errors import DeviceError as DeviceError
from ggjit.errors import DTypeError as DTypeError
from ggjit.errors import Error as Error
from ggjit.errors import FileError as FileError
from ggjit.errors import FormatError as FormatError
from ggjit.errors import NotFoundError as NotFoundError
from ggjit.errors import OutOfMemoryError as OutOfMemoryError
from ggjit.errors import RangeError as RangeError
from ggjit.errors import ShapeError as ShapeError
from ggjit.errors import UnsupportedError as UnsupportedError
from ggjit.gguf import GGUF as GGUF
from ggjit.gguf import save_gguf as save_gguf
from ggjit.graph import dim as dim
from ggjit.model import Model as Model
from ggjit.model import load as load
from ggjit.text import Tokenizer as Tokenizer

if TYPE_CHECKING:
    from ggjit import kernel as kernel
    from ggjit.calibration.convert import convert as convert
    from ggjit.calibration.imatrix import imatrix as imatrix
    from ggjit.distributed.replicas import BatchWorker as BatchWorker
    from ggjit.distributed.replicas import serve_app as serve_app
    from ggjit.ops import *  # noqa: F403
else:  # these are imported on first use, since running a model needs few of them
    _IMPORTED = [name for name, value in globals().copy().items() if callable(value) and name[0] != "_"]
    _MODULES = {
        "BatchWorker": "ggjit.distributed.replicas",
        "convert": "ggjit.calibration.convert",
        "imatrix": "ggjit.calibration.imatrix",
        "serve_app": "ggjit.distributed.replicas",
    }

    def __getattr__(name):
        if name == "__all__":
            value = sorted({*_IMPORTED, "kernel", *_MODULES, *ops.__all__})
        elif name == "kernel":
            value = importlib.import_module("ggjit.kernel")
        elif name in _MODULES:
            value = getattr(importlib.import_module(_MODULES[name]), name)
        elif (
            not name.isidentifier()
            or name[0] == "_"
            or importlib.util.find_spec(f"ggjit.{name}")  # `from ggjit import cli` asks here before it imports that
            or not callable(value := getattr(ops, name, None))
        ):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
