"""Run ggjit and natively built llama.cpp in turn on the same files and threads, and print their speeds.

ggjit is timed around Model.generate, sampling included. llama.cpp is timed around llama_decode alone, with flash
attention on and off, and the faster of the two counts. A ratio is the median over rounds of the ratio within a round,
so a machine whose speed drifts affects both sides alike.
"""

import argparse
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import files
import peer
from llvmlite import binding

import ggjit as gg

PROMPT_TOKENS = 256
NEW_TOKENS = 64
CONTEXT = 512
PAUSE = 0.1  # seconds before each run, for the other side's workers to stop spinning
TOKEN_IDS = range(1000, 40000)  # ordinary tokens in every vocabulary


@dataclass(frozen=True)
class Cell:
    """Speeds are medians, in tokens a second."""

    model: str
    quant: str
    test: str
    ggjit: float
    llama_cpp: float
    flash_attention: bool  # llama.cpp's faster setting
    ratio: float
    ratios: list[float]  # one a round


def time_ours(model: Any, ids: list[int], new_tokens: int) -> float:
    start = time.perf_counter()
    completion = model.generate(ids, max_tokens=new_tokens, ignore_eos=True)
    seconds = time.perf_counter() - start
    if len(completion.tokens) != new_tokens:
        raise RuntimeError(f"ggjit gave {len(completion.tokens)} tokens, not {new_tokens}")
    return seconds


def measure(name: str, quant: str, path: Path, threads: int, repeats: int) -> Iterator[Cell]:
    draw = random.Random(0)
    first_tokens = itertools.cycle(TOKEN_IDS)  # a new one each round, or ggjit would reuse the prefix in its cache
    with (
        gg.load(path, device="cpu", threads=threads, context=CONTEXT) as ours,
        closing(peer.Peer(path, threads, CONTEXT)) as theirs,
    ):
        for test, count in (("prompt", PROMPT_TOKENS), ("generation", NEW_TOKENS)):
            speeds: dict[str, list[float]] = {"ours": [], "flash": [], "plain": []}
            for turn in range(1 + repeats):
                ids = [next(first_tokens), *draw.choices(TOKEN_IDS, k=count - 1)]
                # Either way each side puts `count` tokens through the model: all at once, or one by one.
                batches = [ids] if test == "prompt" else [[token] for token in ids]
                runs = [
                    ("flash", partial(theirs.seconds, batches, flash=True)),
                    ("ours", partial(time_ours, ours, batches[0], len(batches))),
                    ("plain", partial(theirs.seconds, batches, flash=False)),
                ]
                for side, run in reversed(runs) if turn % 2 else runs:
                    time.sleep(PAUSE)
                    seconds = run()
                    if turn:  # the first round compiles kernels and touches pages
                        speeds[side].append(count / seconds)
            best = max(("flash", "plain"), key=lambda side: median(speeds[side]))
            ratios = [mine / other for mine, other in zip(speeds["ours"], speeds[best], strict=True)]
            yield Cell(
                name, quant, test, median(speeds["ours"]), median(speeds[best]), best == "flash", median(ratios), ratios
            )


def table(cells: list[Cell]) -> str:
    lines = [
        "| Model | Type | Test | ggjit, tokens/s | llama.cpp, tokens/s | Its flash attention | Ratio | Range |",
        "| --- | --- | --- | ---: | ---: | --- | ---: | --- |",
    ]
    for cell in cells:
        lines.append(
            f"| {files.TITLES[cell.model]} | {cell.quant.upper()} | {cell.test} | {cell.ggjit:.1f} "
            f"| {cell.llama_cpp:.1f} | {'on' if cell.flash_attention else 'off'} | {cell.ratio:.2f} "
            f"| {min(cell.ratios):.2f} to {max(cell.ratios):.2f} |"
        )
    return "\n".join(lines)


def cores() -> int:
    """The physical cores that this process may use, where the system says; llama.cpp is slower on sibling threads."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except (AttributeError, OSError):
        return os.cpu_count() or 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(files.TITLES), default=list(files.TITLES))
    quants = ["q4_0", "q8_0", "q4_k_m", "q4_1", "q6_k", "f16", "bf16"]
    parser.add_argument("--quants", nargs="+", type=str.lower, choices=quants, help="default: two for each model")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds, after one to warm up (default: 5)")
    parser.add_argument("--threads", type=int, default=cores(), help="default: the physical cores")
    parser.add_argument("--folder", type=Path, default=files.FOLDER, help="for model files (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a Markdown table")
    options = parser.parse_args()
    if options.repeats < 1 or options.threads < 1:
        parser.error("--repeats and --threads must be at least 1")
    peer.require_native()

    cells = []
    for name in options.models:
        for quant, path in files.prepare(name, options.quants or files.usual_quants(name), options.folder).items():
            for cell in measure(name, quant, path, options.threads, options.repeats):
                print(f"{name} {quant} {cell.test}: {cell.ratio:.2f}", file=sys.stderr)
                cells.append(cell)

    setup = {
        "cpu": binding.get_host_cpu_name(),
        "threads": options.threads,
        "repeats": options.repeats,
        "prompt_tokens": PROMPT_TOKENS,
        "new_tokens": NEW_TOKENS,
        "llama_cpp_python": peer.VERSION,
        "llama_cpp_system": peer.system_info(),
    }
    if options.json:
        print(json.dumps({**setup, "cells": [asdict(cell) for cell in cells]}, indent=2))
    else:
        print(table(cells), "", *(f"- {key.replace('_', ' ')}: {value}" for key, value in setup.items()), sep="\n")


if __name__ == "__main__":
    main()
