"""Merges LoRA adapters into a model's matrices, for `convert`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ggjit import ops
from ggjit.errors import UnsupportedError, quoted
from ggjit.gguf import LazyTensors
from ggjit.ops import Tensor
from ggjit.weights.adapters import with_adapters
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.lora import Adapter, LoraPair, LoraSet
from ggjit.weights.mapping import OUTPUT, TABLE
from ggjit.weights.peft import PeftAdapter


def merged(file: ModelFile, given: Sequence[Adapter | PeftAdapter], requantized: bool) -> ModelFile:
    """The model with each adapter added at its scale. A matrix is computed when it is looked up.

    Rounding a sum to a coarse type would undo much of what was added. So unless the result is to be `requantized`, a
    quantized matrix that changes becomes q8_0.
    """
    adapters, tensors = with_adapters(file, given).adapters, file.tensors
    if any(".hadamard." in key for key in file.metadata):
        raise UnsupportedError("this model's matrices are stored rotated, so an adapter cannot be merged; use --lora")
    if tower := next((each for each in adapters if each.changes_tower), None):
        raise UnsupportedError(f"the adapter {quoted(tower.path)} changes the image encoder too; merge it with peft")
    loras = LoraSet(adapters, file.metadata["general.architecture"], tied=OUTPUT not in tensors)
    pairs: dict[str, list[LoraPair]] = defaultdict(list)
    norms = {}
    for name in tensors:
        if name.endswith(".weight") and len(shape := tensors[name].shape) > 1:
            pairs[name] = loras.take(name.removesuffix(".weight"), *shape)
        elif changes := loras.take_norm(name, tensors[name]):
            norms[name] = sum(adapters[number].scale * change for number, change in changes.items())
    sources = {name: name for name in tensors}
    if OUTPUT not in tensors and TABLE in tensors:
        pairs[OUTPUT] = loras.take_output(*tensors[TABLE].shape)
        if list(map(id, pairs[OUTPUT])) != list(map(id, pairs[TABLE])):  # the two are no longer one matrix
            sources[OUTPUT] = TABLE
    loras.check_all_taken(tensors)

    def tensor(name: str) -> Tensor:
        total = base = tensors[sources[name]]
        if name in norms:
            return (base.astype("f32") + np.asarray(norms[name], np.float32)).astype(base.dtype)
        for pair in pairs[name]:
            a, b = (ops.tensor(half, "f32") for half in (pair.a, pair.b))
            total = total.astype("f32") + (b * (pair.gain * adapters[pair.adapter].scale)) @ a
        return total if total is base or requantized else total.astype(base.dtype if base.dtype.block == 1 else "q8_0")

    return replace(file, tensors=LazyTensors({name: partial(tensor, name) for name in sources}))
