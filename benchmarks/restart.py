"""The time to a long prompt's first token in new processes: with no cache on disk, while filling one, and from it.

It exits with 1 if the logits differ in any bit.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import ggjit as gg


def first_token(source, tokens, folder):
    model, seen = gg.load(source, device="cpu", cache_dir=folder), []
    prompt = model.tokenizer.encode(" ".join(topics.values())[: 8 * tokens])[:tokens]
    began = time.perf_counter()
    answer = model.generate(prompt, 1, logits_processor=lambda _, logits: seen.append(logits.copy()) or logits)
    return time.perf_counter() - began, answer.cached_tokens, seen[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        runs = {
            name: pool.apply(first_token, (options.model, options.tokens, None if name == "no cache" else folder))
            for name in ("no cache", "filling", "from disk")
        }
        print(f"on disk: {sum(each.stat().st_size for each in Path(folder).glob('*/*')) / 1e6:.0f} MB")
    for name, (seconds, cached, _) in runs.items():
        print(f"{name}: {seconds:.2f} s, {runs['no cache'][0] / seconds:.1f} times as fast, {cached:,} tokens cached")
    sys.exit(not all(np.array_equal(logits, runs["no cache"][2]) for *_, logits in runs.values()))


if __name__ == "__main__":
    main()
