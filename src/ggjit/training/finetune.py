"""`gg.finetune`: checks everything that it can, trains, and writes the adapter."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ggjit.dtypes import F32
from ggjit.errors import ArgumentError, FormatError, RangeError, UnsupportedError
from ggjit.gguf.files import as_path, check_writable
from ggjit.gguf.writer import write_gguf
from ggjit.ops.core.threads import check_threads
from ggjit.runtime.executor import dry_run
from ggjit.runtime.model_loader import model_settings, require_output, trained_context
from ggjit.runtime.network import Network
from ggjit.runtime.placement import Devices, LoadOptions, Placement
from ggjit.system import process
from ggjit.text import Tokenizer
from ggjit.training import checkpoint
from ggjit.training.adam import State, schedule
from ggjit.training.backprop import Backprop, Floats
from ggjit.training.examples import Data, Example, read_records, tokenize
from ggjit.training.plan import Plan, Settings
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import check_not_source, open_model
from ggjit.weights.lora import Location
from ggjit.weights.overrides import overridden, read_overrides

PASS_TOKENS = 512  # or the longest example's
CHECKPOINT_SECONDS = 10.0
EVALUATIONS = 10  # of the held-out loss in a run, at most
_TARGET = re.compile(r"(blk\.\d+)\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_shexp)?)")


@dataclass
class Training:
    """A run's progress, and at the end its result. A loss is the mean over labelled tokens, in nats."""

    path: Path
    steps: int
    examples: int
    held_out: int  # examples
    held_until: int  # the step after which those are trained on too; `steps` if they never are
    parameters: int
    device: str
    resumed_at: int = 0
    losses: list[float] = field(default_factory=list)  # of each step's batch
    held_out_losses: dict[int, float] = field(default_factory=dict)  # by the steps taken before each
    tokens_per_second: float = 0.0
    seconds_left: float | None = None

    @property
    def step(self) -> int:
        return len(self.losses)


@process.needing_memory("fine-tune the model")
def finetune(
    source: Location,
    data: Data,
    output: Location,
    *,
    steps: int | None = None,
    batch_size: int = Settings.batch_size,
    learning_rate: float | None = None,
    rank: int = Settings.rank,
    alpha: float | None = None,
    held_out: float | None = None,
    validation: Data | None = None,
    seed: int = Settings.seed,
    quant: str | None = None,
    chat_template: str | None = None,
    device: Devices = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: Callable[[Training], object] | None = None,
) -> Training:
    """Trains a LoRA adapter for the model at `source`, whose weights stay as they are, and writes it to `output`.

    `data` is a file of JSON lines, or a list of dicts: {"messages": [...]}, perhaps with "tools", or {"text": "..."}.
    A step takes `batch_size` examples. By default there are enough `steps` for three epochs, and at least 60; the
    `learning_rate` follows from the model's width; and `alpha` is twice the `rank`.

    The held-out loss is that of `validation`, which is data too, or of the share `held_out` of the examples. With
    neither a tenth is held out, up to 100; those of a set of under 500 are trained on after a third of the steps.

    A checkpoint is kept beside `output`, from which the same call resumes. `progress` is called before the first step
    and after each. `quant`, `chat_template`, `device` and `threads` are as for `load`.
    """
    settings, placement = (
        Settings(steps, batch_size, learning_rate, rank, alpha, held_out, seed),
        Placement.parse(device),
    )
    check_threads(threads)
    target, keys = as_path(output), read_overrides(None, chat_template)
    inputs = [as_path(each) for each in (source, data, validation) if isinstance(each, str | os.PathLike)]
    check_not_source(target, inputs)
    check_writable(target, overwrite)
    check_writable(saved_at := target.with_name(target.name + checkpoint.SUFFIX), True)
    records = [[] if each is None else read_records(each) for each in (data, validation)]  # before a download
    file = overridden(open_model(source, quant, mmproj=False), keys)
    for each in (target, saved_at):
        check_not_source(each, [*inputs, *file.paths])
    limit, tokenizer = longest_trainable(file), Tokenizer(file.metadata)
    examples, held = (list(tokenize(each, tokenizer, limit)) for each in records)
    del records, tokenizer
    plan = Plan(settings, examples, held, model_settings(file.metadata).count("embedding_length"))
    digests = {"model": [checkpoint.model_digest(file), quant], "data": checkpoint.data_digest([*examples, *held])}
    store = checkpoint.Checkpoint(saved_at, digests | plan.identity)
    resumed, longest = store.read(overwrite), max(len(each.ids) for example in (*examples, *held) for each in example)

    def compiled(network: Network) -> Backprop:
        gain, tokens = plan.alpha / plan.rank, max(longest, PASS_TOKENS)
        return Backprop(network, targets(file), plan.rank, gain, tokens, threads and int(threads))

    backprop = placement.build(file, LoadOptions(threads, longest, True, F32), compiled)
    report = Training(
        target, plan.steps, len(examples), len(plan.held_out), plan.held_until, backprop.size, backprop.devices
    )
    run = _Run(backprop, plan, store, report, resumed)
    del resumed
    parameters = run.train(progress or (lambda _: None))
    _write_adapter(target, file, backprop, parameters, plan.alpha, overwrite)
    saved_at.unlink(missing_ok=True)
    return report


def targets(file: ModelFile) -> Callable[[str], bool]:
    """Attention's and the MLPs' matrices, but not routed experts. llama.cpp ignores a pair for latent attention's Q."""

    def trains(name: str) -> bool:
        found = _TARGET.fullmatch(name)
        return bool(found and not (found[3] == "q" and f"{found[1]}.attn_kv_a_mqa.weight" in file.tensors))

    return trains


