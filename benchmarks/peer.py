"""llama.cpp, driven through llama-cpp-python's bindings of its C interface."""

import ctypes
import logging
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
from llvmlite import binding

INSTALL = (
    'CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" '
    "pip install --force-reinstall --no-cache-dir --no-binary llama-cpp-python llama-cpp-python"
)

try:
    import llama_cpp
except ImportError:
    sys.exit(f"This needs llama.cpp, built for this machine:\n  {INSTALL}")

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
llama_cpp.llama_backend_init()

VERSION: str = llama_cpp.__version__
# LLVM's names for the instructions that decide the speed of quantized products, and llama.cpp's.
_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avxvnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "neon": "NEON",
    "dotprod": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def system_info() -> str:
    return str(llama_cpp.llama_print_system_info().decode()).strip(" |")


def require_native() -> None:
    """Exit unless llama.cpp uses this CPU's vector instructions: a generic build is several times slower."""
    host, built = binding.get_host_cpu_features(), system_info()
    missing = [theirs for ours, theirs in _FEATURES.items() if host.get(ours) and f" {theirs} = 1" not in built]
    if missing:
        sys.exit(f"This CPU has {', '.join(missing)}, but llama.cpp was built without. Build it again:\n  {INSTALL}")


def quantize(source: Path, output: Path, quant: str, threads: int = 0) -> Path:
    """Have llama.cpp's quantizer write `output`, which appears only when it is whole."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = threads  # 0 is all
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")
    draft = output.with_suffix(f".{os.getpid()}.part")
    try:
        if llama_cpp.llama_model_quantize(bytes(source), bytes(draft), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantize {source} to {quant}")
        return draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def embedding(path: Path, ids: Sequence[int], pooled: bool = True) -> npt.NDArray[np.float32]:
    """An encoder's vector by the file's own pooling and not normalized, or else the state of each token."""
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp could not open {path}")
    params, width = llama_cpp.llama_context_default_params(), llama_cpp.llama_model_n_embd(model)
    params.embeddings, params.pooling_type, params.flash_attn_type = True, -1 if pooled else 0, 0
    params.n_threads = params.n_threads_batch = 1
    context, tokens = llama_cpp.llama_init_from_model(model, params), (llama_cpp.llama_token * len(ids))(*ids)
    if not context or llama_cpp.llama_encode(context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
        raise RuntimeError(f"llama.cpp could not run {path}")
    found = llama_cpp.llama_get_embeddings_seq(context, 0) if pooled else llama_cpp.llama_get_embeddings(context)
    result = np.ctypeslib.as_array(found, (width,) if pooled else (len(ids), width)).copy()
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return result


class Peer:
    """A model on the CPU, with one context that uses flash attention and one that does not."""

    def __init__(self, path: Path, threads: int, context: int, sequences: int = 1) -> None:
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = 0
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), model_params)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not open {path}")
        self.vocab: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(context, 0, 1)
        self._contexts = {}
        for flash in (True, False):
            params = llama_cpp.llama_context_default_params()
            params.n_ctx = params.n_batch = context
            params.n_threads = params.n_threads_batch = threads
            params.n_seq_max = sequences
            params.flash_attn_type = int(flash)
            params.op_offload = params.offload_kqv = False  # a build with a GPU backend must still use the CPU
            self._contexts[flash] = llama_cpp.llama_init_from_model(self._model, params)
            if not self._contexts[flash]:
                raise RuntimeError(f"llama.cpp could not make a context for {path}")

    def close(self) -> None:
        for context in self._contexts.values():
            llama_cpp.llama_free(context)
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_model_free(self._model)

    def seconds(self, batches: Sequence[Sequence[int]], flash: bool, every_row: bool = False, kept: int = 0) -> float:
        """The time inside llama_decode to read `batches` as one sequence, after the first `kept` tokens of the last."""
        memory = llama_cpp.llama_get_memory(self._contexts[flash])
        if not kept:
            llama_cpp.llama_memory_clear(memory, False)
        elif not llama_cpp.llama_memory_seq_rm(memory, 0, kept, -1):
            raise RuntimeError("llama.cpp cannot roll this model's cache back")
        position, total = kept, 0.0
        for ids in batches:
            last = len(ids) - 1
            total += self._decode([(0, position + at, id, every_row or at == last) for at, id in enumerate(ids)], flash)
            position += len(ids)
        return total

    def seconds_together(self, streams: Sequence[Sequence[int]], flash: bool) -> float:
        """The same for new sequences of one length, with a token of each in every batch."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._contexts[flash]), False)
        return sum(
            self._decode([(sequence, position, id, True) for sequence, id in enumerate(ids)], flash)
            for position, ids in enumerate(zip(*streams, strict=True))
        )

    def _decode(self, rows: Sequence[tuple[int, int, int, bool]], flash: bool) -> float:
        """Each row is a sequence, a position, a token, and whether its logits are wanted. Nothing is sampled."""
        context, batch = self._contexts[flash], self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        start = time.perf_counter()
        status = llama_cpp.llama_decode(context, batch)
        llama_cpp.llama_synchronize(context)
        seconds = time.perf_counter() - start
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        return seconds

    def logits(self, ids: Sequence[int], flash: bool = True) -> npt.NDArray[np.float32]:
        """(len(ids), vocab)"""
        self.seconds([ids], flash, every_row=True)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._contexts[flash]), (len(ids), self.vocab)).copy()
