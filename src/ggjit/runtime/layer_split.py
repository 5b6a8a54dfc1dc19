"""Records which device holds each layer of a model."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ggjit.backends import Device, get_device


@dataclass(frozen=True)
class Split:
    """The token table goes with the first layer, and the output matrix with the last."""

    layers: tuple[Device | None, ...]  # None for one that another process holds
    cpu_moe: int = 0  # the experts of this many first layers stay on the CPU

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(filter(None, self.layers)))

    def experts(self, layer: int) -> Device | None:
        return get_device() if layer < self.cpu_moe and self.layers[layer] else self.layers[layer]

    def __str__(self) -> str:
        runs, first = [], 0
        for device, run in itertools.groupby(self.layers):
            count = len(list(run))
            runs += [f"{_layers(first, count)} on {device}"] if device else []
            first += count
        on_cpu = [number for number, device in enumerate(self.layers) if self.experts(number) is not device]
        return ", ".join(runs + [f"the experts of {_layers(n, len(on_cpu))} on {self.experts(n)}" for n in on_cpu[:1]])


def _layers(first: int, count: int) -> str:
    return f"layer {first}" if count == 1 else f"layers {first} to {first + count - 1}"
