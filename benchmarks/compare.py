"""Run ggjit, natively built llama.cpp and ik_llama.cpp in turn on the same files and threads, and print their speeds.

ggjit is timed around Model.generate, sampling included and drafting off. The others are timed around llama_decode
alone. llama.cpp uses flash attention if that was faster in the warm-up. A ratio is the median over rounds of the ratio
within a round, so a machine whose speed drifts affects all sides alike.
"""

import argparse
import itertools
import json
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import files
import peer
from ik_peer import IkPeer
from llvmlite import binding

import ggjit as gg
from ggjit.bench.bandwidth import bandwidth_meter
from ggjit.system.machine import usable_cores

PROMPT_TOKENS = 256
NEW_TOKENS = 64
CONTEXT = 512  # after what is already in the cache
PAUSE = 0.1  # seconds before each run, for the other side's workers to stop spinning
PEERS = ("llama.cpp", "ik_llama.cpp")
TOKEN_IDS = range(1000, 40000)  # ordinary tokens in every vocabulary
USUAL = [  # a model, its types, and the tokens that are already in the cache
    ("llama-1b", ["q4_0", "q8_0", "q4_k_m"], 0),
    ("smollm2", ["q4_0", "q8_0", "q4_k_m"], 0),
    ("qwen35-2b", ["q4_k_m"], 0),
    ("gemma4-e2b", ["q4_k_m"], 0),
    ("granite-h-1b", ["q4_k_m"], 0),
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
    speeds: dict[str, float]  # of ggjit, and of each peer that can run the test
    ratios: dict[str, list[float]]  # ggjit's speed over each peer's, in each round
    flash_attention: bool  # llama.cpp's faster setting
    bandwidth: float | None = None  # bytes a second, measured in each round
    share_of_bandwidth: float | None = None  # at which ggjit reads the weights


def time_ours(model: Any, before: list[int], ids: list[int], new_tokens: int) -> float:
    prompt, start = before + ids, time.perf_counter()
    completion = model.generate(prompt, max_tokens=new_tokens, ignore_eos=True)
    seconds = time.perf_counter() - start
    if (found := (len(completion.tokens), completion.cached_tokens)) != (new_tokens, len(before)):
        raise RuntimeError(f"ggjit's new and cached tokens were {found}, not {new_tokens, len(before)}")
    return seconds


def one_round(turn: int, runs: Mapping[str, Callable[[], float | None]], found: dict[str, list[float]]) -> None:
    """The order alternates. The first round compiles kernels and touches pages, and does not count."""
    for side in reversed(list(runs)) if turn % 2 else runs:
        time.sleep(PAUSE)
        figure = runs[side]()
        if turn and figure:
            found.setdefault(side, []).append(figure)


def flash_is_faster(seconds: Callable[..., float]) -> bool:
    """llama.cpp's warm-up. Only the winner is timed after it."""
    time.sleep(PAUSE)
    return seconds(flash=True) < seconds(flash=False)


meter = cache(bandwidth_meter)


def measure(name: str, quant: str, depth: int, path: Path, options: argparse.Namespace) -> Iterator[Cell]:
    draw, threads = random.Random(0), options.threads
    first_tokens = itertools.cycle(TOKEN_IDS)  # a new one each round, or ggjit would reuse the prefix in its cache
    before = draw.choices(TOKEN_IDS, k=depth)
    with ExitStack() as stack:
        ours = stack.enter_context(gg.load(path, device="cpu", threads=threads, context=depth + CONTEXT, draft=None))
        theirs = stack.enter_context(closing(peer.Peer(path, threads, depth + CONTEXT)))
        if depth:
            ours.generate(before, 1)
        for flash in (True, False):  # even a few tokens map the weights, which neither setting should pay for
            theirs.seconds([before or TOKEN_IDS[:4]], flash)
        for test, count in (("prompt", PROMPT_TOKENS), ("generation", NEW_TOKENS)):
            others: dict[str, Callable[[], float | None]] = {}
            if options.ik and not depth:  # its llama-bench would fill the cache again for every round
                ik = IkPeer(options.ik, path, threads, test, count, 1 + options.repeats)
                others["ik_llama.cpp"] = stack.enter_context(closing(ik)).seconds
            if (name, test, depth) == ("llama-1b", "generation", 0):  # there a token reads the whole file, once
                others["bandwidth"] = meter("cpu", threads)
            found: dict[str, list[float]] = {}
            for turn in range(1 + options.repeats):
                ids = [next(first_tokens), *draw.choices(TOKEN_IDS, k=count - 1)]
                # Either way each side puts `count` tokens through the model: all at once, or one by one.
                batches = [ids] if test == "prompt" else [[token] for token in ids]
                runs = {"ggjit": partial(time_ours, ours, before, batches[0], len(batches)), **others}
                llama_cpp = partial(theirs.seconds, batches, kept=depth)
                if turn:
                    runs = {"llama.cpp": partial(llama_cpp, flash=flash), **runs}
                else:
                    flash = flash_is_faster(llama_cpp)
                one_round(turn, runs, found)
            mine, limits = found["ggjit"], ()
            peers = [side for side in PEERS if len(found.get(side, ())) == len(mine)]
            speeds = {side: count / median(found[side]) for side in ("ggjit", *peers)}
            ratios = {side: [other / own for own, other in zip(mine, found[side], strict=True)] for side in peers}
            if "bandwidth" in found:
                nbytes = count * sum(x.dtype.nbytes(x.size) for x in gg.GGUF(path).tensors.values())
                shares = [nbytes / own / limit for own, limit in zip(mine, found["bandwidth"], strict=True)]
                limits = median(found["bandwidth"]), median(shares)
            cell = Cell(name, quant, depth, test, speeds, ratios, flash, *limits)
            print(f"{title(cell)}, {test}:", *columns(cell, peers), share(cell), sep="  ", file=sys.stderr)
            yield cell


def title(cell: Cell) -> str:
    name = f"{files.TITLES[cell.model]}, {cell.quant.upper()}" if cell.model else cell.quant.upper()
    return f"{name}, after {cell.depth:,} tokens" if cell.depth else name


def columns(cell: Cell, peers: list[str]) -> list[str]:
    speeds = (f"{cell.speeds[side]:.1f}" if side in cell.speeds else "-" for side in ("ggjit", *peers))
    ratios = (cell.ratios.get(side) for side in peers)
    spreads = (f"**{median(each):.2f}** ({min(each):.2f} to {max(each):.2f})" if each else "-" for each in ratios)
    return [" / ".join(speeds), *spreads]


def share(cell: Cell) -> str:
    return f"{cell.share_of_bandwidth:.0%} of {cell.bandwidth / 1e9:.1f} GB/s" if cell.bandwidth else ""


def table(cells: list[Cell]) -> str:
    peers = [side for side in PEERS if any(side in cell.ratios for cell in cells)]
    over = [f"Over {side}" for side in peers]
    header = ["Work", "Prompt, tokens/s", *over, "Generation, tokens/s", *over, "Of read bandwidth"]
    rows = [header, ["---", *["---:"] * (len(header) - 1)]]
    for prompt, new in zip(cells[::2], cells[1::2], strict=True):
        rows.append([title(prompt), *columns(prompt, peers), *columns(new, peers), share(new)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(files.TITLES), default=list(files.TITLES))
    parser.add_argument("--quants", nargs="+", type=str.lower, help="default: the usual ones for each model")
    parser.add_argument("--depth", type=int, help="tokens already in the cache (default: 0, and 4096 for two models)")
    parser.add_argument("--formats", nargs="*", choices=files.FORMATS, help="instead, a model in each of these, or all")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench, built for this machine")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG file, with matplotlib")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds, after one to warm up (default: 5)")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="default: the physical cores")
    parser.add_argument("--folder", type=Path, default=files.FOLDER, help="for model files (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a Markdown table")
    options = parser.parse_args()
    if options.repeats < 1 or options.threads < 1:
        parser.error("--repeats and --threads must be at least 1")
    if options.ik and not shutil.which(options.ik.absolute()):
        parser.error(f"{options.ik} is not a program")
    peer.require_native()

    cells: list[Cell] = []
    if options.formats is not None:
        for format in options.formats or files.FORMATS:
            cells += measure("", format, 0, files.one_format(format, options.folder), options)
    else:
        for name, quants, depth in USUAL:
            if name in options.models and (options.depth is None or not depth):
                for quant, path in files.prepare(name, options.quants or quants, options.folder).items():
                    cells += measure(name, quant, options.depth or depth, path, options)
    if options.chart:
        import chart

        chart.draw(
            options.chart, [title(cell) for cell in cells[::2]], [median(cell.ratios["llama.cpp"]) for cell in cells]
        )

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
