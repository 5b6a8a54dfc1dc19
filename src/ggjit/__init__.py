"""ggjit: ggml's ops and weight formats, each written once and compiled at run time.

The names in `__all__` are the public interface: those imported here, and the ops that `ggjit.ops` exports. Every
submodule but `kernel`, `numpy` and `random` is internal.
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
    from ggjit import numpy as numpy
    from ggjit import random as random
    from ggjit.calibration.convert import convert as convert
    from ggjit.calibration.imatrix import imatrix as imatrix
    from ggjit.distributed.replicas import BatchWorker as BatchWorker
    from ggjit.distributed.replicas import serve_app as serve_app
    from ggjit.numpy import bfloat16 as bfloat16
    from ggjit.numpy import bool as bool
    from ggjit.numpy import can_cast as can_cast
    from ggjit.numpy import e as e
    from ggjit.numpy import finfo as finfo
    from ggjit.numpy import float16 as float16
    from ggjit.numpy import float32 as float32
    from ggjit.numpy import float64 as float64
    from ggjit.numpy import iinfo as iinfo
    from ggjit.numpy import inf as inf
    from ggjit.numpy import int8 as int8
    from ggjit.numpy import int16 as int16
    from ggjit.numpy import int32 as int32
    from ggjit.numpy import int64 as int64
    from ggjit.numpy import isdtype as isdtype
    from ggjit.numpy import matmul as matmul
    from ggjit.numpy import nan as nan
    from ggjit.numpy import newaxis as newaxis
    from ggjit.numpy import pi as pi
    from ggjit.numpy import result_type as result_type
    from ggjit.ops import *  # noqa: F403
    from ggjit.random import manual_seed as manual_seed
    from ggjit.random import rand as rand
    from ggjit.random import randint as randint
    from ggjit.random import randn as randn
    from ggjit.training.finetune import finetune as finetune
else:  # these are imported on first use, since running a model needs few of them
    _IMPORTED = [name for name, value in globals().copy().items() if callable(value) and name[0] != "_"]
    _MODULES = ("kernel", "numpy", "random")
    _NOT_STARRED = frozenset({"all", "any", "bool", "max", "min", "pow", "numpy", "random"})  # Python has these too
    _HOMES = {
        "BatchWorker": "distributed.replicas",
        "convert": "calibration.convert",
        "finetune": "training.finetune",
        "imatrix": "calibration.imatrix",
        "serve_app": "distributed.replicas",
        **dict.fromkeys(("manual_seed", "rand", "randint", "randn"), "random"),
        **dict.fromkeys(("matmul", "can_cast", "finfo", "iinfo", "isdtype", "result_type"), "numpy"),
        **dict.fromkeys(("bfloat16", "float16", "float32", "float64", "int8", "int16", "int32", "int64"), "numpy"),
        **dict.fromkeys(("bool", "e", "inf", "nan", "newaxis", "pi"), "numpy"),
    }

    def __getattr__(name):
        if name == "__all__":
            value = sorted({*_IMPORTED, *_MODULES, *_HOMES, *ops.__all__} - _NOT_STARRED)
        elif name in _MODULES:
            value = importlib.import_module(f"ggjit.{name}")
        elif name in _HOMES:
            value = getattr(importlib.import_module(f"ggjit.{_HOMES[name]}"), name)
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
        return sorted({*__getattr__("__all__"), *_NOT_STARRED, *globals()})
