"""Times an image's encoding on the CPU beside llama.cpp, in turns, with the same files.

    python benchmarks/images.py PATH/TO/llama-mtmd-cli

Both cut the image into the same tiles. llama.cpp's time is the sum of what it logs for its encoder alone, and ggjit's
includes normalizing the pixels. It needs Pillow.
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from ggjit.backends import get_device
from ggjit.runtime.tower import TowerRunner
from ggjit.weights.convert import convert_files
from ggjit.weights.mmproj import read_mmproj


def peer_seconds(command: list[str], tiles: int) -> float:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    times = re.findall(r"(?:slice encoded|batch encoding done) in (\d+) ms", done.stdout + done.stderr)
    assert len(times) == tiles, f"llama-mtmd-cli logged {len(times)} times for {tiles} tiles:\n{done.stderr[-2000:]}"
    return sum(map(int, times)) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="llama-mtmd-cli")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--quants", nargs="+", default=["f16", "q8_0"])
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 256], help="the image's width and height")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*args.size[::-1], 3), np.uint8))
    print("| Weights | Tiles | ggjit, s | llama.cpp, s | Ratio |\n| --- | --- | --- | --- | --- |")
    for quant in args.quants:
        with tempfile.TemporaryDirectory() as folder:
            image.save(picture := Path(folder, "image.png"))
            model, mmproj = convert_files(args.model, Path(folder, "model.gguf"), quant, False, None, None)
            command = [args.peer, "-m", model, "--mmproj", mmproj, "--image", picture, "-p", "Describe it.", "-n", 1]
            command += ["-t", args.threads, "-dev", "none", "--no-mmproj-offload", "--no-warmup"]
            runner = TowerRunner(read_mmproj(mmproj), get_device("cpu"), args.threads)
            tiles, pairs = runner.tower.patches(image), []
            list(runner.encode(tiles[:1]))  # which compiles
            for _ in range(args.rounds):
                began = time.perf_counter()
                list(runner.encode(tiles))
                pairs.append((time.perf_counter() - began, peer_seconds(list(map(str, command)), len(tiles))))
        ours, theirs = map(median, zip(*pairs, strict=True))
        print(f"| {quant} | {len(tiles)} | {ours:.2f} | {theirs:.2f} | {median(b / a for a, b in pairs):.2f} |")


if __name__ == "__main__":
    main()
