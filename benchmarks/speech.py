"""Times transcription on the CPU beside faster-whisper and whisper.cpp, in turns, at like precision.

    python benchmarks/speech.py speech.wav --peers PEERS/bin/python --ct2 ct2-base --ggml ggml-f16.bin ggml-q8_0.bin

PEERS is an environment with faster-whisper and pywhispercpp. `ct2-transformers-converter` makes their first model from
the same checkpoint, and whisper.cpp's convert-h5-to-ggml.py and whisper-quantize make the others.

Each engine has a process of its own, and is given the same samples at 16 kHz. All decode English greedily, with
timestamps and no fallback. On a CPU faster-whisper has no f16, so its f32 stands against the others' f16.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def open_engine(name: str, model: str, precision: str, threads: int) -> Callable[[Any], str]:
    if name == "ggjit":
        import ggjit as gg

        ours = gg.load(model, precision, "cpu", threads)
        return lambda samples: ours.transcribe(samples, "en", temperature=0).text
    if name == "faster-whisper":
        from faster_whisper import WhisperModel

        kind = "float32" if precision == "f16" else "int8"
        faster = WhisperModel(model, "cpu", compute_type=kind, cpu_threads=threads)
        return lambda samples: "".join(s.text for s in faster.transcribe(samples, "en", beam_size=1, temperature=0)[0])
    from pywhispercpp.model import Model

    cpp = Model(model, n_threads=threads, language="en", temperature_inc=0.0, print_progress=False)
    return lambda samples: " ".join(each.text for each in cpp.transcribe(samples))


def work(name: str, model: str, precision: str, threads: str, samples: str) -> None:
    """Transcribes once for each line of its input."""
    transcribe, audio = open_engine(name, model, precision, int(threads)), np.load(samples)
    for _ in sys.stdin:
        wall, cpu = time.perf_counter(), time.process_time()
        words = len(re.findall(r"[\w']+", transcribe(audio)))
        print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, words]), flush=True)


def compare(commands: dict[str, list[str]], rounds: int) -> None:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    workers = {name: subprocess.Popen(command, text=True, bufsize=1, **pipes) for name, command in commands.items()}
    results: dict[str, list[list[float]]] = {name: [] for name in workers}
    try:
        for _ in range(1 + rounds):  # the first warms up
            for name, worker in workers.items():
                print(file=worker.stdin)
                if not (line := worker.stdout.readline()):
                    sys.exit(f"{name} failed; run this to see why: echo | {' '.join(commands[name])}")
                results[name].append(json.loads(line))
                time.sleep(0.3)  # until its threads have stopped spinning
    finally:
        for worker in workers.values():
            worker.kill()
    medians = {
        name: [statistics.median(each) for each in zip(*runs[1:], strict=True)] for name, runs in results.items()
    }
    for name, (wall, cpu, words) in medians.items():
        ratios = f"{wall / medians['ggjit'][0]:.2f}x ggjit's time, {cpu / medians['ggjit'][1]:.2f}x its CPU time"
        print(f"  {name:15} {wall:6.2f} s, {cpu:6.2f} s of CPU, {words:4.0f} words; {ratios}", flush=True)


def main() -> None:
    from ggjit.speech.audio import RATE, Audio

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--peers", required=True)
    parser.add_argument("--ct2", required=True)
    parser.add_argument("--ggml", nargs=2, required=True, metavar=("F16", "Q8_0"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        np.save(samples := Path(folder) / "samples.npy", audio := Audio(options.audio).read(0, 3600 * RATE))
        for precision, ggml in zip(("f16", "q8_0"), options.ggml, strict=True):
            print(f"{precision}, {len(audio) / RATE:.0f} s of audio, {options.threads} threads")
            models = {"ggjit": options.model, "faster-whisper": options.ct2, "whisper.cpp": ggml}
            rest = precision, str(options.threads), str(samples)
            commands = {
                name: [sys.executable if name == "ggjit" else options.peers, "-P", __file__, "work", name, model, *rest]
                for name, model in models.items()
            }
            compare(commands, options.rounds)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["work"] else main()
