"""What gpu.py does on a device. Each job has a process of its own, and prints each finding at once, as JSON."""

import json
import sys
import time
import warnings
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
from gpu_models import SHAPES, Shape, bytes_per_token, load, random_model

import ggjit as gg
from ggjit import conformance
from ggjit.backends import get_device
from ggjit.bench.speed import measure_speed
from ggjit.graph import autotune

Findings = Iterator[dict[str, Any]]

TOLERANCE = 1.25  # times the CPU's own error from rounding activations to int8


def describe(device: str) -> Findings:
    info, driver = get_device(device).info(), get_device(device).driver_version.strip()
    yield {"hardware": info.hardware, "kind": info.kind, "driver": driver, "features": " ".join(info.features)}


def cases(device: str, level: str, shard: int, shards: int) -> Findings:
    """A share of the ops. The smallest cases come first, so that a run that is cut short has tried most ops."""
    chosen = conformance.select(conformance.Level[level.upper()])
    ops = sorted({case.op for case in chosen})[shard::shards]
    yield {"cases": len(chosen)}
    for case in sorted((case for case in chosen if case.op in ops), key=lambda case: case.level):
        yield {"doing": str(case)}
        (outcome,) = conformance.sweep(device, [case])
        yield {"failure": f"{case}: {outcome.failure}"} if outcome.failure else {"case_passed": True}


def models(device: str) -> Findings:
    """A tiny model's logits beside those of its weights in f32, for a prompt and for the other batch sizes' kernels."""
    is_emulator = get_device(device).info().kind == "software"
    for quant in ["q4_k_m"] if is_emulator else ["q4_k_m", "q4_0"]:
        yield {"doing": f"a tiny model in {quant}"}
        logits = []
        for name, dequantized in (("cpu", True), ("cpu", False), (device, False)):
            with load(random_model(SHAPES["tiny"], quant, dequantized), name) as model:
                logits.append(
                    np.concatenate([model.logits(range(count)) for count in (1, 5, 20 if is_emulator else 140)])
                )
        on_cpu, error = (np.linalg.norm(each - logits[0]) / np.linalg.norm(logits[0]) for each in logits[1:])
        text = f"{quant} has a relative error of {error:.2g} (the CPU's is {on_cpu:.2g})"
        yield {"model": text} if error <= TOLERANCE * on_cpu else {"failure": f"a tiny model in {text}"}


def read_bandwidth(device: str, rows: int) -> float:
    """In GB/s, from the sums of rows of 32 KiB. Each run reads them eight times, so that its wait counts for little."""
    x = gg.cont(gg.repeat(gg.tensor(np.ones(8192), "f32", device), (rows + 8, 8192)))
    total, times = gg.compile(lambda x: [gg.sum_rows(x[first : first + rows]) for first in range(8)]), []
    for _ in range(4):
        start = time.perf_counter()
        total(x)
        times.append(time.perf_counter() - start)
    return 8 * rows * 4 * 8192 / median(times[1:]) / 1e9


def speed(device: str, sizes: list[int], quant: str, prompt: int) -> Findings:
    """With fewer layers if the device has no room for all."""
    shape, is_emulator = Shape(*sizes), get_device(device).info().kind == "software"
    yield {"doing": "measuring bandwidth"}
    yield {"read_gb_per_second": read_bandwidth(device, 256 if is_emulator else 16384)}
    free = get_device(device).free_bytes() or sys.maxsize
    while shape.num_hidden_layers > 2 and bytes_per_token(shape, quant) + (3 << 29) > free:
        shape = shape._replace(num_hidden_layers=shape.num_hidden_layers // 2)
    yield {"doing": "loading the model", "layers": shape.num_hidden_layers, "bytes": bytes_per_token(shape, quant)}
    with load(random_model(shape, quant), device) as model:
        yield {"doing": "generating", "tiles": {subject: name for (_, subject), name in autotune.winners.items()}}
        timed = measure_speed(model, 0, 8 if is_emulator else 64, 3)
        yield {"generation": timed.generation_tokens_per_second, "host_seconds": timed.host_seconds_per_token}
        yield {"doing": "reading a prompt"}
        yield {"prompt": measure_speed(model, prompt, 0, 3).prompt_tokens_per_second}


def save(path: str, sizes: list[int], quant: str) -> Findings:
    """The same model as a file for llama.cpp."""
    file = random_model(Shape(*sizes), quant)
    gg.save_gguf(path, file.tensors, {**file.metadata, "tokenizer.ggml.model": "none"})
    yield {"saved": True}


def report(finding: dict[str, Any]) -> None:
    print(json.dumps(finding), flush=True)


if __name__ == "__main__":
    job, *arguments = json.loads(sys.argv[1])
    warnings.showwarning = lambda message, *_: report({"warning": str(message)})  # such as of a failed self-test
    try:
        for each in globals()[job](*arguments):
            report(each)
    except gg.Error as error:
        sys.exit(" ".join(str(error).split()))
