"""What is done with one input, and what counts as a finding.

An input is a file's header. The same bytes of weights follow every one, so that mutations are not spent on them.
"""

import contextlib
import resource
import signal
import time
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from seeds import BASE

import ggjit as gg
from ggjit import convert

WEIGHTS = np.random.RandomState(0).normal(0, 0.1, 1 << 19).astype(np.float32).tobytes()
TEXT = "Hi the world<|im_end|> \u00e9\n"
HANG_SECONDS = 20  # of processor time
LARGE_KIB = 300 << 10  # by which one input may raise the peak
SHARES = {"tensors": 0.05, "convert": 0.05, "run": 0.35}  # of the time, for the steps that compile
OPTIONS = [{}] * 5 + [{"context": 100}, {"cache_type": "q8_0"}, {"quant": "q4_k_m"}]


class Hang(BaseException):
    pass


class Traced(BaseException):
    """The model's graph is whole, and compiling it would come next."""


def _hang(*_):
    raise Hang


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Target:
    def __init__(self, folder, everything=False):
        self.folder, self.everything, self.start = folder, everything, time.monotonic()
        self.counts, self.seconds = Counter(), Counter()
        self.sound = []  # the inputs that loaded
        signal.signal(signal.SIGPROF, _hang)
        warnings.simplefilter("ignore")

    def __call__(self, data):
        path = self.folder / "models" / "input-00001-of-00002.gguf"
        path.unlink(missing_ok=True)  # an earlier input may still be mapped
        whole = data.endswith(b"\0")  # as a header does; any other input stands for a file that was cut off
        path.write_bytes(data + bytes(-len(data) % 32) + WEIGHTS if whole else data)
        self.data = data
        self.counts["inputs"] += 1
        if not (file := self.step("open", gg.GGUF, path)):
            return
        self.step("tensors", _read_tensors, file)
        self.step("tokenizer", _use_tokenizer, file)
        self.step("convert", convert, path, path.with_name("output.gguf"), "q4_k_m" if len(data) % 2 else None, True)
        source, options = path, OPTIONS[zlib.crc32(data) % len(OPTIONS)]
        if file.metadata.get("general.type") == "adapter":
            source, options = path.with_name(BASE), {"lora": path}
        if self.step("trace", _trace, source, options):
            self.sound.append(data)
            self.step("run", _run, source, options)

    def step(self, name, function, *args):
        """The function's result, or None if it refused, failed, or has had its share of the time."""
        start, peak = time.monotonic(), _peak()
        if not self.everything and self.seconds[name] > SHARES.get(name, 1) * (start - self.start):
            return None
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            self.counts[f"{name} tried"] += 1
            result = function(*args)
            self.counts[f"{name} passed"] += 1
            return result
        except (Exception, Hang) as error:
            # No input here is large, so none may run out of memory either.
            if not isinstance(error, gg.Error) or isinstance(error, MemoryError) or not _is_fit_to_show(str(error)):
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = name if isinstance(error, Hang) else f"{Path(frame.filename).stem}-{frame.lineno}"
                self.record(f"{type(error).__name__}-{place}", traceback.format_exc())
            return None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self.seconds[name] += time.monotonic() - start
            if _peak() - peak > LARGE_KIB:
                self.record(f"memory-{name}-{_peak()}", f"the peak rose by {_peak() - peak} KiB")

    def record(self, kind, report):
        self.counts[f"finding {kind}"] += 1
        if not (path := self.folder / "findings" / kind).exists():
            path.write_bytes(self.data)
            path.with_name(f"{kind}.txt").write_text(report, errors="backslashreplace")


def _is_fit_to_show(message):
    return len(message) < 2000 and message.isprintable()


def _read_tensors(file):
    for name in file.tensors:
        with contextlib.suppress(gg.Error):
            file.tensors[name].numpy()


def _use_tokenizer(file):
    tokenizer = gg.Tokenizer(file.metadata)
    tokenizer.decode([*tokenizer.encode(TEXT, parse_special=True), *range(len(tokenizer))], special=True)


def _trace(source, options):
    with mock.patch("ggjit.runtime.model_runner.trace_program", side_effect=Traced), contextlib.suppress(Traced):
        gg.load(source, device="cpu", threads=1, repack=False, **options | {"quant": None})
    return True


def _run(source, options):
    with gg.load(source, device="cpu", threads=1, **options) as model:
        with contextlib.suppress(gg.Error):
            model.generate([0] * 35, 3, seed=0)
            model.generate(TEXT, 2, temperature=0)
            model.chat([{"role": "user", "content": TEXT}], 1, seed=0)
            return
        model.embed([[0, 0, 0]])
