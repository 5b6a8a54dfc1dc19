"""A batch and random LoRA pairs for the tiny models, and what peft made of them (tests/reference/finetuning.py)."""

import functools
import json
import re
import zlib

import numpy as np

from ggjit.backends import get_device
from ggjit.runtime.executor import load_network
from ggjit.training.backprop import Backprop
from ggjit.training.examples import Sample
from ggjit.weights.adapters import read_adapters, with_adapters
from support import adapters, tiny

RANK, GAIN = 4, 1.5
STORED = tiny.REFERENCE / "finetuning.npz"
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}


def samples(longest=70):
    """Longer than the tiny models' windows, and of lengths that fill no vector."""
    cuts = (tiny.IDS[:longest], tiny.IDS[70:72], tiny.IDS[41:][: min(longest, 38)])
    return [
        Sample(np.array(ids, np.int32), (np.arange(len(ids)) % 7 > 0) & (np.arange(len(ids)) % 9 < 6)) for ids in cuts
    ]


def random_halves(shapes, seed):
    """Seed 0 gives the parameters, and 1 a direction along which gradients are compared."""
    return {
        name: np.random.RandomState(zlib.crc32(name.encode()) + seed).normal(0, 0.08, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def in_gguf(file, folder, halves):
    """peft's halves under GGUF's names and in its order of rows, each with the rank first."""
    pairs = with_adapters(file, read_adapters(adapters.write_peft(folder, CONFIG, {}, halves))).adapters[0].pairs
    return {f"{name}.lora_{n}": x for name, pair in pairs.items() for n, x in (("a", pair.a), ("b", pair.b.T))}


def slopes(gradients, direction):
    """(layers, 2, rank): the products of gradient and direction, for each half. Rows' order does not change them."""
    found = {}
    for name, gradient in gradients.items():
        key = int(re.search(r"\.(\d+)\.", name)[1]), "lora_b" in name.lower()
        products = gradient.astype(np.float64) * direction[name]
        found[key] = found.get(key, 0) + products.sum(0 if "lora_B" in name else 1)
    return np.array([found[key] for key in sorted(found)]).reshape(-1, 2, RANK)


def ours(file, halves, batch, device="cpu", most_tokens=128):
    """The mean loss, and each half's gradient."""
    network = load_network(file, get_device(device), True, max(len(each.ids) for each in batch))
    backprop = Backprop(network, lambda name: f"{name}.weight.lora_a" in halves, RANK, GAIN, most_tokens, threads=1)
    backprop.load(np.concatenate([halves[each.name].ravel() for each in backprop.halves]))
    gradient, count = np.zeros(backprop.size, np.float32), sum(each.labelled[1:].sum() for each in batch)
    loss = backprop(batch, gradient) / count
    return loss, {each.name: gradient[each.place].reshape(each.shape) / count for each in backprop.halves}


@functools.cache
def references():
    """By variant: the "shapes" of peft's halves, the "longest" sample, the "loss" and the "slopes"."""
    with np.load(STORED) as stored:
        return json.loads(stored["json"].tobytes())
