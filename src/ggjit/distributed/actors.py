"""A pipeline's Ray actors: placing them, waiting for them with timeouts, and restarting them."""

from __future__ import annotations

import threading
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ggjit.distributed import cluster
from ggjit.distributed.stage_actor import StageActor, StageInfo, StageSpec, Variant
from ggjit.errors import ArgumentError, DeviceError, Error
from ggjit.graph import Shape
from ggjit.runtime.executor import CacheLostError

START_SECONDS = 120.0  # for Ray to find nodes for the stages, and to start their processes
PASS_SECONDS = 600.0  # passes are cut to take half a second, so a stage that needs this long is stuck
POLL_SECONDS = 1.0
LOADS = 3  # attempts to load, if a stage dies in each
CPU_CLAIM = 0.01  # enough for Ray to place a stage, while an idle model keeps no other from the cores

Ref = Any  # Ray's, for the result of a call


class StageActors:
    def __init__(self, spec: StageSpec, layers: Sequence[range], wants_gpus: bool) -> None:
        self._ray = ray = cluster.require()
        self._spec, self._layers, self._lock = spec, layers, threading.Lock()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus = gpus_per_stage(nodes, len(layers), ray.available_resources().get("GPU", 0)) if wants_gpus else 0
        self._group = ray.util.placement_group([{"CPU": CPU_CLAIM, "GPU": gpus}] * len(layers), "SPREAD")
        self.actors: list[Any] = []
        self._cluster = ray.get_runtime_context().get_node_id()
        self.close = weakref.finalize(self, _kill_actors, ray, self._cluster, self._group, self.actors)
        actor = ray.remote(num_cpus=CPU_CLAIM, num_gpus=gpus, max_restarts=-1, enable_task_events=False)(StageActor)
        for number in range(len(layers)):
            place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, number)
            self.actors.append(actor.options(scheduling_strategy=place).remote())
        self.hosts: list[str] = []
        self.loaded: list[StageInfo] = []

    def check_open(self) -> None:
        if not self.close.alive:
            raise ArgumentError("the model is closed")
        if not _joined(self._ray, self._cluster):  # a call would have Ray start a cluster of its own
            raise DeviceError("Ray was shut down, and the model's stages with it; load the model again")

    def restore(self, variant: Variant, serial: int) -> Mapping[str, Shape]:
        """Makes sure that every stage is loaded, traced and empty. Returns the shapes of the last stage's outputs."""
        with self._lock:
            for _ in range(LOADS):
                try:
                    self._load()
                    shapes: Ref = {}
                    for actor in self.actors:
                        shapes = actor.reset.remote(variant, serial, shapes)
                    results: Mapping[str, Shape] = self.gather([shapes])[0]
                except CacheLostError as error:
                    last = error
                else:
                    return results
        raise DeviceError(f"the stages were lost {LOADS} times while they loaded, perhaps for lack of memory: {last}")

    def gather_in_time(self, refs: list[Ref]) -> list[Any]:
        """`gather`, for calls that take no longer than a forward pass may."""
        return self.gather(refs, PASS_SECONDS)

    def gather(self, refs: list[Ref], seconds: float = float("inf")) -> list[Any]:
        """The results. It raises a stage's own error as it is, and `CacheLostError` if a stage is gone."""
        ray, deadline = self._ray, time.monotonic() + seconds
        while True:
            self.check_open()
            try:
                results: list[Any] = ray.get(refs, timeout=min(POLL_SECONDS, seconds))
                break
            except ray.exceptions.GetTimeoutError:
                self.check_open()
            except ray.exceptions.RayError as error:
                self.check_open()
                raise self._explained(error) from error
            # A call to an actor whose node has gone would wait for as long as there is no other.
            if ray.util.placement_group_table(self._group)["state"] != "CREATED":
                raise CacheLostError("the node of a stage left the cluster, and so the model lost its cache; try again")
            if time.monotonic() > deadline:
                for actor in self.actors:
                    ray.kill(actor, no_restart=False)
                raise CacheLostError(
                    f"a stage did not answer in {seconds:g} s, so the stages were restarted; try again"
                )
        if errors := [each for each in results if isinstance(each, Error)]:
            raise errors[0]
        return results

    def _explained(self, error: Any) -> Error:
        while isinstance(error, self._ray.exceptions.RayTaskError):  # once for each stage that handed it on
            error = error.cause
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        if isinstance(error, self._ray.exceptions.RayError):
            return CacheLostError(f"a stage was lost, and the model's cache with it; try again ({cause})")
        return DeviceError(f"a stage failed with {cause}")

    def _load(self) -> None:
        self.hosts = hosts = self._started()
        stages = zip(self.actors, self._layers, hosts, strict=True)
        self.loaded = self.gather([each.load.remote(self._spec, own, hosts.count(host)) for each, own, host in stages])
        for message in dict.fromkeys(message for each in self.loaded for message in each.warnings):
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _started(self) -> list[str]:
        """The stages' hosts, once each has a process."""
        ray, deadline, cause = self._ray, time.monotonic() + START_SECONDS, "no node has room for one"
        asked: list[Ref] = []
        while time.monotonic() < deadline:
            self.check_open()
            asked = asked or [actor.host.remote() for actor in self.actors]
            try:
                return list(ray.get(asked, timeout=POLL_SECONDS))
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.ActorUnavailableError:  # it is being restarted
                asked = []
                time.sleep(POLL_SECONDS / 10)
            except ray.exceptions.RayError as error:
                self.check_open()
                cause = f"{str(error).strip().splitlines()[-1]:.200}"
                raise DeviceError(f"a stage cannot start: {cause}; every node needs the same ggjit and Ray") from error
        raise DeviceError(f"Ray did not start the stages in {START_SECONDS:g} s, as when {cause}; see `ray status`")


def gpus_per_stage(nodes: Sequence[Mapping[str, float]], stages: int, free: float) -> int:
    """Whole GPUs that each stage can have to itself. With 0, a stage sees all of its node's."""
    counts = sorted((int(node.get("GPU", 0)) for node in nodes), reverse=True)[:stages]
    return min(counts[-1] // -(-stages // len(counts)), int(free) // stages) if counts else 0


def _joined(ray: Any, node: str) -> bool:
    return bool(ray.is_initialized() and ray.get_runtime_context().get_node_id() == node)


def _kill_actors(ray: Any, node: str, group: Any, actors: list[Any]) -> None:
    if _joined(ray, node):
        for actor in actors:
            ray.kill(actor)
        ray.util.remove_placement_group(group)
