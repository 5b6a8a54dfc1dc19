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
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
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
from ggjit.bench.bandwidth import read_bandwidth

PROMPT_TOKENS = 256
NEW_TOKENS = 64
CONTEXT = 512  # after what is already in the cache
PAUSE = 0.1  # seconds before each run, for the other side's workers to stop spinning
TOKEN_IDS = range(1000, 40000)  # ordinary tokens in every vocabulary
USUAL = [  # a model, its types, and the tokens that are already in the cache
    ("llama-1b", ["q4_0", "q8_0", "q4_k_m"], 0),
    ("smollm2", ["q4_0", "q8_0"], 0),
    ("qwen35-2b", ["q4_k_m"], 0),
    ("mixture", ["q4_k_m"], 0),
    ("llama-1b", ["q4_0"], 4096),
    ("smollm2", ["q4_0"], 4096),
]


@dataclass(frozen=True)
class Cell:
    """Speeds are medians, in tokens a second."""

    model: str
    quant: str
    depth: int
    test: str
    ggjit: float
    llama_cpp: float
    flash_attention: bool  # llama.cpp's faster setting
    ratio: float
    ratios: list[float]  # one a round
    bandwidth: float | None = None  # bytes a second, measured in each round
    share_of_bandwidth: float | None = None  # at which ggjit reads the weights


def time_ours(model: Any, before: list[int], ids: list[int], new_tokens: int) -> float:
    prompt, start = before + ids, time.perf_counter()
    completion = model.generate(prompt, max_tokens=new_tokens, ignore_eos=True)
    seconds = time.perf_counter() - start
    if (found := (len(completion.tokens), completion.cached_tokens)) != (new_tokens, len(before)):
        raise RuntimeError(f"ggjit's new and cached tokens were {found}, not {new_tokens, len(before)}")
    return seconds


def one_round(turn: int, runs: Mapping[str, Callable[[], float]], found: dict[str, list[float]]) -> None:
    """The order alternates. The first round compiles kernels and touches pages, and does not count."""
    for side in reversed(list(runs)) if turn % 2 else runs:
        time.sleep(PAUSE)
        figure = runs[side]()
        if turn:
            found.setdefault(side, []).append(figure)


def measure(name: str, quant: str, depth: int, path: Path, threads: int, repeats: int) -> Iterator[Cell]:
    draw = random.Random(0)
    first_tokens = itertools.cycle(TOKEN_IDS)  # a new one each round, or ggjit would reuse the prefix in its cache
    before = draw.choices(TOKEN_IDS, k=depth)
    with (
        gg.load(path, device="cpu", threads=threads, context=depth + CONTEXT) as ours,
        closing(peer.Peer(path, threads, depth + CONTEXT)) as theirs,
    ):
        if depth:
            ours.generate(before, 1)
            for flash in (True, False):
                theirs.seconds([before], flash)
        for test, count in (("prompt", PROMPT_TOKENS), ("generation", NEW_TOKENS)):
            found: dict[str, list[float]] = {}
            for turn in range(1 + repeats):
                ids = [next(first_tokens), *draw.choices(TOKEN_IDS, k=count - 1)]
                # Either way each side puts `count` tokens through the model: all at once, or one by one.
                batches = [ids] if test == "prompt" else [[token] for token in ids]
                runs = {
                    "flash": partial(theirs.seconds, batches, flash=True, kept=depth),
                    "ours": partial(time_ours, ours, before, batches[0], len(batches)),
                    "bandwidth": partial(read_bandwidth, "cpu", threads),
                    "plain": partial(theirs.seconds, batches, flash=False, kept=depth),
                }
                if (name, test, depth) != ("llama-1b", "generation", 0):  # there a token reads the whole file, once
                    del runs["bandwidth"]
                one_round(turn, runs, found)
            best, limits = min(("flash", "plain"), key=lambda side: median(found[side])), ()
            ratios = [other / mine for mine, other in zip(found["ours"], found[best], strict=True)]
            if "bandwidth" in found:
                nbytes = count * sum(x.dtype.nbytes(x.size) for x in gg.GGUF(path).tensors.values())
                shares = [nbytes / mine / limit for mine, limit in zip(found["ours"], found["bandwidth"], strict=True)]
                limits = median(found["bandwidth"]), median(shares)
            speeds = count / median(found["ours"]), count / median(found[best])
            cell = Cell(name, quant, depth, test, *speeds, best == "flash", median(ratios), ratios, *limits)
            print(
                f"{name} {quant} {depth} {test}: {speeds[0]:.1f} / {speeds[1]:.1f} = {cell.ratio:.2f}", file=sys.stderr
            )
            yield cell


def title(cell: Cell) -> str:
    name = f"{files.TITLES[cell.model]}, {cell.quant.upper()}" if cell.model else cell.quant.upper()
    return f"{name}, after {cell.depth:,} tokens" if cell.depth else name


def table(cells: list[Cell]) -> str:
    def columns(cell: Cell) -> str:
        spread = f"{min(cell.ratios):.2f} to {max(cell.ratios):.2f}"
        return f"{cell.ggjit:.1f} / {cell.llama_cpp:.1f} | **{cell.ratio:.2f}** ({spread})"

    lines = [
        "| Work | Prompt, tokens/s | Ratio | Generation, tokens/s | Ratio | Of read bandwidth |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for prompt, new in zip(cells[::2], cells[1::2], strict=True):
        share = f"{new.share_of_bandwidth:.0%} of {new.bandwidth / 1e9:.1f} GB/s" if new.bandwidth else ""
        lines.append(f"| {title(prompt)} | {columns(prompt)} | {columns(new)} | {share} |")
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
    parser.add_argument("--quants", nargs="+", type=str.lower, help="default: the usual ones for each model")
    parser.add_argument("--depth", type=int, help="tokens already in the cache (default: 0, and 4096 for two models)")
    parser.add_argument("--formats", nargs="*", choices=files.FORMATS, help="instead, a model in each of these, or all")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG file, with matplotlib")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds, after one to warm up (default: 5)")
    parser.add_argument("--threads", type=int, default=cores(), help="default: the physical cores")
    parser.add_argument("--folder", type=Path, default=files.FOLDER, help="for model files (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a Markdown table")
    options = parser.parse_args()
    if options.repeats < 1 or options.threads < 1:
        parser.error("--repeats and --threads must be at least 1")
    peer.require_native()

    cells: list[Cell] = []
    if options.formats is not None:
        for format in options.formats or files.FORMATS:
            with tempfile.TemporaryDirectory() as folder:
                path = files.write_one_format(Path(folder) / "model.gguf", format)
                cells += measure("", format, 0, path, options.threads, options.repeats)
    else:
        for name, quants, depth in USUAL:
            if name in options.models and (options.depth is None or not depth):
                for quant, path in files.prepare(name, options.quants or quants, options.folder).items():
                    cells += measure(name, quant, options.depth or depth, path, options.threads, options.repeats)
    if options.chart:
        import chart

        chart.draw(options.chart, [title(cell) for cell in cells[::2]], [cell.ratio for cell in cells])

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
