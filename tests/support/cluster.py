"""A real Ray cluster of two nodes on loopback, with the settings of ggjit's private one, and a look into its stages."""

import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from ggjit.distributed import cluster


def add_node(nodes):
    # With no monitors, since each process costs a second.
    return nodes.add_node(num_cpus=2, no_monitor=True, include_log_monitor=False, **cluster.node_options())


@contextmanager
def two_nodes():
    # A folder of its own leaves a developer's cluster alone. Sockets need its path to be short.
    with tempfile.TemporaryDirectory(prefix="gg") as folder, pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_TMPDIR", folder)
        with cluster.private():
            import ray
            from ray.cluster_utils import Cluster

            nodes = Cluster(shutdown_at_exit=True)
            try:
                add_node(nodes), add_node(nodes)
                cluster.connect(nodes.address)
                yield nodes
            finally:
                ray.shutdown()
                nodes.shutdown()


def actors(model):
    return model._engine.get_executor()._group.actors


def inside(actor, function):
    """`function(stage)`, run in the stage's process."""
    import ray

    return ray.get(actor.__ray_call__.remote(function), timeout=60)


def stages(model):
    """Each one's process, node and peak memory."""

    def about(_):
        import ray

        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        return SimpleNamespace(pid=os.getpid(), node=ray.get_runtime_context().get_node_id(), peak=peak)

    return [inside(actor, about) for actor in actors(model)]


def kill(model, stage, how=signal.SIGKILL):
    os.kill(pid := stages(model)[stage].pid, how)
    return pid
