"""Chooses each layer's device, from the user's options and the memory that is free."""

from __future__ import annotations

import bisect
import gc
import itertools
import numbers
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ggjit.backends import Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, OutOfMemoryError, check_number
from ggjit.runtime import device_selection
from ggjit.runtime.executor import LocalExecutor, load_network
from ggjit.runtime.layer_split import Split
from ggjit.runtime.memory_estimate import MemoryEstimate, format_size
from ggjit.runtime.model_loader import layer_count, trained_context
from ggjit.runtime.network import Network
from ggjit.runtime.op_offload import COPIES
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import MAX_LAYERS

FITTED_TOKENS = 4096  # a GPU keeps room for this much cache if no context is given
RESERVE = 1 << 30  # of a GPU's memory, or a quarter if that is less: for temporaries, the driver and the desktop
SHRINK = 0.7  # after a GPU runs out of memory, the next try gives it this fraction as much

T = TypeVar("T")
Devices = str | Device | Sequence[str | Device]


@dataclass(frozen=True)
class LoadOptions:
    threads: int | None
    context: int | None
    repack: bool
    cache_type: DType


@dataclass(frozen=True)
class Placement:
    devices: tuple[Device, ...] = ()  # none for "auto"
    gpu_layers: int | None = None
    cpu_moe: int = 0
    shares: tuple[float, ...] | None = None

    @staticmethod
    def parse(
        device: Devices, gpu_layers: int | None = None, cpu_moe: int = 0, tensor_split: Sequence[float] | None = None
    ) -> Placement:
        """Checks `load`'s arguments and opens the devices, so that a misspelt name fails before a download."""
        given = device.split(",") if isinstance(device, str) else device
        listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        names = [each.strip().lower() if isinstance(each, str) else each for each in listed]
        if not names or ("auto" in names and len(names) > 1):
            raise ArgumentError(f'device must be "auto", a name or a list of names, not {device!r:.80}')
        devices = () if names == ["auto"] else tuple(map(get_device, names))
        if gpu_layers is not None:
            check_number("gpu_layers", gpu_layers, -1, whole=True)
        if not isinstance(cpu_moe, bool):
            check_number("cpu_moe", cpu_moe, 0, whole=True)
        layers = MAX_LAYERS if gpu_layers == -1 else gpu_layers and int(gpu_layers)
        return Placement(
            devices, layers, MAX_LAYERS if cpu_moe is True else int(cpu_moe), _shares(tensor_split, devices)
        )

    def load(self, file: ModelFile, loading: LoadOptions) -> LocalExecutor:
        return self.build(file, loading, lambda network: LocalExecutor(network, loading.threads))

    def build(
        self, file: ModelFile, loading: LoadOptions, use: Callable[[Network], T], layers: range | None = None
    ) -> T:
        """Loads all layers, or only `layers`, and returns `use(network)`. If memory runs out, tries the next split."""
        count = layer_count(file)
        splits = ((_padded(each, layers, count), why) for each, why in self.splits(file, loading, layers))
        split, warning = next(splits)
        while True:
            try:
                result = use(load_network(file, split, loading.repack, loading.context, loading.cache_type))
                break
            except OutOfMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # they hold what was loaded, which would count as not free
                gc.collect()
                if (smaller := next(splits, None)) is None:
                    raise
                split, warning = smaller
        if warning:
            warnings.warn(f"{warning}, so it has {split}", RuntimeWarning, stacklevel=_callers_level())
        return result

    def splits(self, file: ModelFile, loading: LoadOptions, own: range | None = None) -> Iterator[tuple[Split, str]]:
        """Yields the splits to try in order, each with a warning's text if it was cut down to fit."""
        cpu, devices = get_device(), self.devices or self._auto_devices()
        gpus = [each for each in devices if not each.maps_files]
        fitting = bool(gpus) and not self.devices and self.gpu_layers is None
        tokens = loading.context or (min(trained_context(file), FITTED_TOKENS) if fitting else 0)
        estimate = MemoryEstimate.of(file, tokens, loading.cache_type)
        estimate = estimate if own is None else estimate.of_stage(own)
        count, cpu_moe = len(estimate.layers), self.cpu_moe if any(estimate.experts) else 0
        if fitting:
            yield from _fit_to_gpus(estimate, gpus, cpu_moe, loading.repack)
            return
        shares = self.shares or _default_shares(estimate, devices)
        if self.gpu_layers is None or not gpus:
            layers = _spread(count, devices, shares)
        else:
            gpu_shares = [share for share, each in zip(shares, devices, strict=True) if each in gpus]
            offloaded = min(self.gpu_layers, count)
            on_gpus = _spread(offloaded, gpus, gpu_shares if any(gpu_shares) else [1] * len(gpu_shares))
            layers = (cpu,) * (count - offloaded) + on_gpus
        estimate.check(split := Split(layers, cpu_moe), loading.repack)
        yield split, ""

    def _auto_devices(self) -> tuple[Device, ...]:
        if self.gpu_layers == 0:
            return (get_device(),)
        found = device_selection.best_gpus(raced=self.gpu_layers is None)
        if self.gpu_layers and not found:  # scripts for llama.cpp pass -ngl 99 on any machine
            message = "layers were asked onto a GPU, but `ggjit devices` finds none, so the CPU is used"
            warnings.warn(message, stacklevel=_callers_level())
        return tuple(map(get_device, found)) or (get_device(),)