def longest_trainable(file: ModelFile) -> int:
    """The most tokens in an example. It refuses a model that cannot be trained, before any weight is loaded."""
    network, name = dry_run(file, None, F32), file.metadata["general.architecture"]
    reasons = {
        "is a speech model": network.audio,
        "is an encoder": network.encoder_context,
        "has recurrent, convolutional or compressing layers": not all(state.optional for state in network.declared),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise UnsupportedError(f"this model ({name}) {reason}, and ggjit fine-tunes only attention-only decoders")
    require_output(file.metadata)
    if file.adapters:
        raise UnsupportedError("this model comes with an adapter; fine-tune its base model")
    context = trained_context(file)  # sparse attention is trained only while it would pick every key
    return min(context, model_settings(file.metadata).count("attention.indexer.top_k", context))


class _Run:
    def __init__(
        self,
        backprop: Backprop,
        plan: Plan,
        store: checkpoint.Checkpoint,
        report: Training,
        resumed: tuple[State, dict[str, Any]] | None,
    ) -> None:
        self.backprop, self.plan, self.store, self.report = backprop, plan, store, report
        self.probe = plan.trained[: 2 * plan.batch_size]  # whose loss must end lower than it began
        self.state, losses = resumed or (State.initial(backprop.halves, plan.seed), {})
        if self.state.values.shape != (3, backprop.size):
            raise FormatError(f"the checkpoint {store.path} is from another version of ggjit; delete it")
        backprop.load(self.state.values[0])
        self.initial: float = losses["initial"] if resumed else self.loss(self.probe)
        if not math.isfinite(self.initial):
            raise RangeError("the model's loss is not a number even before training; its file may be damaged")
        report.resumed_at, report.losses = self.state.step, losses.get("steps", [])
        report.held_out_losses = dict(losses.get("held out", []))

    def loss(self, examples: Iterable[Example], gradient: Floats | None = None) -> float:
        samples = [each for example in examples for each in example]
        count = sum(int(each.labelled[1:].sum()) for each in samples)
        with np.errstate(all="ignore"):
            total = self.backprop(samples, gradient)
            if gradient is not None:
                gradient /= count
        return total / count

    def train(self, progress: Callable[[Training], object]) -> Floats:
        plan, report, started = self.plan, self.report, time.monotonic()
        saved, tokens, busy = started, 0, 0.0
        try:
            self._evaluate()
            progress(report)
            for step, batch in enumerate(plan.batches()):
                if step < report.resumed_at:
                    continue
                before = time.monotonic()
                self._step(batch)
                busy, tokens = busy + time.monotonic() - before, tokens + sum(len(s.ids) for e in batch for s in e)
                self._evaluate()
                if (now := time.monotonic()) - saved > CHECKPOINT_SECONDS:
                    self._save()
                    saved = time.monotonic() + 20 * (time.monotonic() - now)  # a slow disk gets 5% of the time
                report.tokens_per_second = tokens / max(busy, 1e-9)
                report.seconds_left = (now - started) / (step + 1 - report.resumed_at) * (plan.steps - step - 1)
                progress(report)
        except BaseException as error:
            if not isinstance(error, _DivergedError):
                self._save()
            raise
        self._save()  # in case the adapter cannot be written
        if not (final := self.loss(self.probe)) < 1.1 * self.initial + 0.1:
            raise self._diverged(f"the loss rose from {self.initial:.3g} to {final:.3g}")
        return np.asarray(self.state.values[0])

    def _step(self, batch: Sequence[Example]) -> None:
        gradient, plan = np.zeros(self.backprop.size, np.float32), self.plan
        loss = self.loss(batch, gradient)
        with np.errstate(all="ignore"):
            if not math.isfinite(loss + float(gradient @ gradient)):
                raise self._diverged(f"at step {self.state.step + 1} the loss or its gradient was not a finite number")
        self.report.losses.append(loss)
        self.state.update(gradient, plan.learning_rate * schedule(self.state.step, plan.steps))
        self.backprop.load(self.state.values[0])

    def _evaluate(self) -> None:
        plan, step, found = self.plan, self.state.step, self.report.held_out_losses
        due = step == plan.held_until or (step < plan.held_until and step % math.ceil(plan.steps / EVALUATIONS) == 0)
        if plan.held_out and due and step not in found:
            found[step] = self.loss(plan.held_out)

    def _save(self) -> None:
        if (step := self.state.step) and not self.state.torn:
            held = list(self.report.held_out_losses.items())
            self.store.write(
                self.state, {"initial": self.initial, "steps": self.report.losses[:step], "held out": held}
            )

    def _diverged(self, what: str) -> _DivergedError:
        self.store.path.unlink(missing_ok=True)  # it would only diverge again
        rate = self.plan.learning_rate
        return _DivergedError(
            f"training diverged, so no adapter was written: {what}; try a learning rate below {rate:.2g}"
        )


class _DivergedError(ArgumentError):
    """The settings do not suit the model."""


def _write_adapter(
    path: Path, file: ModelFile, backprop: Backprop, parameters: Floats, alpha: float, overwrite: bool
) -> None:
    """The pairs were trained on the GGUF tensors themselves, so their rows are already in llama.cpp's order."""
    halves = {each.name: parameters[each.place].reshape(each.shape) for each in backprop.halves}
    tensors = {name: np.ascontiguousarray(x.T if name.endswith("b") else x) for name, x in halves.items()}
    metadata = {"general.architecture": file.metadata["general.architecture"], "general.type": "adapter"}
    metadata |= {"adapter.type": "lora", "adapter.lora.alpha": alpha}
    write_gguf(path, tensors, metadata, tensors.__getitem__, False, overwrite)
