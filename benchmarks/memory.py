"""Check that a random-weight Q4_0 model with Qwen3.5-4B's shapes fits small machines, and exit with 1 if it does not.

On the CPU it must generate within the file's size plus 1 GB of resident memory. With two of its layers, one of each
kind, WebGPU must give the CPU's logits with the specification's default count and size of bindings.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import synthetic

import ggjit as gg
from ggjit.models.cache import History
from ggjit.models.forward import MAX_TOKENS, Part

SPARE = 10**9  # bytes
WEBGPU = "webgpu/binding=134217728/bindings=8/grid=65535"
TOLERANCE = 0.03  # products round their inputs to int8, which magnifies a difference in the last bit
TWO_LAYERS = synthetic.QWEN35_4B | {"num_hidden_layers": 2, "full_attention_interval": 2}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that its peak is not that of another step."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes(path: Path, prompt: int) -> int:
    with gg.load(path, device="cpu") as model:
        model.generate(list(range(1000, 1032)), max_tokens=8, ignore_eos=True)
        # `generate` cuts a prompt by the clock, so only a fast machine would reach the largest pass that way.
        model._engine.open_forward()([Part(History(), range(1000, 1000 + prompt), 1)])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def logits(path: Path, device: str) -> np.ndarray:
    with gg.load(path, device=device) as model:
        return model.logits([1000, 100_000, 170_000, 248_319])  # one from each binding of the token table


def on_cpu(folder: Path, prompt: int) -> bool:
    path = apart(synthetic.write, folder / "whole.gguf", synthetic.QWEN35_4B, "q4_0")
    size, peak = path.stat().st_size, apart(peak_bytes, path, prompt)
    print(f"CPU, a prompt of {prompt}: the file has {size / 1e9:.2f} GB, and the peak was {peak / 1e9:.2f} GB")
    return peak <= size + SPARE


def on_webgpu(folder: Path) -> bool:
    path = apart(synthetic.write, folder / "two-layers.gguf", TWO_LAYERS, "q4_0")
    expected, got = (apart(logits, path, device) for device in ("cpu", WEBGPU))
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    print(f"{WEBGPU}, two layers: the logits differ from the CPU's by {error:.1e}")
    return bool(error < TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["cpu", "webgpu"])
    parser.add_argument("--prompt", type=int, default=MAX_TOKENS, help="tokens in one pass (default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=synthetic.FOLDER, help="for 3 GB of temporary files")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        passed = options.only == "webgpu" or on_cpu(Path(scratch), options.prompt)
        passed &= options.only == "cpu" or on_webgpu(Path(scratch))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
