"""Joining a Ray cluster, or starting a private one that contacts no other address. Ray is imported only when needed."""

import functools
import importlib
import ipaddress
import logging
import os
import re
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from ggjit.errors import ArgumentError, DeviceError, UnsupportedError

CONNECT_SECONDS = 10

_connecting = threading.Lock()


def require(module: str = "ray") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        lack = "Ray" if find_spec("ray") is None else f"{module} ({str(error).partition('. ')[0]:.100})"
        raise UnsupportedError(f'this needs {lack}; run `pip install ".[ray]"` in ggjit\'s folder') from None


def node_options() -> dict[str, Any]:
    """For a node that is started within `private`. Told of no TPUs, Ray does not ask Google's metadata about them."""
    return {"include_dashboard": False, "resources": {"TPU": 0}}


@contextmanager
def private() -> Iterator[None]:
    """Nodes that are started within this listen on loopback alone, ask for a token, and report to nobody.

    Ray has no option for some of that. If the names that are patched here go, this fails before anything starts.
    """
    require()
    from ray._private.authentication_test_utils import reset_auth_token_state

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # for good, since Ray Data looks at it for each job
    # Without a token, any user of this machine could run code as the one who started the cluster.
    settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    settings["RAY_enable_worker_prestart"] = "0"  # or each core would get an idle Python process
    node = require("ray._private.node").Node
    # Even with the dashboard and usage reports off, this process would probe three clouds' metadata addresses.
    with _on_loopback(), _environment(settings), _patched(node, "start_api_server", lambda *_, **__: None):
        reset_auth_token_state()
        yield


def confine_replica() -> None:
    """Keeps a Ray Serve replica's port on loopback if its node is. Ray would open it on every interface."""
    if ipaddress.ip_address(own := require().util.get_node_ip_address()).is_loopback:
        replica, place = require("ray.serve._private.replica"), f"[{own}]:0" if ":" in own else f"{own}:0"
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: listen(server, place)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keeps Ray on loopback. Otherwise it takes the address that routes to a public DNS server, and listens on all."""
    constants = require("ray._private.ray_constants")
    with _environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}), _patched(constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def _patched(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)  # raises if Ray has dropped the name
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


def connect(address: str | None = None) -> None:
    """Uses the cluster that this process has joined, or joins `address` or RAY_ADDRESS, or starts a private one."""
    ray = require()
    with _connecting, ExitStack() as stack:
        if ray.is_initialized():
            joined = ray.get_runtime_context().gcs_address
            if address not in (None, "auto", joined) and _host_and_port(address)[1] != _host_and_port(joined)[1]:
                raise ArgumentError(f"this process has joined the Ray cluster at {joined}, so it cannot use {address}")
            return
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and (own := signal.getsignal(signal.SIGTERM)) is not None:
            stack.callback(signal.signal, signal.SIGTERM, own)  # Ray puts its own in its place
        address, options = address or os.environ.get("RAY_ADDRESS") or "local", {}
        if address == "local":
            stack.enter_context(private())
            options = node_options()
        elif address != "auto" and _reach(address).is_loopback:
            stack.enter_context(_on_loopback())
        _keep_off_stdout()
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            ray.shutdown()
            what = "start Ray" if address == "local" else f"join the Ray cluster at {address}"
            raise DeviceError(f"cannot {what}: {str(error).strip():.300}") from error


@functools.cache
def _keep_off_stdout() -> None:
    """Ray would print its notice of a stage's death there, in the middle of an answer."""
    worker = require("ray._private.worker")
    show = worker.print_to_stdstream
    worker.print_to_stdstream = lambda data, ignore_prefix: show({**data, "is_err": True}, ignore_prefix)


def _host_and_port(address: str) -> tuple[str, int]:
    found = isinstance(address, str) and re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not found or int(found[3]) > 65535:
        raise ArgumentError(f'a Ray address is "auto" or the head\'s HOST:PORT, such as head:6379, not {address!r:.80}')
    return found[1] or found[2], int(found[3])


def _reach(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Connects once, to fail quickly where Ray would retry for minutes. Returns the peer's address."""
    place = _host_and_port(address)
    try:
        with socket.create_connection(place, CONNECT_SECONDS) as connection:
            return ipaddress.ip_address(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DeviceError(f"no Ray cluster answers at {address}: {cause}; `ray start --head` starts one") from None
