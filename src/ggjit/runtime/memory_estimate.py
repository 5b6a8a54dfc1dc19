"""Estimates the memory that a model will take on each device, before any of it is loaded."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace

from ggjit.backends import Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import OutOfMemoryError
from ggjit.runtime.executor import dry_run
from ggjit.runtime.layer_split import Split
from ggjit.runtime.model_loader import layer_count
from ggjit.runtime.network import Network
from ggjit.system import machine
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import OUTPUT, PER_LAYER_TABLE, TABLE


@dataclass(frozen=True)
class MemoryEstimate:
    """Sizes in bytes. Temporary buffers are not counted."""

    layers: list[int]  # without their experts
    experts: list[int]
    caches: list[int]  # of each layer, for one sequence of `tokens`
    tokens: int
    table: int
    output: int
    tied: bool
    converted: bool = False  # the token table is converted on load, so even a CPU cannot read it from the file
    on_cpu: int = 0  # the table of per-layer inputs, if it is converted on load

    @staticmethod
    def of(file: ModelFile, tokens: int, cache_type: DType, network: Network | None = None) -> MemoryEstimate:
        """`network` is the result of `dry_run`, if the caller has it already."""
        count = layer_count(file)
        layers, experts, caches, others = [0] * count, [0] * count, [0] * count, dict[str, int]()
        for name, tensor in file.tensors.items():
            nbytes, number = tensor.dtype.nbytes(tensor.size), _layer_of(name)
            if number is None:
                others[name] = nbytes
            elif number < count:
                (experts if "_exps." in name else layers)[number] += nbytes
        if tokens:  # only the architecture knows what its layers cache
            for state in (network or dry_run(file, tokens, cache_type)).declared:
                caches[_layer_of(state.layer) or 0] += state.nbytes_for(tokens)
        table = others.get(TABLE, 0)
        made = {name: others[name] for name in others if file.tensors[name]._ref.node.op is not None}
        ends = table, others.get(OUTPUT, table), OUTPUT not in others
        return MemoryEstimate(layers, experts, caches, tokens, *ends, TABLE in made, made.get(PER_LAYER_TABLE, 0))

    def of_layer(self, number: int) -> int:
        """A layer's bytes with its cache and experts, and with the output matrix if it is the last."""
        end = self.output if number == len(self.layers) - 1 else 0
        return self.layers[number] + self.experts[number] + self.caches[number] + end

    def on_devices(self, split: Split, repack: bool = True) -> dict[Device, tuple[int, int]]:
        """Each device's bytes of weights and of cache. Weights that a CPU reads from the mapped file count as 0."""
        weights, caches = Counter[Device | None](), Counter[Device | None]()
        for number, device in enumerate(split.layers):
            weights[device] += self.layers[number]
            weights[split.experts(number)] += self.experts[number]
            caches[device] += self.caches[number]
        first, last = split.layers[0], split.layers[-1]
        weights[last] += self.output
        if first and (self.converted or not first.maps_files) and not (self.tied and first is last):
            weights[first] += self.table
        if self.on_cpu:
            weights[get_device()] += self.on_cpu
        return {each: (weights[each] if repack or not each.maps_files else 0, caches[each]) for each in weights if each}

    def of_stage(self, own: range) -> MemoryEstimate:
        """The estimate for some of the layers, as if they were a whole model."""
        first, last, part = own.start == 0, own.stop == len(self.layers), slice(own.start, own.stop)
        sliced = replace(self, layers=self.layers[part], experts=self.experts[part], caches=self.caches[part])
        sliced = replace(sliced, table=self.table * first, on_cpu=self.on_cpu * first)
        return replace(sliced, output=self.output * last, tied=self.tied and first and last)

    def check(self, split: Split, repack: bool) -> None:
        """Raises unless each device's part fits it, and the parts in the host's memory fit there together."""
        parts = self.on_devices(split, repack)
        pools = [([device], device.free_bytes()) for device in parts]
        if len(unified := [device for device in parts if device.info().kind != "discrete"]) > 1:
            pools.append((unified, machine.free_memory()))
        for devices, free in pools:
            weights, cache = map(sum, zip(*(parts[each] for each in devices), strict=True))
            if free is None or weights + cache <= free:
                continue
            device = " and ".join(map(str, devices)) + ", which share their memory" * (len(devices) > 1)
            if weights <= free:
                raise OutOfMemoryError(
                    f"a context of {self.tokens:,} tokens needs {format_size(cache)} on {device}, "
                    f"beside {format_size(weights)} of weights, and {format_size(free)} are free; "
                    "ask for a shorter one, or for none to let it grow as it fills"
                )
            remedy = (
                "run it from the file with --no-repack or repack=False"
                if any(each.maps_files for each in devices) and repack
                else "put fewer layers there with -ngl or gpu_layers="
            )
            raise OutOfMemoryError(
                f"the model's weights need {format_size(weights)} on {device}, and {format_size(free)} are free; "
                f"use a smaller type, or {remedy}"
            )


def format_size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


def _layer_of(name: str) -> int | None:
    if name.startswith("enc."):  # an audio encoder is on the first layer's device
        return 0
    found = re.match(r"blk\.([0-9]{1,9})\b", name)
    return int(found[1]) if found else None
