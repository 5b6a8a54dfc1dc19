"""Compare `convert --calibrate` and `--size` with llama-quantize and an importance matrix from the same text.

llama.cpp runs every file, and gives its KL divergence from the f16 file on another text. Its programs must be on PATH.
Results are kept in the folder, so a run takes up where the last one stopped, and prints and draws all that is there.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ggjit as gg
from ggjit.system.machine import usable_cores

Row = dict[str, Any]

STYLES = {"llama.cpp": ("#dd6b20", "llama.cpp's mixes, with an importance matrix"), "size": ("#2b6cb0", "ggjit --size")}


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def measure(options: argparse.Namespace) -> None:
    name, threads = Path(options.model).name, options.threads
    source, imatrix, logits = (options.folder / f"{name}.{kind}" for kind in ("gguf", "imatrix.gguf", "logits"))
    common, scoring = ("-c", 512, "-t", threads), ("--kl-divergence-base", logits)
    if not source.exists():
        gg.convert(options.model, source, "f16")
    if not imatrix.exists():
        run("llama-imatrix", "-m", source, "-f", options.text, "-o", imatrix, "--process-output", "--no-ppl", *common)
    if not logits.exists():
        run("llama-perplexity", "-m", source, "-f", options.held_out, *scoring, *common)

    def score(maker: str, label: str, make: Callable[[Path], object]) -> None:
        if (result := options.folder / f"{name}.{maker}.{label}.json").exists():
            return
        start, path = time.perf_counter(), result.with_suffix(".gguf")
        make(path)
        row = {"model": name, "maker": maker, "label": label, "seconds": time.perf_counter() - start}
        report = run("llama-perplexity", "-m", path, *scoring, "--kl-divergence", *common)
        kl, error = map(float, re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", report)[0])
        result.write_text(json.dumps(row | {"bytes": path.stat().st_size, "kl": kl, "error": error}))
        path.unlink()

    ours = partial(gg.convert, source, overwrite=True, calibrate=options.text, threads=threads)
    for mix in options.mixes + options.their_mixes:
        score(
            "llama.cpp",
            mix,
            lambda out, mix=mix: run("llama-quantize", "--imatrix", imatrix, source, out, mix, threads),
        )
    for mix in options.mixes:
        score("calibrate", mix, partial(ours, quant=mix))
    for size in options.sizes:
        score("size", size, partial(ours, size=size))


def report(rows: list[Row]) -> None:
    theirs = {(row["model"], row["label"]): row["kl"] for row in rows if row["maker"] == "llama.cpp"}
    print("| Model | Made by | As | MB | KL | Over llama.cpp's | Seconds |\n" + "| --- " * 7 + "|")
    for row in rows:
        ratio = f"{row['kl'] / theirs[row['model'], row['label']]:.2f}" if row["maker"] == "calibrate" else ""
        figures = f"{row['bytes'] / 1e6:.1f} | {row['kl']:.4f} ± {row['error']:.4f} | {ratio} | {row['seconds']:.0f}"
        print(f"| {row['model']} | {row['maker']} | {row['label']} | {figures} |")


def draw(path: Path, rows: list[Row]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = sorted({row["model"] for row in rows if row["maker"] == "size"})
    figure = Figure(figsize=(4.6 * len(models), 4.2), layout="constrained")
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        for maker, (colour, title) in STYLES.items():
            own = [row for row in rows if (row["model"], row["maker"]) == (model, maker)]
            sizes, kls, errors = (
                [row[key] / unit for row in own] for key, unit in (("bytes", 1e6), ("kl", 1), ("error", 1))
            )
            axes.errorbar(sizes, kls, errors, fmt="o-" if maker == "size" else "s", color=colour, label=title, ms=4)
            for row, *place in zip(own, sizes, kls, strict=True) if maker != "size" else ():
                axes.annotate(row["label"], place, (4, 2), textcoords="offset points", fontsize=8, rotation=40)
        axes.set(title=model, xlabel="File size, MB", ylabel="KL divergence from f16", yscale="log")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ggjit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files and results of one pair of texts")
    parser.add_argument("--text", required=True, help="to calibrate on")
    parser.add_argument("--held-out", required=True, help="to measure on: 1,024 tokens or more, of another kind")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mixes", nargs="*", default=["q4_0"], help="that both sides make")
    parser.add_argument("--their-mixes", nargs="*", default=[], help="that only llama.cpp makes, for the chart")
    parser.add_argument("--sizes", nargs="*", default=[])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--chart", type=Path, help="an SVG file to draw; needs matplotlib")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        measure(options)
    rows = [json.loads(path.read_text()) for path in options.folder.glob("*.json")]
    report(rows := sorted(rows, key=lambda row: (row["model"], row["bytes"], row["maker"])))
    if options.chart:
        draw(options.chart, rows)


if __name__ == "__main__":
    main()
