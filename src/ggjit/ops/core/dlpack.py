"""bf16 through DLPack. NumPy does the exchange, but knows no bf16, so it sees the same bits labelled as integers."""

import ctypes
from dataclasses import dataclass
from typing import Any

UINT, BFLOAT = 1, 4  # DLPack's type codes
CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # by the capsule's name, the type code's byte in its struct

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Relabelled:
    """Exports what `source` exports, with another type code."""

    source: Any
    code: int

    def __dlpack__(self, **options: Any) -> Any:
        name = _name(capsule := self.source.__dlpack__(**options))
        ctypes.c_uint8.from_address(_pointer(capsule, name) + CODE_OFFSETS[name]).value = self.code
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.source.__dlpack_device__()
