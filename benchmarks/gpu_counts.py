"""What can be counted without a GPU, for Llama 3.1 8B's shapes in Q4_K_M. Run it with `gpu.py --counts`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gpu_models import SHAPES, load, random_model

from ggjit import dtypes, lang
from ggjit.backends import get_device, gpu
from ggjit.errors import DeviceError
from ggjit.kernels import dispatch
from ggjit.kernels.core.sources import Arg, Carried, Source, Stored
from ggjit.kernels.matmul.activations import q8_layout_for
from ggjit.lang import Capabilities, Kernel
from ggjit.lang.fold import BINARY, evaluate
from ggjit.lang.ir import Access, Node, Op, walk
from ggjit.ops.matmul import matmul_self_test

PRODUCTS = {
    "Q and K": ("q4_k", 5120, 4096),
    "V": ("q6_k", 1024, 4096),
    "attention output": ("q4_k", 4096, 4096),
    "gate and up": ("q4_k", 28672, 4096),
    "down": ("q6_k", 4096, 14336),
    "logits": ("q6_k", 128256, 4096),
}
PLAIN = Capabilities(
    lang.I32, workgroup=256, shared_bytes=32 << 10, subgroup=32, features=frozenset({Op.DOT, Op.EXCHANGE, Op.FROM_HALF})
)
TILED = replace(PLAIN, features=PLAIN.features | {Op.MATRIX})
TARGETS = {
    "WebGPU": PLAIN,
    "Vulkan": replace(TILED, tiles=(("f16", 16, 16, 16), ("i8", 16, 16, 32))),  # NVIDIA's shapes
    "CUDA": replace(TILED, shared_bytes=48 << 10),
}


def loaded_bytes(kernel: Kernel, scalars: list[int]) -> Counter[str]:
    """What the threads of the first task load from each kind of memory, by following the IR's loops and branches."""
    totals, counters = Counter[str](), dict[Node, Any]()
    rules: dict[Op, Callable[..., Any]] = {**BINARY, Op.DIV: np.floor_divide, Op.MOD: np.mod, Op.SELECT: np.where}
    rules |= dict.fromkeys((Op.CAST, Op.GET, Op.VAR), lambda same: same)  # a variable in a condition keeps its value

    def value(node: Node) -> Any:
        match node.op:
            case Op.CONST:
                return node.attr[0]
            case Op.PARAM:
                return scalars[node.attr]
            case Op.TASK:
                return 0
            case Op.THREAD:
                return np.arange(kernel.workgroup)
            case Op.LOOP:
                return counters[node]
        return rules[node.op](*map(value, node.args))

    def run(block: list[Node], active: np.ndarray) -> None:
        for node in block if active.any() else ():
            if isinstance(node.attr, Access) and node.type:
                each = node.type.lanes * (node.attr.width if node.op is Op.LOAD else 4)
                if node.type.tile:  # a warp loads it once, and with a pitch of 0 only one line of it
                    _, rows, columns = node.type.tile
                    lines = (columns if node.args[2].attr[0] else rows) if not node.args[1].attr[0] else 1
                    each = rows * columns // lines * node.type.bits / 8 / lang.WARP
                totals[node.attr.memory.space] += int(active.sum() * each)
            elif node.op is Op.IF:
                taken = np.asarray(value(node.args[0]), bool)
                for inner, mask in zip(node.blocks, (taken, ~taken), strict=False):
                    run(inner, active & mask)
            elif node.op is Op.LOOP:
                counters[node], stop, step = map(value, node.args)
                while (going := active & (counters[node] < stop)).any():
                    run(node.blocks[0], going)
                    counters[node] = counters[node] + step

    run(kernel.body, np.ones(kernel.workgroup, bool))
    return totals


