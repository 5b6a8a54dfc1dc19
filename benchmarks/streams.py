"""Generate 8 streams at once, and print their speed beside one stream's and beside llama.cpp's batched decoding.

As in compare.py, ggjit's time includes sampling and llama.cpp's does not, and the sides take turns.
"""

import argparse
import itertools
import random
import time
from contextlib import closing
from functools import partial
from statistics import median

import files
import peer
from compare import CONTEXT, NEW_TOKENS, TOKEN_IDS, flash_is_faster, one_round

import ggjit as gg
from ggjit.system.machine import usable_cores


def time_ours(model: gg.Model, firsts: list[int]) -> float:
    start = time.perf_counter()
    answers = model.generate_many([[token] for token in firsts], NEW_TOKENS, ignore_eos=True)
    seconds = time.perf_counter() - start
    if any(len(answer.tokens) != NEW_TOKENS for answer in answers):
        raise RuntimeError(f"ggjit gave fewer than {NEW_TOKENS} tokens")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=list(files.TITLES), default="llama-1b")
    parser.add_argument("--quant", type=str.lower, default="q4_0")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    peer.require_native()
    path, count = files.prepare(options.model, [options.quant])[options.quant], options.streams
    draw, fresh, found = random.Random(0), itertools.cycle(TOKEN_IDS), dict[str, list[float]]()
    with (
        gg.load(path, device="cpu", threads=options.threads, context=CONTEXT, parallel=count, draft=None) as ours,
        closing(peer.Peer(path, options.threads, count * CONTEXT, count)) as theirs,
    ):
        theirs.seconds([TOKEN_IDS[:4]], flash=True)  # maps the weights
        for turn in range(1 + options.repeats):
            streams = [draw.choices(TOKEN_IDS, k=NEW_TOKENS) for _ in range(count)]
            runs = {
                "one": partial(time_ours, ours, [next(fresh)]),
                "ours": partial(time_ours, ours, [next(fresh) for _ in streams]),
            }
            if not turn:
                flash = flash_is_faster(partial(theirs.seconds_together, streams))
            else:
                runs["theirs"] = partial(theirs.seconds_together, streams, flash)
            one_round(turn, runs, found)
    found["one"] = [seconds * count for seconds in found["one"]]  # for as many tokens as the others
    print("| Work | Tokens/s | ggjit's batch is faster by |", "| --- | ---: | ---: |", sep="\n")
    names = {"ours": f"ggjit, {count} streams", "one": "ggjit, 1 stream", "theirs": f"llama.cpp, {count}"}
    for side, name in names.items():
        ratio = median(other / mine for mine, other in zip(found["ours"], found[side], strict=True))
        print(f"| {name} | {count * NEW_TOKENS / median(found[side]):.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
