"""Generate the same number of tokens with and without a JSON schema, and print what the schema costs.

The schema asks for more records than there is room for, so both answers run to their limit. Each round times both, with
a seed of its own, from the first token to the last. The cost is the median over rounds of the cost within a round.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from typing import Any

from synthetic import FOLDER

import ggjit as gg

PROMPT = "Here is a JSON list of people, each with a name, an age, a date of birth, a role and some hobbies:\n"
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["student", "teacher", "parent"]},
    "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 40}, "maxItems": 3},
}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}


def timed(model: gg.Model, tokens: int, **options: Any) -> tuple[float, float]:
    """Seconds to make the request, which compiles its schema, and tokens a second after the first."""
    began = time.perf_counter()
    answer = model.stream(PROMPT, tokens, ignore_eos=True, **options)
    setup = time.perf_counter() - began
    deltas = iter(answer.deltas())
    next(deltas)
    first, began = len(answer.completion.tokens), time.perf_counter()
    for _ in deltas:
        pass
    seconds = time.perf_counter() - began
    if len(answer.completion.tokens) != tokens:
        raise SystemExit(f"the answer ended after {len(answer.completion.tokens)} of {tokens} tokens")
    return setup, (tokens - first) / seconds


def measure(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    with gg.load(path, device=options.device, threads=options.threads, draft=None) as model:
        timed(model, 4)
        first_setup, _ = timed(model, 4, json_schema=SCHEMA)
        free, held = [], []
        for seed in range(options.repeats):
            sampling = {"temperature": options.temp, "seed": seed}
            free.append(timed(model, options.tokens, **sampling)[1])
            held.append(timed(model, options.tokens, json_schema=SCHEMA, **sampling))
        return {
            "model": path.stem,
            "vocabulary": model.vocab_size,
            "free_tokens_per_second": round(median(free), 1),
            "schema_tokens_per_second": round(median(speed for _, speed in held), 1),
            "cost_percent": round(median(100 * (1 - b / a) for a, (_, b) in zip(free, held, strict=True)), 1),
            "first_setup_ms": round(1000 * first_setup, 1),
            "later_setup_ms": round(1000 * median(setup for setup, _ in held), 1),
        }


def model_file(name: str, quant: str, folder: Path) -> Path:
    path = Path(name) if name.endswith(".gguf") else folder / f"{name}-{quant}.gguf"
    if path.exists() or name.endswith(".gguf"):
        return path
    import files  # only making a file needs llama.cpp

    return files.prepare(name, [quant], folder)[quant]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["smollm2", "llama-1b"], help="names in files.py, or GGUF files")
    parser.add_argument("--quant", type=str.lower, default="q4_0")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer (default: 128)")
    parser.add_argument("--repeats", type=int, default=7, help="timed rounds (default: 7)")
    parser.add_argument("--temp", type=float, default=0.8)
    parser.add_argument("--threads", type=int, help="default: the physical cores")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for model files (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a Markdown table")
    options = parser.parse_args()
    if options.repeats < 1 or options.tokens < 2:
        parser.error("--repeats must be at least 1, and --tokens at least 2")

    rows = [measure(model_file(name, options.quant, options.folder), options) for name in options.models]
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        heads = [key.replace("_", " ") for key in rows[0]]
        for cells in (heads, ["---"] * len(heads), *(row.values() for row in rows)):
            print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
