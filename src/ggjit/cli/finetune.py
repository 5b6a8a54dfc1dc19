"""`ggjit finetune`."""

import datetime
import os
import signal
import sys
import time
from typing import Annotated

from ggjit.cli.loading import SourceOptions
from ggjit.cli.options import Json, Quant, Threads, option
from ggjit.cli.output import note, print_json
from ggjit.errors import quoted
from ggjit.gguf.files import as_path
from ggjit.text.text_files import read_text
from ggjit.training import checkpoint
from ggjit.training import finetune as training
from ggjit.training.plan import Settings
from ggjit.weights.convert import check_not_source

LINE_SECONDS = 2.0  # between lines of progress, at least


def finetune(
    source: SourceOptions,
    data: Annotated[str, option("--file -f FILE", 'JSON lines, each {"messages": [...]} or {"text": "..."}.')],
    output: Annotated[str, option("--output -o ADAPTER.gguf", "The adapter to write.")],
    steps: Annotated[int | None, option("--steps N", "By default three epochs' worth, and at least 60.")] = None,
    batch_size: Annotated[int, option("--batch-size -b N", "Examples in a step.")] = Settings.batch_size,
    learning_rate: Annotated[
        float | None, option("--learning-rate --lr -lr RATE", "By default 0.6 / the model's width.")
    ] = None,
    rank: Annotated[int, option("--rank N", "Of each LoRA pair.")] = Settings.rank,
    alpha: Annotated[float | None, option("--alpha N", "By default twice the rank.")] = None,
    held_out: Annotated[
        float | None, option("--held-out SHARE", "Of the examples, to measure the loss on and never train on.")
    ] = None,
    validation: Annotated[str | None, option("--validation FILE", "Examples for the held-out loss.")] = None,
    seed: Annotated[int, option("--seed -s N", "For the adapter's start and the examples' order.")] = Settings.seed,
    quant: Quant = None,
    template: Annotated[str | None, option("--chat-template-file FILE", "In place of the model's template.")] = None,
    device: Annotated[str, option("--device -dev NAMES", "One that `ggjit devices` lists, or a,b.")] = "auto",
    threads: Threads = -1,
    overwrite: Annotated[
        bool, option("--overwrite --force", "Replace the adapter, and another run's checkpoint.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a LoRA adapter on a model as it is, quantized or not. The same command resumes an interrupted run."""
    check_not_source(as_path(output), [as_path(template)] if template else [])
    lines = _Lines()
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that a checkpoint is written
    try:
        result = training.finetune(
            source.source, data, output, steps=steps, batch_size=batch_size, learning_rate=learning_rate, rank=rank,
            alpha=alpha, held_out=held_out, validation=validation, seed=seed, quant=quant,
            chat_template=template and read_text(template), device=device, threads=max(threads, 0) or None,
            overwrite=overwrite, progress=lines,
        )  # fmt: skip
    except (KeyboardInterrupt, SystemExit):
        if os.path.exists(saved := f"{as_path(output)}{checkpoint.SUFFIX}"):
            note(f"Stopped. The same command goes on from {quoted(saved)}")
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    note(f"Wrote {quoted(result.path)}: {result.path.stat().st_size:,} bytes. Use it with --lora")
    if as_json:
        print_json({**vars(result), "path": str(result.path)})


class _Lines:
    """A line of progress every few seconds, and for each held-out loss."""

    def __init__(self) -> None:
        self._time, self._step = 0.0, 0

    def __call__(self, run: training.Training) -> None:
        held = run.held_out_losses.get(run.step)
        if run.step == run.resumed_at:
            until = f" until step {run.held_until:,}" if run.held_until < run.steps else ""
            apart = f", with {run.held_out:,} held out{until}" if run.held_out else ""
            work = f"{run.steps:,} steps over {run.examples:,} examples{apart}"
            note(f"Training {run.parameters:,} parameters on {run.device}: {work}")
            if run.step:
                note(f"Resuming after step {run.step:,}")
        elif held is None and run.step < run.steps and time.monotonic() - self._time < LINE_SECONDS:
            return
        parts = [] if held is None else [f"held-out loss {held:.3f}"]
        if run.seconds_left is not None:
            losses, left = run.losses[self._step :], datetime.timedelta(seconds=round(run.seconds_left))
            parts = [
                f"loss {sum(losses) / len(losses):.3f}",
                *parts,
                f"{run.tokens_per_second:,.0f} tokens/s",
                f"{left} left",
            ]
        if parts:
            note(f"step {run.step:>{len(str(run.steps))}}/{run.steps}  {'  '.join(parts)}")
        self._time, self._step = time.monotonic(), run.step
