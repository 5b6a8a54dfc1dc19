"""Check SmolLM2-135M's logits against transformers in f32, beside llama.cpp's. Exits with 1 if a bound is missed.

1. With f32 and bf16 weights, ggjit's relative error is at most 2e-3.
2. On files written by llama.cpp, ggjit's KL divergence is at most 1.25 times llama.cpp's, plus 0.002.
3. llama.cpp is as close to the reference, by that same bound, on files that ggjit wrote as on its own.

llama.cpp runs with flash attention on and off, and the closer of the two counts.
"""

import argparse
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import files
import numpy as np
import numpy.typing as npt
import peer

import ggjit as gg
from ggjit import convert
from ggjit.weights.sources import resolve

Logits = npt.NDArray[np.float32]
Row = dict[str, Any]

MAX_RELATIVE_ERROR = 2e-3
QUANTS = ("f16", "q8_0", "q4_0")
TEXT = """\
The town's only bridge was built in 1887, after a flood carried off the ferry. It has five stone arches, and the \
middle one is wide enough for a barge. Farmers paid a toll of two pence for a cart and a penny for a horse, until the \
county bought the bridge and took down the gate. Today most of the traffic goes by the new road to the north, and the \
old bridge is left to walkers, cyclists and people fishing for trout.

Plants make their food from sunlight, water and carbon dioxide. The process is called photosynthesis, and it releases \
the oxygen that animals breathe. In autumn the green pigment breaks down, which is why leaves turn yellow and red.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

Question: A train travels 180 kilometres in 2 hours. How far does it go in 5 hours at the same speed?
Answer: Its speed is 180 / 2 = 90 kilometres an hour, so in 5 hours it goes 450 kilometres.
"""


def reference(folder: Path) -> tuple[list[int], Logits]:
    try:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        sys.exit("This needs the reference implementation:\n  pip install torch transformers")
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return ids, model(torch.tensor([ids])).logits[0].numpy()


def divergence(expected: Logits, actual: Logits) -> float:
    """KL(expected || actual) in nats, averaged over positions."""

    def log_probabilities(logits: Logits) -> npt.NDArray[np.float64]:
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_probabilities(expected), log_probabilities(actual)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def our_logits(source: Path, ids: list[int], threads: int, quant: str | None = None, device: str = "cpu") -> Logits:
    with gg.load(source, quant=quant, device=device, threads=threads) as model:
        return model.logits(ids)


def peer_divergence(path: Path, ids: list[int], expected: Logits, threads: int) -> float:
    with closing(peer.Peer(path, threads, len(ids))) as model:
        return min(divergence(expected, model.logits(ids, flash)) for flash in (True, False))


def row(check: str, quant: str, value: float, bound: float, llama_cpp: float | None = None) -> Row:
    passed = value <= bound  # false for NaN
    return {"check": check, "type": quant, "value": value, "llama_cpp": llama_cpp, "bound": bound, "passed": passed}


def measure(scratch: Path, f16: Path | None, threads: int, devices: list[str]) -> list[Row]:
    folder = resolve(files.SMOLLM2)
    ids, expected = reference(folder)
    exact, reading, writing = [], [], []
    for quant in ("f32", "bf16"):
        error = np.linalg.norm(our_logits(folder, ids, threads, quant) - expected) / np.linalg.norm(expected)
        exact.append(row("Relative error of ggjit on the checkpoint", quant, float(error), MAX_RELATIVE_ERROR))

    f16 = f16 or peer.quantize(convert(folder, scratch / "source.gguf", "bf16"), scratch / "f16.gguf", "f16")
    for quant in QUANTS:
        theirs = f16 if quant == "f16" else peer.quantize(f16, scratch / "theirs.gguf", quant)
        baseline = peer_divergence(theirs, ids, expected, threads)
        bound = 1.25 * baseline + 0.002
        value = divergence(expected, our_logits(theirs, ids, threads))
        reading.append(row("KL of ggjit on llama.cpp's file", quant, value, bound, baseline))
        for device in devices if quant == "q4_0" else ():
            value = divergence(expected, our_logits(theirs, ids, threads, device=device))
            reading.append(row(f"The same, on {device}", quant, value, bound, baseline))
        value = peer_divergence(convert(folder, scratch / f"ours-{quant}.gguf", quant), ids, expected, threads)
        writing.append(row("KL of llama.cpp on ggjit's file", quant, value, bound, baseline))
    return exact + reading + writing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--f16",
        type=Path,
        help="the model as llama.cpp's convert_hf_to_gguf.py wrote it. llama-cpp-python does not install that script, "
        "so by default llama.cpp's quantizer writes the f16 file from ggjit's bf16 one",
    )
    parser.add_argument("--devices", nargs="+", default=[], help="also run the Q4_0 file on each of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a Markdown table")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure(Path(scratch), options.f16, options.threads, options.devices)

    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print("| Check | Type | Value | llama.cpp on its own file | Bound | Verdict |")
        print("| --- | --- | ---: | ---: | ---: | --- |")
        for each in rows:
            baseline = "" if each["llama_cpp"] is None else f"{each['llama_cpp']:.3g}"
            print(
                f"| {each['check']} | {each['type'].upper()} | {each['value']:.3g} | {baseline} "
                f"| {each['bound']:.3g} | {'pass' if each['passed'] else 'FAIL'} |"
            )
    sys.exit(0 if all(each["passed"] for each in rows) else 1)


if __name__ == "__main__":
    main()
