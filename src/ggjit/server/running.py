"""Runs the app on uvicorn: binding the socket, and shutting down."""

import os
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from ggjit.errors import ArgumentError

GRACE_SECONDS = 3  # for clients to take their last bytes at a shutdown
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, or one could reuse it just as it is closed


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds the address, and refuses connections until a server listens on it."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # for a restart; on Windows it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {cause}; --host and --port choose") from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Says when it listens, and ends the requests in progress when told to stop, where uvicorn would wait for them."""

    def __init__(self, app: FastAPI, on_ready: Callable[[], object]) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            http="h11",  # httptools, which uvicorn prefers if it is installed, puts no limit on headers
            ws="none",
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self._service, self._on_ready = app.state.service, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stop()
        await super().shutdown(sockets)
