"""Check that a random-weight Q4_0 model with Qwen3.5-4B's shapes fits small machines, and exit with 1 if it does not.

On the CPU it must generate within the file's size, plus its cache, plus 350 MB of resident memory, and within the
file's size plus 1 GB. With two of its layers, one of each kind, WebGPU must give the CPU's logits with the
specification's default count and size of bindings.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import synthetic

import ggjit as gg
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry
from ggjit.runtime.kv_cache import SequenceState

SPARE, SPARE_WITH_CACHE = 350 * 10**6, 10**9  # bytes
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
WEBGPU = "webgpu/binding=134217728/bindings=8/grid=65535"
TOLERANCE = 0.03  # products round their inputs to int8, which magnifies a difference in the last bit
TWO_LAYERS = synthetic.QWEN35_4B | {"num_hidden_layers": 2, "full_attention_interval": 2}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that its peak is not that of another step."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass(frozen=True)
class Use:
    """What answering one prompt took, in seconds and bytes."""

    prompt: int
    seconds: float
    peak: int
    file: int
    cache: int  # the pages that the prompt fills, and `states`
    states: int  # of recurrent layers, with their snapshots

    @property
    def fits(self) -> bool:
        return self.peak <= self.file + self.cache + SPARE

    def __str__(self) -> str:
        states = f", {self.states / 1e6:,.0f} of it recurrent states" if self.states else ""
        return (
            f"{self.prompt:,} tokens: {self.seconds:.2f} s; a peak of {self.peak / 1e6:,.0f} MB is the file "
            f"({self.file / 1e6:,.0f}), the cache ({self.cache / 1e6:,.0f}{states}) "
            f"and {(self.peak - self.file - self.cache) / 1e6:,.0f} MB of the {SPARE / 1e6:.0f} allowed"
        )


def measure(path: Path, prompt: int) -> Use:
    with gg.load(path, device="cpu") as model:
        model.tokenizer.encode("Its tables count too.")
        forward = model._engine.get_executor()
        # `generate` cuts a prompt by the clock, so only a fast machine would reach the largest pass that way.
        forward([BatchEntry(SequenceState(), range(1000, 1000 + min(prompt, MAX_TOKENS)), 1)])
        began = time.perf_counter()
        model.generate([1000 + at % 1000 for at in range(prompt)], max_tokens=1, ignore_eos=True)
        seconds, units = time.perf_counter() - began, forward.cache._unit_bytes
        states = units["slots"] * forward.cache.sizes["slots"]
        pages = -(-prompt // PAGE)
        cache = states + sum(units[pool] * min(pages, forward.cache.sizes[pool]) for pool in ("pages", "window"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    size = sum(each.stat().st_size for each in (path.glob("*.safetensors") if path.is_dir() else gg.GGUF(path).paths))
    return Use(prompt, seconds, peak, size, cache, states)


def logits(path: Path, device: str) -> np.ndarray:
    with gg.load(path, device=device) as model:
        return model.logits([1000, 100_000, 170_000, 248_319])  # one from each binding of the token table


def on_cpu(folder: Path, prompt: int) -> bool:
    path = apart(synthetic.write, folder / "whole.gguf", synthetic.QWEN35_4B, "q4_0")
    use = apart(measure, path, prompt)
    print(f"CPU, {use}")
    return use.fits and use.peak <= use.file + SPARE_WITH_CACHE


def on_webgpu(folder: Path) -> bool:
    path = apart(synthetic.write, folder / "two-layers.gguf", TWO_LAYERS, "q4_0")
    expected, got = (apart(logits, path, device) for device in ("cpu", WEBGPU))
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    print(f"{WEBGPU}, two layers: the logits differ from the CPU's by {error:.1e}")
    return bool(error < TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["cpu", "webgpu"])
    parser.add_argument("--prompt", type=int, default=MAX_TOKENS, help="tokens (default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=synthetic.FOLDER, help="for 3 GB of temporary files")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        passed = options.only == "webgpu" or on_cpu(Path(scratch), options.prompt)
        passed &= options.only == "cpu" or on_webgpu(Path(scratch))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
