"""ggml's CPU backend, from the libraries that llama-cpp-python builds: just enough to run one graph."""

import ctypes
import math
import os
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import peer

import ggjit as gg
from ggjit.gguf.spec import TYPE_IDS

_FOLDER = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(peer.llama_cpp.__file__).parent / "lib")
_LIBRARIES = [ctypes.CDLL(str(next(_FOLDER.glob(f"*ggml-{name}.*")))) for name in ("cpu", "base")]


class Pointer(c_void_p):
    """A subclass, so that ctypes hands it back whole."""


class _Init(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Tensor(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4))


def function(symbol: str) -> Any:
    return next(getattr(library, symbol) for library in _LIBRARIES if hasattr(library, symbol))


def call(name: str, *args: Any, gives: Any = Pointer) -> Any:
    """`ggml_<name>`. A Python float is a C float, an integer any C integer or enum, and a list an array of int."""

    def converted(arg: Any) -> Any:
        if isinstance(arg, list):
            return (ctypes.c_int * len(arg))(*arg)
        return c_float(arg) if isinstance(arg, float) else c_int64(arg) if isinstance(arg, int) else arg

    found = function(f"ggml_{name}")
    found.restype = gives
    return found(*map(converted, args))


def type_id(dtype: object) -> int:
    return TYPE_IDS[str(dtype)]


class Graph:
    """`graph.add(a, b)` is `ggml_add(ctx, a, b)`, and so on for every op."""

    def __init__(self, threads: int) -> None:
        self._backend, self._contents = call("backend_cpu_init"), []
        self._context, self._weights = (call("init", _Init(1 << 24, None, True)) for _ in range(2))
        self._buffers: list[Pointer] = []
        call("backend_cpu_set_n_threads", self._backend, threads)

    def __getattr__(self, name: str) -> Any:
        return lambda *args: call(name, self._context, *args)

    def input(self, x: gg.Tensor, repacked: bool = False) -> Pointer:
        """`repacked` puts it in the buffer in which llama.cpp keeps the weights that ggml has a faster layout for."""
        context = self._weights if repacked else self._context
        tensor = call("new_tensor", context, type_id(x.dtype), 4, (c_int64 * 4)(*x.ne))
        self._contents.append((tensor, x.tobytes()))
        return tensor

    def prepare(self, result: Pointer) -> None:
        self._result, self._graph = result, call("new_graph", self._context)
        call("build_forward_expand", self._graph, result)
        if call("get_first_tensor", self._weights):
            self._buffers.append(call("backend_alloc_ctx_tensors_from_buft", self._weights, self._repacking()))
        self._buffers.append(call("backend_alloc_ctx_tensors", self._context, self._backend))
        self.reset()

    def _repacking(self) -> Pointer:
        find = call("backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(Pointer), Pointer)(find.value)(
            call("backend_get_device", self._backend)
        )
        number = 0
        while call("backend_buft_name", kinds[number], gives=ctypes.c_char_p) != b"CPU_REPACK":
            number += 1
        return kinds[number]

    def reset(self) -> None:
        for tensor, content in self._contents:
            call("backend_tensor_set", tensor, content, 0, len(content))

    def run(self) -> None:
        if call("backend_graph_compute", self._backend, self._graph, gives=ctypes.c_int):
            raise RuntimeError("ggml could not compute the graph")

    def result(self) -> np.ndarray:
        """Flat, in float64. The result must be contiguous."""
        header = _Tensor.from_address(self._result.value)
        dtype = next(name for name, number in TYPE_IDS.items() if number == header.type)
        raw = ctypes.create_string_buffer(call("nbytes", self._result, gives=c_size_t))
        call("backend_tensor_get", self._result, raw, 0, len(raw))
        return gg.from_bytes(raw.raw, dtype, (math.prod(header.ne),)).numpy().astype(np.float64)

    def close(self) -> None:
        for buffer in self._buffers:
            call("backend_buffer_free", buffer)
        for context in (self._context, self._weights):
            call("free", context)
        call("backend_free", self._backend)
