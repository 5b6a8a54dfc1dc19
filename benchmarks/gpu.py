"""Check and time every GPU of this machine. It downloads nothing: the models have random weights.

For each device it runs every conformance case, compares a small model's logits with the CPU's, and reports launches and
host time for a token. On real hardware it also measures read bandwidth, and a full-sized model: generation as a share
of that bandwidth, and on CUDA a prompt as a share of PyTorch's rate in bf16.
An emulator is used only if it is named, and gets no speeds. Exits with 1 if a check fails.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import ggjit as gg
from ggjit import conformance, dtypes
from ggjit.backends import get_device
from ggjit.bench.speed import measure_speed
from ggjit.gguf import LazyTensors
from ggjit.models import llama
from ggjit.system.progress import track
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import Settings
from ggjit.weights.quant_mixes import FILE_TYPES, Choice, choose_types, mix_named

# vocabulary, width, hidden, layers, heads, key heads
SHAPES = {
    "small": (512, 256, 512, 30, 4, 2),
    "1b": (128256, 2048, 8192, 16, 32, 8),
    "8b": (128256, 4096, 14336, 32, 32, 8),
}
KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
DISTINCT_ROWS = 509  # a matrix repeats after this many, since speed does not depend on its values
TOLERANCE = 1.25  # times the CPU's own error from rounding activations to int8


def outline(shape: str, quant: str) -> tuple[dict[str, Any], dict[str, tuple[int, ...]], dict[str, Choice]]:
    """A model's metadata, and its tensors' shapes and types."""
    config = dict(zip((*KEYS, "num_key_value_heads"), SHAPES[shape], strict=True))
    model = llama.ARCHITECTURE.map_checkpoint(Settings(config))
    metadata = {"general.architecture": "llama", **{f"llama.{key}": value for key, value in model.settings.items()}}
    shapes = {each.name: each.shape for each in model.weights}
    return metadata, shapes, choose_types(mix_named(quant), metadata, shapes)


def bytes_per_token(shape: str, quant: str) -> int:
    """Of the matrices that a token reads: all but the table, of which it takes one row."""
    _, shapes, choices = outline(shape, quant)
    unread = "token_embd.weight" if "output.weight" in shapes else None
    matrices = [name for name, sizes in shapes.items() if len(sizes) > 1 and name != unread]
    return sum(dtypes.dtype(choices[name].dtype).nbytes(math.prod(shapes[name])) for name in matrices)


def random_model(shape: str, quant: str, dequantized: bool = False) -> ModelFile:
    metadata, shapes, choices = outline(shape, quant)

    def make(number: int, name: str, sizes: tuple[int, ...]) -> gg.Tensor:
        if len(sizes) == 1:
            return gg.tensor(np.ones(sizes), "f32")
        dtype, (rows, columns) = choices[name].dtype, sizes
        spread = 1.0 if name.startswith("token_embd") else 0.3 / math.sqrt(columns)
        values = spread * np.random.default_rng(number).standard_normal((DISTINCT_ROWS, columns), np.float32)
        tile = np.frombuffer(gg.tensor(values, dtype).tobytes(), np.uint8).reshape(DISTINCT_ROWS, -1)
        weights = gg.from_bytes(np.resize(tile, (rows, tile.shape[1])), dtype, sizes)
        return weights.astype("f32") if dequantized else weights

    makers = {name: functools.partial(make, n, name, sizes) for n, (name, sizes) in enumerate(shapes.items())}
    return ModelFile(metadata, LazyTensors(makers))


def load(file: ModelFile, device: str) -> gg.Model:
    return gg.Model(file, get_device(device), threads=None, context=None, repack=True)


def check_model(device: str, quant: str) -> dict[str, Any]:
    ids = list(range(40))
    with load(random_model("small", quant, dequantized=True), "cpu") as model:
        exact = model.logits(ids)
    errors = {}
    for name in ("cpu", device):
        with load(random_model("small", quant), name) as model:
            errors[name] = float(np.linalg.norm(model.logits(ids) - exact) / np.linalg.norm(exact))
            speed = measure_speed(model, 0, 4, 3)
    return {
        "relative_error": errors[device],
        "relative_error_on_cpu": errors["cpu"],
        "passed": errors[device] <= TOLERANCE * errors["cpu"],
        "launches_per_token": speed.launches_per_token,
        "launches_per_layer": speed.launches_per_layer,
        "host_ms_per_token": 1e3 * (speed.host_seconds_per_token or 0),
    }


def read_bandwidth(device: str) -> float:
    """In GB/s, from the sums of the rows of 1 GiB."""
    x = gg.cont(gg.repeat(gg.tensor(np.ones(8192), "f32", device), (32768, 8192)))
    total, times = gg.compile(gg.sum_rows), []
    for _ in range(8):
        start = time.perf_counter()
        total(x)
        times.append(time.perf_counter() - start)
    return 4 * x.size / median(times[1:]) / 1e9


def time_pytorch(device: str, options: argparse.Namespace) -> dict[str, Any]:
    """Its figures, or why there are none."""
    if not device.startswith(("cuda", "cpu")):
        return {"not_measured": "PyTorch is compared only on cuda"}
    numbers = map(str, (options.prompt, *SHAPES[options.shape]))
    command = [options.torch, Path(__file__).with_name("gpu_peer.py"), device.split("/")[0], *numbers]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        return {"not_measured": str(error)}
    return {"not_measured": done.stderr.strip().rpartition("\n")[2]} if done.returncode else json.loads(done.stdout)


def time_models(device: str, options: argparse.Namespace) -> dict[str, Any]:
    pytorch = time_pytorch(device, options)
    # The better of two measurements, so that a slow kernel of ours cannot flatter the share.
    bandwidth = max(read_bandwidth(device), pytorch.get("read_gb_per_second", 0))
    report = {"shape": options.shape, "prompt_tokens": options.prompt, "read_gb_per_second": bandwidth}
    for quant in options.quants:
        file = random_model(options.shape, quant)
        with load(file, device) as model:
            speed = measure_speed(model, options.prompt, 64, 5)
        prompt, generation = speed.prompt_tokens_per_second or 0, speed.generation_tokens_per_second or 0
        theirs = pytorch.get("prompt_tokens_per_second")
        report[quant] = {
            "prompt_tokens_per_second": prompt,
            "prompt_share_of_pytorch_bf16": prompt / theirs if theirs else None,
            "generation_tokens_per_second": generation,
            "generation_share_of_bandwidth": generation * bytes_per_token(options.shape, quant) / 1e9 / bandwidth,
            "host_ms_per_token": 1e3 * (speed.host_seconds_per_token or 0),
        }
    return report | {"pytorch_bf16": pytorch}


def examine(device: str, options: argparse.Namespace) -> dict[str, Any]:
    info = get_device(device).info()
    cases = conformance.select(conformance.Level[options.cases.upper()])
    failures = [
        f"{each.case}: {each.failure}" for each in conformance.sweep(device, track(cases, device)) if each.failure
    ]
    report: dict[str, Any] = {"device": info.name, "hardware": info.hardware, "kind": info.kind, "cases": len(cases)}
    report |= {"failures": failures, "small": {quant: check_model(device, quant) for quant in options.quants}}
    report["passed"] = not failures and all(each["passed"] for each in report["small"].values())
    if info.kind == "software":
        report["speed"] = "not measured: this device is an emulator"
    else:
        report["speed"] = time_models(device, options)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", nargs="+", help="default: every real GPU, through each backend")
    parser.add_argument("--shape", choices=SHAPES, default="1b", help="Llama 3.2 1B's or Llama 3.1 8B's (default: 1b)")
    parser.add_argument(
        "--quants", nargs="+", default=["q4_0", "q4_k_m"], choices=[each for each in FILE_TYPES if "q" in each]
    )
    parser.add_argument("--prompt", type=int, default=512, help="tokens (default: 512)")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has PyTorch (default: this one)")
    parser.add_argument("--cases", choices=["tiny", "quick", "full"], default="full")
    options = parser.parse_args()
    devices = options.devices or [
        info.name
        for info in gg.devices()
        if info.kind in ("discrete", "integrated") and not info.name.startswith(("vulkan", "metal"))  # webgpu again
    ]
    if not devices:
        parser.error("this machine has no GPU that ggjit can use; see `ggjit devices`")
    passed = True
    for device in devices:  # a line of JSON as each ends, so that one broken driver loses nothing else
        try:
            report = examine(device, options)
        except gg.Error as error:
            report = {"device": device, "passed": False, "error": str(error)}
        passed &= report["passed"]
        print(json.dumps(report), flush=True)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
