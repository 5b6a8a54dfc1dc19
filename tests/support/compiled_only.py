"""The kernels of a model with Llama 3.1 8B's shapes, and what NVIDIA's tools make of them. Nothing is run."""

import functools
import importlib.util
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

import ggjit as gg
from ggjit.backends import Buffer, Device, Recording, get_device
from ggjit.gguf import LazyTensors
from ggjit.graph import Node, placeholder, trace_program
from ggjit.models import llama
from ggjit.ops.core.tensor import of_node
from ggjit.runtime.executor import LocalExecutor, load_network
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import Settings
from support import devices

CONFIG = {"vocab_size": 1024, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8}


class Idle(Device, Recording):
    """Has another device's capabilities, and no memory."""

    def __init__(self, name):
        self.inner = get_device(name)
        self.name, self.caps, self.info, self.source = name, self.inner.caps, self.inner.info, self.inner.source

    def allocate(self, nbytes, lasting=False):
        return Buffer(nbytes)

    def read(self, buffer, nbytes, offset=0):
        return np.zeros(nbytes, np.uint8)

    def record(self, launches):
        return self

    def write(self, *arguments):
        pass

    info = source = copy = compile = run = write


def product(dtype, rows, columns):
    device, kind = Idle(devices.need("cuda")), gg.dtypes.dtype(dtype)
    w = gg.from_bytes(np.zeros(kind.nbytes(rows * columns), np.uint8), kind, (rows, columns), device)
    x = placeholder(Node(device, gg.dtypes.F32, (gg.dim("tokens", 512), columns)))
    return trace_program([x], [gg.mul_mat(w, of_node(x))._ref.node], [])


def layer(dtype, device="cuda", **others):
    """A model of one layer. `others` give the types of some matrices, by their names."""
    model, device = llama.ARCHITECTURE.map_checkpoint(Settings(CONFIG)), Idle(devices.need(device))
    metadata = {"general.architecture": "llama", **{f"llama.{key}": value for key, value in model.settings.items()}}

    def make(name, shape):
        kind = gg.dtypes.dtype(others.get(name.split(".")[-2], dtype) if len(shape) > 1 else "f32")
        return gg.from_bytes(np.zeros(kind.nbytes(math.prod(shape)), np.uint8), kind, shape)

    makers = {each.name: functools.partial(make, each.name, each.shape) for each in model.weights}
    network = load_network(ModelFile(metadata, LazyTensors(makers)), device, repack=True)
    return LocalExecutor(network).runner.program


def launched(program, tokens):
    """Each kernel that a pass of so many tokens runs, with its count of workgroups."""
    sizes = {
        symbol: tokens for node in program.inputs for size in node.shape for symbol in getattr(size, "symbols", ())
    }
    values = program._evaluate(sizes)
    forms = [form for launch in program.launches for form in launch.forms]
    return [(kernel, int(values[tasks])) for kernel, tasks in forms if values[tasks]]


def nvdisasm():
    """From NVIDIA's package nvidia-cuda-nvdisasm, or from a toolkit."""
    package = importlib.util.find_spec("nvidia")
    found = [path for folder in package.submodule_search_locations for path in Path(folder).glob("*/bin/nvdisasm")]
    return next(iter(found), None) or shutil.which("nvdisasm") or devices.absent("nvdisasm is not installed")


def examine(kernel, architecture, folder):
    """The figures in ptxas's report, and the lines of SASS."""
    from ggjit.backends.cuda import compiler, render

    cubin, log = compiler.compile_with_report(kernel, render.Renderer(kernel).source(), architecture)
    path = folder / f"{kernel.symbol}.cubin"
    path.write_bytes(cubin)
    listing = subprocess.run([nvdisasm(), "-c", path], capture_output=True, text=True, check=True).stdout
    names = "registers|stack frame|spill stores|spill loads|smem"
    report = {name: int(number) for number, name in re.findall(rf"(\d+) (?:bytes )?({names})", log)}
    return report, re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d )?(.*?)\s*;", listing)
