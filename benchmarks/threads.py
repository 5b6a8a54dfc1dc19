"""Print a model's speed with twice as many threads as cores, and the CPU that it uses while idle.

Exits with 1 if the speed falls by half or more, or if the idle model is busy. Run it in a container with a CPU quota,
or under taskset, to measure those.
"""

import argparse
import sys
import time
from statistics import median

import ggjit as gg
from ggjit.bench.speed import measure_speed
from ggjit.system.machine import cpu_quota, usable_cores

SETTLE, IDLE = 0.1, 2.0  # seconds: for the threads to stop spinning, and then to watch them
MOST_IDLE = 0.001  # of a core: the clocks' own cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .gguf file, or anything else that gg.load takes")
    parser.add_argument("--n-prompt", "-p", type=int, default=256)
    parser.add_argument("--n-gen", "-n", type=int, default=64)
    parser.add_argument("--repetitions", "-r", type=int, default=5)
    options, cores = parser.parse_args(), usable_cores()
    if min(options.n_prompt, options.n_gen, options.repetitions) < 1:
        parser.error("-p, -n and -r must be at least 1")
    print(f"{cores} usable cores; CPU quota: {cpu_quota() or 'none'}")
    # With no room for finished conversations, no prompt is found in the cache.
    models = [
        gg.load(options.model, device="cpu", threads=threads, cache_ram=0, draft=None) for threads in (cores, 2 * cores)
    ]

    def measure(model: gg.Model) -> tuple[float, float]:
        time.sleep(SETTLE)  # the other model's threads are asleep by then
        speed = measure_speed(model, options.n_prompt, options.n_gen, 1)
        return speed.prompt_tokens_per_second, speed.generation_tokens_per_second

    turns = [[measure(model) for model in models] for _ in range(options.repetitions)]
    ratios = []
    for test, name in enumerate(("prompt", "generation")):
        usual, crowded = (median(turn[which][test] for turn in turns) for which in (0, 1))
        ratios.append(crowded / usual)
        print(f"{name}: {usual:,.1f} tokens/s on {cores} threads, {crowded:,.1f} on {2 * cores} ({ratios[-1]:.2f}x)")

    start = time.process_time()
    time.sleep(SETTLE)
    settled = time.process_time()
    time.sleep(IDLE)
    idle = (time.process_time() - settled) / IDLE
    print(f"idle: {(settled - start) * 1e3:.1f} ms of CPU time to settle, then {idle:.3%} of a core")
    return int(min(ratios) <= 0.5 or idle > MOST_IDLE)


if __name__ == "__main__":
    sys.exit(main())