def _callers_level() -> int:
    """The `stacklevel` of the line that called ggjit. Models load at several depths, some through decorators."""
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe(1))
    ]
    return 1 + len(list(itertools.takewhile({"ggjit", "contextlib"}.__contains__, packages)))


def _padded(split: Split, own: range | None, count: int) -> Split:
    """Pads a stage's split with None for the layers of other stages."""
    if own is None:
        return split
    layers = (None,) * own.start + split.layers + (None,) * (count - own.stop)
    return Split(layers, split.cpu_moe and own.start + split.cpu_moe)


def _shares(given: Sequence[float] | None, devices: Sequence[Device]) -> tuple[float, ...] | None:
    if given is None:
        return None
    shares = tuple(given) if isinstance(given, list | tuple) else ()
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) < 1e30 for each in shares) or not any(shares):
        raise ArgumentError(f"tensor_split must be a list of shares, such as [3, 1], not {given!r:.60}")
    if len(shares) != len(devices):
        raise ArgumentError(f"tensor_split has {len(shares)} shares, but {len(devices)} devices were named")
    return shares


def _spread(count: int, devices: Sequence[Device], shares: Sequence[float]) -> tuple[Device, ...]:
    ends = [count * end / sum(shares) for end in itertools.accumulate(shares)]
    return tuple(devices[bisect.bisect_right(ends, number + 0.5)] for number in range(count))


def _default_shares(estimate: MemoryEstimate, devices: Sequence[Device]) -> list[float]:
    """Equal shares, except that what a device has no room for goes to the others."""
    if len(devices) == 1:
        return [1.0]
    left = float(sum(map(estimate.of_layer, range(len(estimate.layers)))))
    rooms, shares = [_usable_bytes(each) for each in devices], [0.0] * len(devices)
    for done, at in enumerate(sorted(range(len(devices)), key=rooms.__getitem__)):
        shares[at] = min(rooms[at], left / (len(devices) - done))
        left -= shares[at]
    return shares if any(shares) else [1.0] * len(devices)


def _usable_bytes(device: Device) -> float:
    free = device.free_bytes()
    return float("inf") if free is None else free - min(RESERVE, free // 4)


def _fit_to_gpus(
    estimate: MemoryEstimate, gpus: Sequence[Device], cpu_moe: int, repack: bool
) -> Iterator[tuple[Split, str]]:
    """Fills the GPUs. Experts move to the CPU before layers do, since a token reads only a few of them."""
    cpu, count, rooms = get_device(), len(estimate.layers), {each: _usable_bytes(each) for each in gpus}

    def filled(cpu_moe: int, kept: float = 0) -> Split:
        """Gives layers to each GPU in turn, starting from the last layer. The last GPU keeps `kept` bytes free."""
        layers = [cpu] * count
        at = count - 1
        for gpu in gpus:
            room = rooms[gpu] - kept * (gpu is gpus[-1])
            while at >= 0:
                table = estimate.table if at == 0 and not ((estimate.tied and layers[-1] is gpu) or count == 1) else 0
                if (room := room - estimate.of_layer(at) - table + estimate.experts[at] * (at < cpu_moe)) < 0:
                    break
                layers[at], at = gpu, at - 1
        return Split(tuple(layers), cpu_moe)

    total = sum(map(sum, estimate.on_devices(Split((gpus[0],) * count)).values()))
    # Op offload needs room for a layer's largest matrix, at most two thirds of it. Half of the reserve serves for that.
    offload = max(0, COPIES * 2 / 3 * max(estimate.layers + estimate.experts) - RESERVE / 2)
    while True:
        choices = range(min(cpu_moe, count), count + 1) if any(estimate.experts) else [0]
        split = filled(choices[0])
        if cpu in split.layers or split.cpu_moe:
            tried = [filled(each, offload * gpus[-1].takes_offload) for each in choices]
            split = next((each for each in tried if cpu not in each.layers), tried[-1])
        estimate.check(split, repack)
        cut = cpu in split.layers or split.cpu_moe > cpu_moe
        names = " and ".join(map(str, gpus))
        yield split, f"the model needs {format_size(total)}, more than is free on {names}" if cut else ""
        if split.devices == [cpu]:
            return
        taken = estimate.on_devices(split)
        rooms = {each: SHRINK * sum(taken.get(each, ())) for each in gpus}
