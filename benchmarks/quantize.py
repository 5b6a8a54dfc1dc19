"""Compare quantizing with llama.cpp's: each encoder's error on SmolLM2's weights, and the time to convert a model.

Errors are root mean squares, ours over llama.cpp's, for each tensor. Exits with 1 if one is above 1.02, or if a format
that ggml rounds plainly has other bytes. Our time starts from an empty kernel cache. Both
sides use every core that the process may: limit those with taskset. The codebook formats have a part of their own, with
measured importances, in which each encoder is timed on one thread.
"""

import argparse
import ctypes
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import files
import ggml
import numpy as np
import peer

import ggjit as gg
from ggjit.calibration.threads import limited
from ggjit.dtypes.codebooks import CODEBOOKS
from ggjit.system.machine import usable_cores
from ggjit.weights.imatrix import read_importance

BOUND = 1.02
ROUNDED = ("q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q8_k", "tq1_0", "tq2_0", "mxfp4", "nvfp4")
SEARCHED = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
WEIGHTED = ("q4_0", "q4_1", "q5_0", "q5_1", *SEARCHED)
MIXES = ("q8_0", "q4_0", "q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs")
COLUMNS = 768  # SmolLM2's rows of 576 are regrouped, so that every block divides them


def _address(array: np.ndarray | None) -> ctypes.c_void_p | None:
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def their_bytes(x: np.ndarray, dtype: str, importance: np.ndarray | None) -> bytes:
    raw = np.zeros(gg.dtypes.dtype(dtype).nbytes(x.size), np.uint8)
    if dtype in ("q8_1", "q8_k"):  # only ggml's products write these
        ggml.function(f"quantize_row_{dtype.replace('k', 'K')}_ref")(_address(x), _address(raw), ctypes.c_int64(x.size))
    else:
        if importance is None and dtype in ("iq1_s", "iq2_xxs", "iq2_xs"):  # ggml would abort
            importance = np.ones(x.shape[1], np.float32)
        ggml.call("quantize_chunk", ggml.type_id(dtype), _address(x), _address(raw), 0, *x.shape, _address(importance))
    return raw.tobytes()


