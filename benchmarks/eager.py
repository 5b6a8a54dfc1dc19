"""The cost of one small eager op, in microseconds, beside torch and NumPy. It takes about 20 seconds.

    python benchmarks/eager.py [--side 16] [--cpu-time]

ggjit is lazy, so it has three columns: building the op, building it and reading its result as an array, and an op's
share of a chain of 1,000 that is read once. Each figure is the median of 7 rounds, in which the libraries take turns.
"""

import argparse
import statistics
import time
from types import SimpleNamespace

import numpy as np
import torch

import ggjit as gg

CALLS, ROUNDS = 1000, 7
OPS = {
    "x + y": lambda lib, x, y, n: x + y,
    "x * number, new each call": lambda lib, x, y, n: x * (1 + n * 1e-9),
    "x + integer, new each call": lambda lib, x, y, n: x + n,
    "x > y": lambda lib, x, y, n: x > y,
    "tanh(x)": lambda lib, x, y, n: lib.tanh(x),
    "where(mask, x, y)": lambda lib, x, y, n: lib.where(lib.mask, x, y),
    "x.sum()": lambda lib, x, y, n: x.sum(),
    "x.mean(axis=0)": lambda lib, x, y, n: x.mean(axis=0),
    "amax(x, 1)": lambda lib, x, y, n: lib.amax(x, 1),
    "x @ y": lambda lib, x, y, n: x @ y,
}


def loop(op, lib, x, y):
    for n in range(CALLS):
        op(lib, x, y, n)


def reading(op, lib, x, y):
    for n in range(CALLS):
        op(lib, x, y, n).numpy()


def chain(op, lib, x, y):
    for n in range(CALLS):
        x = op(lib, x, y, n)
    x.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=16, help="of the square f32 operands")
    parser.add_argument("--cpu-time", action="store_true", help="time this thread's CPU, on a busy machine")
    options = parser.parse_args()
    clock = time.thread_time if options.cpu_time else time.perf_counter
    arrays = np.random.default_rng(0).uniform(0, 2 / options.side, (2, options.side, options.side)).astype(np.float32)

    def operands(module, make):
        lib = SimpleNamespace(tanh=module.tanh, where=module.where, amax=module.amax, mask=make(arrays[0] > arrays[1]))
        return lib, *map(make, arrays)

    ours, theirs, plain = operands(gg, gg.tensor), operands(torch, torch.tensor), operands(np, np.array)
    print("| Op | ggjit, built | built and read | in a chain | torch | NumPy |\n" + "| --- " * 6 + "|")
    for name, op in OPS.items():
        result = op(*ours, 1)
        np.testing.assert_allclose(result.numpy(), op(*plain, 1), rtol=1e-5)
        chains = (result.shape, result.dtype) == (ours[1].shape, "f32")
        runs = [(loop, ours), (reading, ours), (chain, ours) if chains else None, (loop, theirs), (loop, plain)]
        times = [[] for _ in runs]
        for _ in range(ROUNDS):
            for run, its in zip(runs, times, strict=True):
                if run:
                    start = clock()
                    run[0](op, *run[1])
                    its.append((clock() - start) / CALLS * 1e6)
        print(f"| {name} |", " | ".join(f"{statistics.median(its):.1f}" if its else "" for its in times), "|")


if __name__ == "__main__":
    main()