def registers(kernel: Kernel) -> str:
    if any(node.type and node.type.tile for node in walk(kernel.body)):
        return " | "  # only a card's driver can compile it
    try:
        from ggjit.backends.cuda import compiler, render

        log = compiler.compile_with_report(kernel, render.Renderer(kernel).source(), "sm_90")[1]
    except (ImportError, DeviceError):
        return "needs the extra `cuda` | "
    found = {name: number for number, name in re.findall(r"(\d+) (?:bytes )?(registers|spill stores)", log)}
    return f"{found['registers']} | {found['spill stores']}"


def operands(caps: Capabilities, name: str, rows: int, columns: int) -> list[Source]:
    """A matmul's arguments as a model has them: only the count of tokens varies."""
    format: Any = dtypes.dtype(name)
    layout = dispatch.weight_layout(caps, columns)
    words = q8_layout_for(format, layout, routed=False, caps=caps).words
    return [
        Stored(0, dtypes.F32, None, (Arg(0), rows), (rows, 1), 0),
        Carried(dtypes.F32, (Arg(0), rows)),
        Stored(1, format, layout, (rows, columns), (columns, 1), 0),
        Stored(2, dtypes.I32, None, (Arg(0), words), (words, 1), 0),
    ]


def products() -> Iterator[str]:
    yield "| Product | Tokens | Kernel | Workgroups | Global bytes | Shared bytes | Registers | Spilled bytes |"
    yield "| --- " * 8 + "|"
    for product, (name, rows, columns) in PRODUCTS.items():
        for tokens in (1,) if product == "logits" else (1, 512):
            for target, caps in TARGETS.items():
                tuned: Any = matmul_self_test(dtypes.dtype(name), packed=True, routed=False)
                sources, choices = operands(caps, name, rows, columns), {target: tuned.variants}
                if (product, tokens, target) == ("gate and up", 512, "WebGPU"):
                    choices |= tuned.variants.candidates(caps, *sources)
                for label, variants in choices.items():
                    kernels = (
                        lang.build("mul_mat", caps, partial(each, *sources)) for each in variants(caps, *sources)
                    )
                    kernel = next(each for each in kernels if evaluate(each.tasks, [tokens]))
                    tasks, loaded = evaluate(kernel.tasks, [tokens]), loaded_bytes(kernel, [tokens])
                    each = [
                        f"{loaded[space] * tasks / (rows * columns * tokens):.3f}" for space in ("argument", "shared")
                    ]
                    cells = f"{product}, {name}", tokens, label, tasks, *each, registers(kernel)
                    yield f"| {' | '.join(map(str, cells))} |"


def token(name: str) -> str:
    """The layers are narrowed, which changes none of these counts, so that an emulator can run them."""
    device: Any = get_device(name)
    shape = SHAPES["small"]._replace(intermediate_size=256, num_hidden_layers=SHAPES["8b"].num_hidden_layers)
    gpu.SUBMISSION_SECONDS = math.inf  # or an emulator's slow pass would be cut into many submissions
    with load(random_model(shape, "q4_k_m"), name) as model:
        spent, host = [], []
        for first, count in enumerate((4, 4, 8)):  # the first warms up, and the other two differ by four tokens
            before = device.counts.copy()
            model.generate([first], max_tokens=count, seed=0, ignore_eos=True)
            spent.append(device.counts - before)
            host.append(model.last_pass().host_seconds)
    counts = [f"{(spent[2][key] - spent[1][key]) / 4:g} {key}" for key in ("launches", "submissions", "waits")]
    return f"A token on {name}, {device.info().hardware}: {', '.join(counts)}, {1e6 * min(host):,.0f} us on the host"


def main(devices: list[str]) -> None:
    print("Bytes are those that threads load, for each multiply-add. Registers are the CUDA compiler's, for sm_90.\n")
    for line in products():
        print(line, flush=True)
    for name in devices:
        try:
            print(f"\n{token(name)}", flush=True)
        except DeviceError as error:
            print(f"\nA token on {name} was not counted: {error}")
