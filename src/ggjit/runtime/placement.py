"""From what a user asks for, and the memory that is free, to the device of each layer."""

from __future__ import annotations

import bisect
import itertools
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ggjit.backends import Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, OutOfMemoryError, check_number
from ggjit.runtime import device_selection
from ggjit.runtime.executor import LocalExecutor, load_network
from ggjit.runtime.layer_split import Split
from ggjit.runtime.memory_estimate import MemoryEstimate, size
from ggjit.runtime.model_loader import layer_count, trained_context
from ggjit.runtime.network import Network
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import MAX_LAYERS

FITTED_TOKENS = 4096  # of cache that a GPU keeps room for, where no context is given
RESERVE = 1 << 30  # of a GPU's memory, or a quarter if that is less: for temporaries, the driver and the desktop
RETREAT = 0.7  # the share that is tried next, of what a GPU turned out not to have room for

T = TypeVar("T")
Devices = str | Device | Sequence[str | Device]


@dataclass(frozen=True)
class Loading:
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
        """From `load`'s arguments. It opens the devices, since a misspelt one should not cost a download."""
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

    def load(self, file: ModelFile, loading: Loading) -> LocalExecutor:
        return self.build(file, loading, lambda network: LocalExecutor(network, loading.threads))

    def build(self, file: ModelFile, loading: Loading, use: Callable[[Network], T], layers: range | None = None) -> T:
        """Loads all layers, or a stage's. What will not fit is refused before anything is loaded."""
        count = layer_count(file)
        splits = ((_among(each, layers, count), why) for each, why in self.splits(file, loading, layers))
        split, fitted = next(splits)
        while True:
            try:
                result = use(load_network(file, split, loading.repack, loading.context, loading.cache_type))
                break
            except OutOfMemoryError:
                if (smaller := next(splits, None)) is None:
                    raise
                split, fitted = smaller
        if fitted:
            warnings.warn(f"{fitted}, so it has {split}", RuntimeWarning, stacklevel=5)
        return result

    def splits(self, file: ModelFile, loading: Loading, own: range | None = None) -> Iterator[tuple[Split, str]]:
        """The split to try, with the reason if it was cut to fit. Further ones are for a GPU that then has no room."""
        cpu, devices = get_device(), self.devices or self._chosen()
        gpus = [each for each in devices if not each.maps_files]
        fitting = bool(gpus) and not self.devices and self.gpu_layers is None
        tokens = loading.context or (min(trained_context(file), FITTED_TOKENS) if fitting else 0)
        needs = MemoryEstimate.of(file, tokens, loading.cache_type)
        needs = needs if own is None else _of_stage(needs, own)
        count, cpu_moe = len(needs.layers), self.cpu_moe if any(needs.experts) else 0
        if fitting:
            yield from _fitted(needs, gpus, cpu_moe, loading.repack)
            return
        shares = self.shares or _even_or_by_room(needs, devices)
        if self.gpu_layers is None or not gpus:
            layers = _spread(count, devices, shares)
        else:
            theirs = [share for share, each in zip(shares, devices, strict=True) if each in gpus]
            there = min(self.gpu_layers, count)
            layers = (cpu,) * (count - there) + _spread(there, gpus, theirs if any(theirs) else [1] * len(theirs))
        needs.check(split := Split(layers, cpu_moe), loading.repack)
        yield split, ""

    def _chosen(self) -> tuple[Device, ...]:
        if self.gpu_layers == 0:
            return (get_device(),)
        found = device_selection.best_gpus(raced=self.gpu_layers is None)
        if self.gpu_layers and not found:  # scripts for llama.cpp pass -ngl 99 on any machine
            warnings.warn(
                "layers were asked onto a GPU, but `ggjit devices` finds none, so the CPU is used", stacklevel=8
            )
        return tuple(map(get_device, found)) or (get_device(),)


def _of_stage(needs: MemoryEstimate, own: range) -> MemoryEstimate:
    """As if those layers were a whole model."""
    first, last, part = own.start == 0, own.stop == len(needs.layers), slice(own.start, own.stop)
    needs = replace(needs, layers=needs.layers[part], experts=needs.experts[part], caches=needs.caches[part])
    return replace(needs, table=needs.table * first, output=needs.output * last, tied=needs.tied and first and last)


def _among(split: Split, own: range | None, count: int) -> Split:
    """A stage's split, among the layers of other stages."""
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


def _even_or_by_room(needs: MemoryEstimate, devices: Sequence[Device]) -> list[float]:
    """Even, except that what a device has no room for goes to the others."""
    if len(devices) == 1:
        return [1.0]
    left = float(sum(map(needs.of_layer, range(len(needs.layers)))))
    rooms, shares = [_room(each) for each in devices], [0.0] * len(devices)
    for done, at in enumerate(sorted(range(len(devices)), key=rooms.__getitem__)):
        shares[at] = min(rooms[at], left / (len(devices) - done))
        left -= shares[at]
    return shares if any(shares) else [1.0] * len(devices)


def _room(device: Device) -> float:
    free = device.free_bytes()
    return float("inf") if free is None else free - min(RESERVE, free // 4)


def _fitted(needs: MemoryEstimate, gpus: Sequence[Device], cpu_moe: int, repack: bool) -> Iterator[tuple[Split, str]]:
    """As much as the GPUs hold. Experts go to the CPU before layers do, since a token reads only a few of them."""
    cpu, count, rooms = get_device(), len(needs.layers), {each: _room(each) for each in gpus}

    def filled(cpu_moe: int) -> Split:
        """From the last layer back, each GPU in turn."""
        layers = [cpu] * count
        at = count - 1
        for gpu in gpus:
            room = rooms[gpu]
            while at >= 0:
                table = needs.table if at == 0 and not ((needs.tied and layers[-1] is gpu) or count == 1) else 0
                if (room := room - needs.of_layer(at) - table + needs.experts[at] * (at < cpu_moe)) < 0:
                    break
                layers[at], at = gpu, at - 1
        return Split(tuple(layers), cpu_moe)

    whole = sum(map(sum, needs.on_devices(Split((gpus[0],) * count)).values()))
    while True:
        apart = range(min(cpu_moe, count), count + 1) if any(needs.experts) else [0]
        split = next((each for each in map(filled, apart) if cpu not in each.layers), None) or filled(apart[-1])
        needs.check(split, repack)
        cut = cpu in split.layers or split.cpu_moe > cpu_moe
        names = " and ".join(map(str, gpus))
        yield split, f"the model needs {size(whole)}, more than is free on {names}" if cut else ""
        if split.devices == [cpu]:
            return
        taken = needs.on_devices(split)
        rooms = {each: RETREAT * sum(taken.get(each, ())) for each in gpus}
