"""Coverage-guided fuzzing of the GGUF reader and of model loading. It needs Linux and `pip install atheris`.

    python fuzz/run.py FOLDER --minutes 20
    python fuzz/run.py FOLDER --replay FOLDER/findings/NAME

FOLDER keeps the corpus between runs. A finding is saved in FOLDER/findings, and the run goes on.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests")]

# Counting the compiler's branches too would slow it several times over.
WATCHED = ("gguf", "text", "weights", "models", "nn", "runtime", "engine")
ADDRESS_SPACE = 12 << 30
# For each worker. atheris never frees the result of comparing NumPy arrays, and a worker grows 0.25 MB an input.
INPUTS = 12_000
MAX_HEADER = 1 << 16


def work(folder, seconds):
    import atheris

    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    modules = [path.relative_to(ROOT / "src").with_suffix("").parts for path in (ROOT / "src").rglob("*.py")]
    unwatched = [".".join(parts).removesuffix(".__init__") for parts in modules if parts[1] not in WATCHED]
    with atheris.instrument_imports(include=["ggjit"], exclude=unwatched):
        from ggjit.weights.registry import _modules

        list(_modules())
    import mutations
    from target import Target

    target, counts = Target(folder), folder / f"counts-{os.getpid()}.json"

    def test(data):
        target(data)
        counts.write_text(json.dumps(target.counts))  # libFuzzer leaves without telling Python

    def mutate(data, most, seed):
        chance = random.Random(seed)
        if (draw := chance.random()) < 0.15:
            return atheris.Mutate(data, most)
        try:  # most of the corpus is refused early, and so would be whatever came of it
            return mutations.mutate(chance.choice(target.sound) if draw < 0.6 and target.sound else data, chance)[:most]
        except ValueError:
            return atheris.Mutate(data, most)

    flags = [f"-max_total_time={seconds}", f"-max_len={MAX_HEADER}", "-timeout=180", "-rss_limit_mb=8000"]
    flags += [f"-runs={INPUTS}"]
    flags += ["-mutate_depth=2", "-reduce_inputs=0", "-report_slow_units=180", f"-artifact_prefix={folder}/findings/"]
    atheris.Setup([sys.argv[0], *flags, str(folder / "corpus")], test, custom_mutator=mutate)
    atheris.Fuzz()


def supervise(folder, minutes):
    """Starts another worker when one has had its inputs, or an input kills it."""
    if not (folder / "corpus").exists():
        from seeds import write_seeds

        write_seeds(folder / "models", folder / "corpus")
    start, deaths, counts = time.monotonic(), 0, Counter()
    while (left := round(start + 60 * minutes - time.monotonic())) > 0:
        worker = subprocess.Popen([sys.executable, __file__, str(folder), "--work", str(left)])
        deaths += worker.wait() != 0
        counts.update(json.loads((folder / f"counts-{worker.pid}.json").read_text()))
    print(f"{(time.monotonic() - start) / 60:.1f} minutes; the worker died {deaths} times")
    print(json.dumps(counts, indent=1, sort_keys=True))
    return deaths or any(key.startswith("finding") for key in counts)


def replay(folder, paths):
    from target import Target

    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    target = Target(folder, everything=True)
    for path in paths:
        target(path.read_bytes())
    print(json.dumps(target.counts, indent=1, sort_keys=True))
    return any(key.startswith("finding") for key in target.counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--replay", type=Path, nargs="+", help="take these inputs through every step")
    parser.add_argument("--work", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder.resolve()
    (folder / "findings").mkdir(parents=True, exist_ok=True)
    os.environ["GGJIT_CACHE_DIR"] = str(folder / "kernels")
    if options.work:
        work(folder, options.work)
    sys.exit(bool(replay(folder, options.replay) if options.replay else supervise(folder, options.minutes)))


if __name__ == "__main__":
    main()
