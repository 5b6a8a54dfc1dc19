"""The threads on which the server does what would block its event loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ggjit.system import machine, process

T = TypeVar("T")


class DaemonExecutor(Executor):
    """Runs one call at a time. Unlike a `ThreadPoolExecutor`, it does not make the process's exit wait for one."""

    def __init__(self, name: str, task: str) -> None:
        self._turn, self._name, self._task = threading.Lock(), name, task

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()

        def run() -> None:
            with self._turn:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function(*args, **kwargs))
                    except Exception as error:
                        future.set_exception(error)

        if not process.start_thread(threading.Thread(target=run, name=self._name, daemon=True)):
            raise process.no_memory(self._task)
        return future


def started_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """A pool would start its threads under load, when there may be no memory for them."""
    machine.limit_arenas()
    pool, started = ThreadPoolExecutor(threads, name), threading.Event()
    try:
        for _ in range(threads):
            pool.submit(started.wait)
    except RuntimeError:
        raise process.no_memory("start the server's threads") from None
    finally:
        started.set()
    return pool
