"""Measure what pipeline stages cost and give: the time of a token, the throughput of several requests, and memory.

Every process has the same number of threads. The stages run on a private cluster on this machine, or on the one that
--ray-address names. Memory is a process's peak resident size, less that of a stage before it loads anything.
"""

import argparse
import itertools
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import synthetic

import ggjit as gg
from ggjit.distributed import cluster
from ggjit.distributed.stage_actor import StageActor

RSS_UNIT = 1 if sys.platform == "darwin" else 1024
GREEDY = {"temperature": 0, "ignore_eos": True}


def token_seconds(model: gg.Model, tokens: int) -> list[float]:
    times = [time.perf_counter() for _ in model.stream([1], tokens + 1, **GREEDY).deltas()]
    return [later - earlier for earlier, later in itertools.pairwise(times[:tokens])]


def throughput(model: gg.Model, requests: int, tokens: int) -> float:
    began = time.perf_counter()
    answers = model.generate_many([[2 + number] for number in range(requests)], tokens, **GREEDY)
    return sum(len(each.tokens) for each in answers) / (time.perf_counter() - began)


def peaks(actors: list[Any]) -> list[int]:
    import ray

    def peak(_: object) -> int:
        status = Path("/proc/self/status")  # on Linux, getrusage counts the process that this one was forked from
        if status.exists():
            return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT

    return ray.get([actor.__ray_call__.remote(peak) for actor in actors])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=synthetic.FOLDER / "llama-1b-q4_0.gguf")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16, help="in each answer")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ray-address")
    arguments = parser.parse_args()

    cluster.connect(arguments.ray_address)
    import ray

    (empty,) = peaks([ray.remote(num_cpus=0)(StageActor).remote()])
    options = {"device": "cpu", "threads": arguments.threads}
    models = {
        count: gg.load(arguments.model, stages=count or None, draft=None, **options) for count in (0, *arguments.stages)
    }
    if len({tuple(model.generate([1], 4, **GREEDY).tokens) for model in models.values()}) > 1:
        sys.exit("the answers differ")
    seconds: dict[int, list[float]] = {count: [] for count in models}
    for _ in range(arguments.rounds):  # in turns, so that a change in the machine's speed falls on all alike
        for count, model in models.items():
            seconds[count] += token_seconds(model, arguments.tokens)

    print(f"{arguments.model}, {arguments.threads} threads a process; an empty stage takes {empty / 1e6:,.0f} MB\n")
    print(f"| Stages | A token | Overhead | {arguments.requests} requests | Peak memory of each stage |")
    print("| --- | --- | --- | --- | --- |")
    for count, model in models.items():
        token, rate = statistics.median(seconds[count]), throughput(model, arguments.requests, arguments.tokens)
        overhead = memory = ""
        if count:
            overhead = f"{(token - statistics.median(seconds[0])) * 1e3:.1f} ms"
            actors = model._engine.get_executor()._group.actors
            memory = ", ".join(f"{(each - empty) / 1e6:,.0f}" for each in peaks(actors)) + " MB"
        print(f"| {count or 'No Ray'} | {token * 1e3:.1f} ms | {overhead} | {rate:.1f} tokens/s | {memory} |")
        model.close()


if __name__ == "__main__":
    main()
