"""Checks and times this machine's GPU through each backend, in under eight minutes, and prints a report for a bug.

It downloads nothing: the models have random weights. It runs the quick conformance cases and tiny models, and then
times Llama 3.1 8B's shapes: generation as a share of measured bandwidth, and a prompt beside PyTorch's bf16, if any.
With no real GPU it uses emulators, on less work. It exits with 1 if a check fails or a driver crashes.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import gpu_counts
from gpu_models import SHAPES

from ggjit.weights.quant_mixes import FILE_TYPES

BACKENDS = ("cuda", "vulkan", "webgpu", "opencl")
HERE = Path(__file__).parent
OPENING_SECONDS, PYTORCH_SECONDS, CHECKING_SHARE = 30, 60, 0.4  # the last is of the whole time
ON_EMULATOR = {"GGML_VK_VISIBLE_DEVICES": "0"}  # llama.cpp hides an emulator unless it is named
GOALS = "Goals on an H100: 70% of bandwidth, and 0.7 times PyTorch."


class Findings:
    """What a process printed before it ended, crashed or ran out of time."""

    def __init__(self, command: list[Any], seconds: float, settings: dict[str, str] | None = None) -> None:
        self.crash, self.is_late, output = "", False, b""
        try:
            environment = (settings or {}) | dict(os.environ)
            done = subprocess.run(
                list(map(str, command)), capture_output=True, timeout=max(seconds, 1), env=environment
            )
            output, said = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            self.crash = f"{said[:300]} (exit status {done.returncode})".strip() if done.returncode else ""
        except subprocess.TimeoutExpired as late:
            self.is_late, output = True, late.stdout or b""
        except OSError as error:
            self.crash = str(error)
        # A driver may print too.
        self.lines = [json.loads(each) for each in output.splitlines() if each[:2] == b'{"' and each[-1:] == b"}"]

    def all(self, key: str) -> list[Any]:
        return [line[key] for line in self.lines if key in line]

    def last(self, key: str) -> Any:
        return (None, *self.all(key))[-1]

    @property
    def trouble(self) -> str:
        """Why it did not finish, if it did not."""
        where = f" at: {self.last('doing')}" if self.last("doing") else ""
        return self.crash + where if self.crash else f"time ran out{where}" if self.is_late else ""


def job(seconds: float, *arguments: Any) -> Findings:
    return Findings([sys.executable, HERE / "gpu_jobs.py", json.dumps(arguments)], seconds)


def show(label: str, text: str) -> None:
    print(f"  {label:<12}{text}", flush=True)


def find_devices(names: list[str] | None) -> tuple[dict[str, Findings], bool]:
    """The devices to use, and whether all that were named have opened. Emulators serve only where there is no GPU."""
    with ThreadPoolExecutor() as pool:
        opened = {name: pool.submit(job, OPENING_SECONDS, "describe", name) for name in names or BACKENDS}
    found = {name: each.result() for name, each in opened.items() if each.result().lines}
    real = {name: each for name, each in found.items() if each.last("kind") != "software"}
    for name, each in opened.items():
        facts = [found[name].last(key) for key in ("hardware", "kind", "driver", "features")] if name in found else []
        print(f"{name}: {'; '.join(filter(None, facts)) or 'absent: ' + each.result().trouble}", flush=True)
    return found if names else real or found, not names or len(found) == len(opened)


def check(devices: dict[str, Findings], level: str | None, seconds: float) -> bool:
    """Compiling takes most of the time, and nothing is timed, so all run at once."""
    shards = min(max((os.cpu_count() or 1) // len(devices) - 1, 1), 4)
    levels = {name: level or ("tiny" if is_emulator(each) else "quick") for name, each in devices.items()}
    with ThreadPoolExecutor(len(devices) * (shards + 1)) as pool:
        running = {
            name: [pool.submit(job, seconds, "cases", name, levels[name], n, shards) for n in range(shards)]
            + [pool.submit(job, seconds, "models", name)]
            for name in devices
        }
    passed = True
    for name, futures in running.items():
        *sweeps, models = jobs = [future.result() for future in futures]
        good, total = sum(len(each.all("case_passed")) for each in sweeps), sweeps[0].last("cases")
        failures = [text for each in jobs for text in each.all("failure") + [each.trouble] * bool(each.crash)]
        shrunk = is_emulator(devices[name]) and not level
        print(f"\nChecks on {name}")
        show(
            "cases", f"{good} of the {total} {levels[name]} cases passed" + "; an emulator gets only this set" * shrunk
        )
        show("models", "; ".join(models.all("model")) or "none passed")
        for label, texts in {
            "FAILED": failures,
            "unfinished": [each.trouble for each in jobs if each.is_late],
            "warning": sorted({text for each in jobs for text in each.all("warning")}),
        }.items():
            for text in texts[:5] + [f"and {len(texts) - 5} more"] * (len(texts) > 5):
                show(label, text.partition("\n")[0][:400])
        passed &= not failures and good > 0
    return passed


def is_emulator(device: Findings) -> bool:
    return bool(device.last("kind") == "software")


def measure(name: str, device: Findings, options: argparse.Namespace, pytorch: Findings | None, seconds: float) -> bool:
    shape = options.shape or ("small" if is_emulator(device) else "8b")
    prompt = options.prompt or (128 if is_emulator(device) else 512)
    print(f"\nSpeed on {name}: shape {shape} in {options.quant}, a prompt of {prompt}", flush=True)
    if is_emulator(device):
        show("EMULATOR", "the work is shrunk, and these figures say nothing of any GPU's speed")
    deadline, sizes = time.monotonic() + seconds, SHAPES[shape]
    ours = job(seconds / (2 if options.llama_bench else 1), "speed", name, sizes, options.quant, prompt)
    if layers := ours.last("layers"):
        if layers < sizes.num_hidden_layers:
            show("model", f"cut to {layers} layers to fit, so it is not compared with PyTorch")
            pytorch = None
        sizes = sizes._replace(num_hidden_layers=layers)
    for subject, winner in (ours.last("tiles") or {}).items():
        show("kernels", f"{subject}: {winner}")
    theirs = pytorch.last("prompt_tokens_per_second") if pytorch else None
    if rate := ours.last("generation"):
        # The better of two measurements, so that a slow kernel of ours cannot flatter the share.
        bandwidth = max(each.last("read_gb_per_second") or 0 for each in (ours, pytorch or ours))
        share, host = rate * ours.last("bytes") / 1e9 / bandwidth, 1e6 * ours.last("host_seconds")
        show("generation", f"{rate:,.1f} tokens/s, {share:.0%} of {bandwidth:,.1f} GB/s; host {host:,.0f} us a token")
    if rate := ours.last("prompt"):
        beside = f", {rate / theirs:.2f} times PyTorch's {theirs:,.1f} in bf16" if theirs else ""
        show("prompt", f"{rate:,.1f} tokens/s{beside}")
    for text in ours.all("warning"):
        show("warning", text[:400])
    if ours.trouble:
        show("FAILED" if ours.crash else "unfinished", ours.trouble)
    if options.llama_bench:
        with tempfile.TemporaryDirectory() as folder:
            job(deadline - time.monotonic(), "save", path := str(Path(folder, "random.gguf")), sizes, options.quant)
            tests = "-p", prompt, "-n", 8 if is_emulator(device) else 64, "-r", 3
            command = [options.llama_bench, "-m", path, *tests, "-o", "jsonl"]
            peer = Findings(command, deadline - time.monotonic(), ON_EMULATOR if is_emulator(device) else {})
        compare_with_llama_cpp(ours, peer)
    return not ours.crash


def compare_with_llama_cpp(ours: Findings, peer: Findings) -> None:
    if peer.lines:
        show("llama.cpp", f"{peer.last('build_commit')} on {peer.last('gpu_info') or 'the CPU: it found no GPU'}")
    for line in peer.lines:
        test, rate = "prompt" if line["n_prompt"] else "generation", median(line["samples_ts"])
        show(
            test,
            f"{rate:,.1f} tokens/s" + (f"; ggjit is {ours.last(test) / rate:.2f} times it" if ours.last(test) else ""),
        )
    if peer.trouble:
        show("llama.cpp", f"did not finish: {peer.trouble}")


def time_pytorch(options: argparse.Namespace, kind: str) -> Findings:
    sizes = options.prompt or 512, *SHAPES[options.shape or "8b"]
    pytorch = Findings(
        [options.torch, HERE / "gpu_peer.py", "cpu" if kind == "cpu" else "gpu", *sizes], PYTORCH_SECONDS
    )
    print(f"\nPyTorch: {pytorch.last('pytorch') or 'not measured: ' + pytorch.trouble}\n{GOALS}", flush=True)
    return pytorch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", nargs="+", help="default: the first device of each backend")
    parser.add_argument("--only", choices=["checks", "speed"])
    parser.add_argument("--cases", choices=["tiny", "quick", "full"], help="default: quick, and tiny on an emulator")
    parser.add_argument("--shape", choices=SHAPES, help="default: 8b, and small on an emulator")
    parser.add_argument("--quant", default="q4_k_m", choices=FILE_TYPES)
    parser.add_argument("--prompt", type=int, help="tokens (default: 512, and 128 on an emulator)")
    parser.add_argument("--seconds", type=float, default=460, help="the time for everything (default: 460)")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has PyTorch (default: this one)")
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="also time llama.cpp on the same weights")
    parser.add_argument("--counts", action="store_true", help="instead, print what can be counted without a GPU")
    options = parser.parse_args()
    if options.counts:
        gpu_counts.main(options.devices or ["vulkan"])
        return 0
    deadline = time.monotonic() + options.seconds
    print(f"ggjit {version('ggjit')}, Python {platform.python_version()}, {platform.platform()}")
    devices, passed = find_devices(options.devices)
    if not devices:
        return 1
    real = [each.last("kind") for each in devices.values() if not is_emulator(each)]
    if options.only != "speed":
        share = 1 if options.only else CHECKING_SHARE if real else 0.7  # an emulator's timings are short
        passed &= check(devices, options.cases, share * (deadline - time.monotonic()))
    if options.only != "checks":
        pytorch = time_pytorch(options, real[0]) if real else None
        for done, (name, device) in enumerate(devices.items()):
            seconds = (deadline - time.monotonic()) / (len(devices) - done)
            passed &= measure(name, device, options, None if is_emulator(device) else pytorch, seconds)
    print("\nNothing that ran failed." if passed else "\nSomething FAILED.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
