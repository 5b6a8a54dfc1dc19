"""Measure the start of `ggjit run`, and time and memory at a prompt and at ten times it. Exits with 1 on a miss.

With a warm kernel cache SmolLM2's first token must come within 1.5 s of starting the process. The peak of resident
memory must stay within the file's size, plus the cache, plus 350 MB.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import memory
import synthetic

from ggjit.weights.sources import resolve

SECONDS = 1.5


def first_token(source: str, cache: str) -> tuple[float, int]:
    """The seconds from starting the command to its first output, and its peak in bytes."""
    command = [sys.executable, "-m", "ggjit", "run", source, "-p", "Why is the sky blue?", "-n", "8", "--device", "cpu"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"GGJIT_CACHE_DIR": cache}) as process:
        first, seconds = process.stdout.read(1), time.perf_counter() - began
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or not first:
        sys.exit(f"`ggjit run {source}` failed")
    return seconds, usage.ru_maxrss * memory.RSS_UNIT


def start(source: str, repeats: int) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        (cold, cold_peak), *warm = (first_token(source, cache) for _ in range(1 + repeats))
    times, peak = [seconds for seconds, _ in warm], max(peak for _, peak in warm)
    print(f"  first token, cold: {cold:.2f} s, with a peak of {cold_peak / 1e6:,.0f} MB")
    print(
        f"  first token, warm: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), "
        f"with a peak of {peak / 1e6:,.0f} MB"
    )
    return statistics.median(times) <= SECONDS or "smollm2" not in source.lower()


def growth(path: Path, prompt: int) -> bool:
    memory.apart(memory.measure, path, 1)  # so that neither has kernels to compile
    short, long = (memory.apart(memory.measure, path, tokens) for tokens in (prompt, 10 * prompt))
    print(f"  {short}\n  {long}")
    print(
        f"  ten times the prompt: {long.seconds / short.seconds:.1f} times the time, and "
        f"{(long.peak - short.peak) / 1e6:,.0f} MB more, of which {(long.cache - short.cache) / 1e6:,.0f} are cache"
    )
    return short.fits and long.fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="default: SmolLM2's checkpoint, and the files of it from compare.py")
    parser.add_argument("--prompt", type=int, default=512, help="tokens of the shorter prompt (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=5, help="warm starts (default: %(default)s)")
    options, passed = parser.parse_args(), True
    for source in options.models or [*map(str, sorted(synthetic.FOLDER.glob("smollm2-*.gguf"))), synthetic.SMOLLM2]:
        path = resolve(source)  # so that a download is no part of the cold start
        print(source, flush=True)
        passed &= start(source, options.repeats) & growth(path, options.prompt)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
