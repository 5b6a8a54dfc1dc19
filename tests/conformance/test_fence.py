"""Kernels keep inside their arguments, and one that does not is caught. A fault ends a process, so each has its own."""

import mmap
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import tiny, variants
from support.fence import Fenced

import ggjit as gg
from ggjit import convert, lang
from ggjit.backends import registry
from ggjit.backends.device_spec import DeviceSpec
from ggjit.conformance import Guarded
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.operands import View
from ggjit.ops.core.define import apply


def in_a_child(function, *arguments):
    code = f"import test_fence; test_fence.{function.__name__}(*{arguments!r})"
    folders = [Path(__file__).parent, Path(__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600)


def peek(output, source, beyond):
    """Reads one byte: the last one plus `beyond`, or if that is negative, the first one plus `beyond`."""
    target, origin = View(output, writable=True), View(source)
    lang.tasks(1)
    at = lang.select(lang.index(beyond < 0).eq(1), beyond, origin.shape[0] - 1 + beyond)
    target.buffer.store(0, origin.buffer.load(lang.U32, at, 1), 1)


def peeking(where, beyond):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    x = gg.tensor(np.arange(7), "i8", Guarded(Fenced()))

    def last(x):
        x = x if where == "input" else x + x
        return apply(Schedule("peek", peek, (("beyond", beyond),)), (1,), x.dtype, [(x, Read.STORED)])

    print((gg.compile(last, dynamic={0: {0: gg.dim("n", 4096)}}) if where == "varying" else last)(x).item())


@pytest.mark.parametrize(("where", "beyond"), [("input", 1), ("input", -1), ("temporary", 1), ("varying", 1)])
def test_reading_one_byte_outside_ends_the_process(where, beyond):
    assert in_a_child(peeking, where, beyond).returncode in (-signal.SIGSEGV, -signal.SIGBUS)


def test_reading_the_last_byte_does_not():
    assert in_a_child(peeking, "varying", 0).stdout == "12\n"


def fence_the_cpu():
    cpu = registry._opened[DeviceSpec("cpu")] = Fenced()
    return cpu


def architecture(folder, name):
    cpu = fence_the_cpu()
    with gg.load(variants.build(folder, name), device="cpu") as model:
        assert variants.error(variants.sample(model.logits(variants.IDS)), variants.reference(name)["logits"]) < 3e-3
        model.generate(variants.IDS[:5], max_tokens=3)
    assert cpu.runs > 50


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen35moe", "deepseek-v2-lite"])
def test_models_keep_inside_their_buffers(tmp_path, name):
    child = in_a_child(architecture, str(tmp_path), name)
    assert child.returncode == 0, child.stderr


def mapped_file(path):
    cpu = fence_the_cpu()
    for repack in (False, True):
        with gg.load(path, device="cpu", repack=repack) as model:
            assert tiny.logits_error(model.logits(tiny.IDS), "tied") < 0.05
            model.generate(tiny.IDS[:5], max_tokens=3)
    assert cpu.runs > 100


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_file_whose_last_matrix_ends_with_its_last_page(tmp_path):
    file, path = gg.GGUF(convert(tiny.build(tmp_path, "tied"), tmp_path / "plain.gguf", "q8_0")), tmp_path / "full.gguf"
    tensors = dict(sorted(file.tensors.items(), key=lambda pair: pair[0] == "token_embd.weight"))
    gg.save_gguf(path, tensors, {**file.metadata, "filler": ""})
    gg.save_gguf(path, tensors, {**file.metadata, "filler": " " * (-path.stat().st_size % mmap.PAGESIZE)})
    assert path.stat().st_size % mmap.PAGESIZE == 0
    assert path.read_bytes().endswith(tensors["token_embd.weight"].tobytes())
    child = in_a_child(mapped_file, str(path))
    assert child.returncode == 0, child.stderr