def their_values(raw: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if dtype == "q8_1":  # ggml has no decoder for it, but Q8_0 is the same without the sums
        raw, dtype = np.delete(np.frombuffer(raw, np.uint8).reshape(-1, 36), [2, 3], 1).tobytes(), "q8_0"
    values = np.empty(shape, np.float32)
    ggml.function(f"dequantize_row_{dtype.replace('_k', '_K')}")(raw, _address(values), ctypes.c_int64(values.size))
    return values


def compare(x: np.ndarray, dtype: str, importance: np.ndarray | None) -> tuple[float, bool, bool]:
    """The ratio of the errors, whether the bytes are equal, and whether we decode ours as ggml does."""
    ours = gg.tensor(x).astype(dtype, importance)
    both = ours.tobytes(), their_bytes(x, dtype, importance)
    alike = np.array_equal(ours.numpy(), their_values(both[0], dtype, x.shape))
    return error_ratio(x, dtype, importance, *both), both[0] == both[1], alike


def error_ratio(x: np.ndarray, dtype: str, importance: np.ndarray | None, ours: bytes, theirs: bytes) -> float:
    misses = (their_values(raw, dtype, x.shape) - x for raw in (ours, theirs))
    sums = [np.sum(np.square(each, dtype=np.float64) * (1 if importance is None else importance)) for each in misses]
    return math.sqrt(sums[0] / sums[1])


def errors(source: Path, rows: int) -> bool:
    matrices = []
    for tensor in gg.GGUF(source).tensors.values():
        if tensor.ndim == 2:
            x = tensor.numpy().reshape(-1, COLUMNS)
            matrices.append(x[:: -(-len(x) // rows) if rows else 1].astype(np.float32))
    # Mean squares of activations spread over orders of magnitude.
    importances = np.random.default_rng(0).lognormal(0, 1.5, (len(matrices), COLUMNS)).astype(np.float32)
    print("| Type | Importance | Median ratio | Worst ratio | Same bytes | Decodes alike |\n" + "| --- " * 6 + "|")
    good = True
    for dtype, weighted in [*((each, False) for each in ROUNDED + SEARCHED), *((each, True) for each in WEIGHTED)]:
        results = [compare(x, dtype, w if weighted else None) for x, w in zip(matrices, importances, strict=True)]
        ratios, same, alike = np.array(results).T
        good &= bool(ratios.max() <= BOUND and alike.all() and (same.all() or weighted or dtype in SEARCHED))
        counts = [f"{each.sum():.0f} of {len(each)}" for each in (same, alike)]
        cells = [dtype, "yes" if weighted else "no", f"{np.median(ratios):.3f}", f"{ratios.max():.3f}", *counts]
        print(f"| {' | '.join(cells)} |", flush=True)
    return good


def codebooks(source: Path, scratch: Path) -> bool:
    """Seconds include our compiling and llama.cpp's building of its tables. The time for a weight leaves those out."""
    text = Path(__file__).parents[1] / "docs" / "architecture.md"
    tensors, matrices = gg.GGUF(source).tensors, []
    for name, importance in read_importance(gg.imatrix(source, scratch / "imatrix", text, chunks=4)).entries.items():
        x = (
            tensors[name].numpy().reshape(-1, math.lcm(importance.size, 256))
        )  # rows are joined until blocks divide them
        matrices.append((x[:: len(x) // 8][:8].astype(np.float32), np.resize(importance, x.shape[1])))
    count, good = sum(x.size for x, _ in matrices), True

    def ours(x: np.ndarray, dtype: str, importance: np.ndarray | None) -> bytes:
        return gg.tensor(x).astype(dtype, importance).tobytes()

    print(f"\n{count:,} weights of {len(matrices)} matrices\n")
    titles = (
        "Type",
        "Importance",
        "Median ratio",
        "Worst ratio",
        "ggjit, s",
        "llama.cpp, s",
        "ggjit, ns",
        "llama.cpp, ns",
    )
    print(f"| {' | '.join(titles)} |\n" + "| --- " * len(titles) + "|")
    for dtype in (each.name for each in CODEBOOKS):
        for weighted in (True, False):
            ggml.call("quantize_free")
            cases = [(x, dtype, importance if weighted else None) for x, importance in matrices]
            raws, whole, warm = [], [], []
            for encode in (ours, their_bytes):
                start = time.process_time()
                for case in cases[:8]:  # of each shape
                    encode(*case)
                middle = time.process_time()
                raws.append([encode(*case) for case in cases])
                whole.append(f"{time.process_time() - start:.2f}")
                warm.append(f"{(time.process_time() - middle) / count * 1e9:.0f}")
            ratios = [error_ratio(*case, *both) for case, *both in zip(cases, *raws, strict=True)]
            good &= max(ratios) <= BOUND
            cells = [
                dtype,
                "yes" if weighted else "no",
                f"{np.median(ratios):.3f}",
                f"{max(ratios):.3f}",
                *whole,
                *warm,
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return good


# Both sides are timed around the library's call. Ours is a new process with an empty kernel cache, so it compiles.
CONVERTING = """
import sys, time
from ggjit import convert
start = time.perf_counter()
convert(*sys.argv[1:])
print(time.perf_counter() - start)
"""


def times(source: Path, mixes: list[str], scratch: Path, rounds: int) -> None:
    print("\n| Mix | ggjit, s | With Python's start | llama.cpp, s | Speed ratio | Same types |\n" + "| --- " * 6 + "|")
    ours, theirs = scratch / "ours.gguf", scratch / "theirs.gguf"
    for mix in mixes:
        seconds = []
        for number in range(rounds):
            environment = {**os.environ, "GGJIT_CACHE_DIR": str(scratch / f"{mix}-{number}")}
            start = time.perf_counter()
            own = float(
                subprocess.check_output(
                    [sys.executable, "-Wignore", "-c", CONVERTING, source, ours, mix], env=environment
                )
            )
            middle = time.perf_counter()
            peer.quantize(source, theirs, mix, usable_cores())
            their_time = time.perf_counter() - middle
            seconds.append((own, middle - start, their_time, their_time / own))
            types = [{name: info.type for name, info in gg.GGUF(path).infos.items()} for path in (ours, theirs)]
            ours.unlink()
            theirs.unlink()
        cells = [mix, *(f"{each:.2f}" for each in np.median(seconds, 0))]
        print(f"| {' | '.join(cells)} | {'yes' if types[0] == types[1] else 'NO'} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("errors", "codebooks", "times"), help="all by default")
    parser.add_argument("--model", choices=files.TITLES, default="smollm2", help="the model that is timed")
    parser.add_argument("--file", type=Path, help="an f16 GGUF file to use instead of making one")
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=64, help="evenly spread rows of each tensor to compare; 0 for all")
    options = parser.parse_args()
    peer.require_native()

    def source(model: str) -> Path:
        return options.file or files.prepare(model, ["f16"])["f16"]

    good = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GGJIT_CACHE_DIR"] = scratch
        if options.part in (None, "errors"):
            good &= errors(source("smollm2"), options.rows)
        if options.part in (None, "codebooks"):
            with limited(1):
                good &= codebooks(source("smollm2"), Path(scratch))
        if options.part in (None, "times"):
            times(source(options.model), options.mixes, Path(scratch), options.rounds)
    return not good


if __name__ == "__main__":
    sys.exit(main())
