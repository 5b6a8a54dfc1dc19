"""Times what docs/limits.md promises to be quick and tests cannot count, because the work is in native code.

python benchmarks/limits.py [templates] [grammars] [gguf] [text]
"""

import sys
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from support.capped import outcomes  # noqa: E402

from ggjit.text.tokenizers.normalizers import normalize  # noqa: E402
from ggjit.text.tokenizers.pretokenizers import PRE_TOKENIZERS  # noqa: E402
from ggjit.text.tokenizers.splitter import Splitter  # noqa: E402

HOSTILE = {"templates": "test_sandbox.py", "grammars": "test_grammar_size.py", "gguf": "test_gguf_limits.py"}
RUNS = ["a", "A", " ", "1", "\n", " \n", "!", "'", "\u0301", "你", "Aʰ", "\u3000", "<|im_", " a", "\t!"]
SECONDS = 2  # linear work takes a tenth of this, and quadratic work many times as long


def timed(work, *args):
    start = time.process_time()
    work(*args)
    return time.process_time() - start


def text():
    """Long runs that would make a regular expression, or Python's own normalization, quadratic."""
    found = {"combining marks": timed(normalize, "NFC", "b" + "\u0301\u0316" * 50_000)}
    for row, name in {row.expressions: name for name, row in PRE_TOKENIZERS.items()}.items():
        split = Splitter([{"type": "Split", "pattern": {"Regex": expression}} for expression in row])
        found |= {f"{name} on {run!r}": timed(split, run * (40_000 // len(run)) + "\x01") for run in RUNS}
    return found


def refusals(group):
    found = outcomes(str(next(TESTS.rglob(HOSTILE[group]))), unit="seconds")
    return {name: seconds for name, (_, _, seconds) in found.items()}


if __name__ == "__main__":
    slowest = 0.0
    for group in sys.argv[1:] or [*HOSTILE, "text"]:
        times = text() if group == "text" else refusals(group)
        print(f"{group}: the slowest of {len(times)} cases, in CPU seconds")
        for name in sorted(times, key=times.get, reverse=True)[:5]:
            print(f"  {times[name]:5.2f}  {name}")
        slowest = max(slowest, *times.values())
    sys.exit(slowest > SECONDS)
