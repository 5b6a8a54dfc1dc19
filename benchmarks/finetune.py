"""Fine-tuning beside transformers with peft on the CPU, on Llama-3.2-1B's shapes with random weights.

    python benchmarks/finetune.py [--threads N] [--tokens 512] [--steps 2]

Each runs in a process of its own, with rank 8 on every layer's seven matrices, a loss at every token, and Adam. A step
is one sequence. The speed is that of the median step after the first, and the memory is the peak resident size.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEERS = {"bf16": ("bfloat16", False), "bf16, recomputing": ("bfloat16", True), "f32": ("float32", False)}


def ours(options: argparse.Namespace) -> list[float]:
    import ggjit as gg

    text = " the" * (options.tokens - 1)  # a token each, and the end of the text is one more
    times = []
    with tempfile.TemporaryDirectory() as folder:
        gg.finetune(
            options.model, [{"text": text}], Path(folder) / "adapter.gguf", steps=options.steps + 1, learning_rate=1e-5,
            device="cpu", threads=options.threads, progress=lambda _: times.append(time.perf_counter()),
        )  # fmt: skip
    return times


def theirs(options: argparse.Namespace, dtype: str, recomputes: bool) -> list[float]:
    import peft
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    config = transformers.AutoConfig.for_model(**json.loads(options.config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.to_empty(device="cpu").tie_weights()
    run = torch.randn(1 << 18) * 0.02  # repeated, since drawing every weight takes longer than the steps
    for each in model.parameters():
        each.data.view(-1, min(len(run), each.numel()))[:] = run[: each.numel()] if each.ndim > 1 else 1.0
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    if recomputes:
        model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
    ids, times = torch.randint(config.vocab_size, (1, options.tokens)), [time.perf_counter()]
    for _ in range(options.steps + 1):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return times


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    for hidden in ("--child", "--model", "--config"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        times = theirs(options, *PEERS[options.child]) if options.child in PEERS else ours(options)
        step = statistics.median(after - before for before, after in itertools.pairwise(times[1:]))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps([options.tokens / step, peak]))
        return
    import synthetic

    if not (model := synthetic.FOLDER / "llama-1b-q4_k_m.gguf").exists():
        synthetic.write(model, synthetic.LLAMA_1B, "q4_k_m")
    config = synthetic.LLAMA_1B | {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}
    command = [sys.executable, __file__, *sys.argv[1:], "--model", str(model), "--config", json.dumps(config)]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    print(
        f"{options.tokens} tokens a step, {options.threads} threads, a file of {model.stat().st_size / 2**20:,.0f} MiB"
    )
    results = []
    for name in ("ggjit, Q4_K_M", *options.peers):
        results.append(json.loads(subprocess.check_output([*command, "--child", name], env=environment)))
        (speed, peak), (own_speed, own_peak) = results[-1], results[0]
        ratios = f"  ggjit: {own_speed / speed:.2f}x the speed, {own_peak / peak:.2f}x the memory" * (name in PEERS)
        print(
            f"{'peft, ' * (name in PEERS) + name:24}{speed:7.1f} tokens/s{peak / 2**20:8,.0f} MiB{ratios}", flush=True
        )


if __name__ == "__main__":
    main()
