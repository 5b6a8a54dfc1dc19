"""The chart of `compare.py`'s ratios."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

TESTS = {"Prompt": "#2b6cb0", "Generation": "#dd6b20"}
BAR = 0.38  # of the distance between rows


def draw(path: Path, titles: Sequence[str], ratios: Sequence[float]) -> None:
    """`ratios` has the prompt's and then generation's, for each title."""
    figure = Figure(figsize=(8.5, 1.2 + 0.45 * len(titles)), layout="constrained")
    axes = figure.subplots()
    for number, (test, colour) in enumerate(TESTS.items()):
        places = [row + (number - 0.5) * BAR for row in range(len(titles))]
        axes.bar_label(axes.barh(places, ratios[number::2], BAR, color=colour, label=test), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(titles)), titles)
    axes.set_xlabel("ggjit's tokens a second, over llama.cpp's")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ggjit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
