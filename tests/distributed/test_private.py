"""The cluster that ggjit starts when it is given none, and life without Ray."""

import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest

import ggjit as gg
from ggjit.distributed import cluster

pytestmark = pytest.mark.xdist_group("ray")

EVERYTHING = """
import sys, ggjit as gg
model = gg.load(sys.argv[1], device="cpu", stages=1)
model.generate([1], 2)
import ray
from ray import serve
rows, pool = ray.data.from_items([{"prompt": "Hello"}]), ray.data.ActorPoolStrategy(size=1)
rows.map_batches(gg.BatchWorker, fn_constructor_args=sys.argv[1:], batch_size=1, compute=pool, num_cpus=0.1).take_all()
serve.run(gg.serve_app(sys.argv[1], ray_actor_options={"num_cpus": 0.1}))
ray.shutdown()
try:
    model.generate([1], 2)
except gg.DeviceError as error:
    print(error, ray.is_initialized())
"""
WITHOUT_RAY = """
import sys
sys.modules["ray"] = None
from ggjit import *
for call in (lambda: load("absent.gguf", stages=2), lambda: serve_app("absent.gguf")):
    try:
        call()
    except UnsupportedError as error:
        print(error)
"""


@pytest.mark.exhaustive
@pytest.mark.slow
def test_nothing_is_aimed_at_another_address_or_listens_to_one(llama, tmp_path):
    """In a network that has only loopback, so that nothing could leave even if this failed."""
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    traced = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmmsg",
        "-s0",
        "-o",
        tmp_path / "calls",
    ]
    if not shutil.which("unshare") or subprocess.run([*alone, *traced, "true"], capture_output=True).returncode:
        pytest.skip("this needs strace, ip, and the right to make a network namespace")
    with tempfile.TemporaryDirectory(prefix="gg") as folder:
        plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        command = [*alone, *traced, sys.executable, "-c", EVERYTHING, llama]
        done = subprocess.run(command, env=plain | {"RAY_TMPDIR": folder}, capture_output=True, text=True, timeout=600)
    assert done.stdout.endswith("load the model again False\n"), done.stderr
    places = re.findall(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text())
    assert len(places) > 20
    addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for _, address in places}
    assert [each for each in addresses if not each.is_loopback] == []
    assert not {port for port, _ in places} & {"53", "9090"}  # a resolver, or Prometheus


def test_without_ray_the_error_names_the_extra():
    done = subprocess.run([sys.executable, "-c", WITHOUT_RAY], capture_output=True, text=True, check=True)
    assert done.stdout.count('needs Ray; run `pip install ".[ray]"`') == 2


def test_an_address_where_nothing_listens_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{held.getsockname()[1]}")
        with pytest.raises(gg.DeviceError, match=f"no Ray cluster answers at {address}"):
            cluster.connect()
