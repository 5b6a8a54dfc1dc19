"""Each op beside ggml's CPU kernel for it, on the same inputs and threads. Results are compared before any is timed.

Both sides run a prepared graph into memory that is already allocated. The ratio is ggml's time over ours.
"""

import argparse
import importlib
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable

import ggml
import numpy as np
import op_cases
import peer
from op_cases import Case

import ggjit as gg
from ggjit.graph import Program, realize
from ggjit.system.machine import usable_cores

ROUNDS, ROUND_SECONDS = 5, 0.02
SETTLE_SECONDS = 0.015  # for the other side's workers to stop spinning
TARGET = 0.8


def seconds(run: Callable[[], object]) -> float:
    """The median of a round of runs."""
    time.sleep(SETTLE_SECONDS)
    run()
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def prepared(case: Case, inputs: list[gg.Tensor], threads: int) -> Callable[[], object]:
    """The first input of a product is a constant, as a model's weights are, so that it is repacked only once."""
    if not inputs:  # a compiled function would work it out once
        node = case.ours()._ref.node
        alone = Program(node.device, [], [node])
        results = alone.allocate_outputs({})
        return lambda: alone.run([], {}, threads, results)
    constants = inputs[:1] if case.op.startswith("MUL_MAT") else []
    arguments, donate = inputs[len(constants) :], [number - len(constants) for number in case.donate]
    program = gg.compile(lambda *xs: case.ours(*constants, *xs), donate).program(*arguments)._parts[0]
    buffers, outputs = [realize(x._ref.node).buffer for x in arguments], program.allocate_outputs({})
    return lambda: program.run(buffers, {}, threads, outputs)


def measure(case: Case, threads: int, timed: bool) -> tuple[float, float, float]:
    """The relative difference of the results, then our seconds and ggml's."""
    inputs, graph = case.inputs(), ggml.Graph(threads)
    graph.prepare(case.theirs(graph, *(graph.input(x, case.repacked and x is inputs[0]) for x in inputs)))
    graph.run()
    results = case.ours(*inputs)
    parts = [
        x.numpy().astype(np.float64).ravel() for x in (results if isinstance(results, tuple | list) else [results])
    ]
    found, wanted = case.canonical(np.concatenate(parts)), case.canonical(graph.result())
    differ = found != wanted if found.shape == wanted.shape else None  # equal infinities do not
    error = np.inf if differ is None else np.linalg.norm(found[differ] - wanted[differ])
    error /= np.linalg.norm(wanted[np.isfinite(wanted)]) or 1.0
    ours = theirs = np.nan
    if timed:
        run = prepared(case, inputs, threads)
        ours, theirs = np.median([(seconds(run), seconds(graph.run)) for _ in range(ROUNDS)], 0)
    graph.close()
    return float(error), ours, theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="ops, or files of op_cases; all by default")
    parser.add_argument("--threads", "-t", type=int, default=usable_cores())
    parser.add_argument("--check", action="store_true", help="compare the results, and time nothing")
    options = parser.parse_args()
    peer.require_native()
    asked, ratios, wrong = {name.lower() for name in options.ops}, [], 0
    print("| Op | Case | ggjit, µs | ggml, µs | Ratio | Difference |\n| --- | --- | --- | --- | --- | --- |")
    for family in pkgutil.iter_modules(op_cases.__path__):
        for case in importlib.import_module(f"op_cases.{family.name}").cases():
            if asked and not asked & {family.name, case.op.lower()}:
                continue
            error, ours, theirs = measure(case, options.threads, not options.check)
            ratios.append(theirs / ours)
            wrong += not error <= case.tolerance
            ratio = f"{ratios[-1]:.2f}{' SLOW' * bool(ratios[-1] < TARGET)}"
            difference = f"{error:.0e}{' WRONG' * (not error <= case.tolerance)}"
            cells = [case.op, case.what, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", ratio, difference]
            print(f"| {' | '.join(cells)} |", flush=True)
    if not ratios:
        parser.error(f"no case is of {', '.join(options.ops)}")
    print(f"\n{len(ratios)} cases on {options.threads} threads; {wrong} disagree with ggml.")
    if not options.check:
        slow = sum(ratio < TARGET for ratio in ratios)
        print(f"Least ratio {min(ratios):.2f}, median {statistics.median(ratios):.2f}; {slow} under {TARGET}.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
