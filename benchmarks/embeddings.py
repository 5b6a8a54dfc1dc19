"""Print how fast ggjit and sentence-transformers embed sentences of mixed lengths, side by side.

The sentences are those of Python's own help topics. Each round times every setting once, so that a change in the
machine's speed falls on all alike. Tokenizing and pooling are timed too. It needs sentence-transformers.
"""

import argparse
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np

import ggjit as gg

PEER = "sentence-transformers"


def sentences(count: int) -> list[str]:
    found = {each for text in topics.values() for each in re.split(r"(?<=[.?:])\s+(?=[A-Z])", " ".join(text.split()))}
    return random.Random(0).sample(sorted(found), count)


def peer(model: str, threads: int, texts: list[str]) -> Callable[[], Any]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return partial(SentenceTransformer(model, device="cpu").encode, texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--quants", nargs="+", default=["f32", "f16", "q8_0", "q5_1"])
    parser.add_argument("--sentences", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts = sentences(args.sentences)
    runs = {PEER: peer(args.model, args.threads, texts)}
    for quant in args.quants:
        model = gg.load(args.model, quant, "cpu", args.threads)
        runs[f"ggjit {quant}"] = partial(model.embed, texts, truncate=True)
    lengths = [len(model.tokenizer.encode(text)) for text in texts]
    print(f"{len(texts):,} sentences of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average\n")
    vectors = {name: run() for name, run in runs.items()}  # which also compiles and warms up
    vectors = {name: each / np.linalg.norm(each, axis=1, keepdims=True) for name, each in vectors.items()}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(args.rounds):
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    print("| Setting | Sentences a second | Ratio | Mean cosine to f32 | Least |\n| --- | --- | --- | --- | --- |")
    for name, taken in seconds.items():
        ratio = median(theirs / ours for theirs, ours in zip(seconds[PEER], taken, strict=True))
        cosines = (vectors[name] * vectors[PEER]).sum(1)
        print(
            f"| {name} | {len(texts) / median(taken):.0f} | {ratio:.2f} | {cosines.mean():.5f} | {cosines.min():.5f} |"
        )


if __name__ == "__main__":
    main()
