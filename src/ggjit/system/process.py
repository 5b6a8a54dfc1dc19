"""Locks, threads and LLVM calls that stay safe across `fork`, the interpreter's exit and a lack of memory."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from ggjit.errors import DeviceError, Error, OutOfMemoryError
from ggjit.system import machine

THREAD_BYTES = 16 << 20  # for a stack and first frames: `Thread.start` waits for ever if only the stack fits
LARGE_STACK_BYTES = 12 << 20

T = TypeVar("T")


class Forkable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, whose only thread is the one that forked."""


_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_fork_listeners: weakref.WeakSet[Forkable] = weakref.WeakSet()
_exiting: int | None = None  # the thread that is ending the interpreter


def lock() -> threading.Lock:
    """A lock that is reset in a forked child. What it guards must stay valid if interrupted, as it must for Ctrl-C."""
    _locks.add(made := threading.Lock())
    return made


def rlock() -> threading.RLock:
    """A reentrant `lock`."""
    _locks.add(made := threading.RLock())
    return made


def notify_after_fork(owner: Forkable) -> None:
    _fork_listeners.add(owner)


def forked_error(device: object) -> DeviceError:
    return DeviceError(
        f"{device} cannot be used in a process that was forked after its driver was loaded; "
        "use the CPU here, or start processes with multiprocessing's spawn method"
    )


def start_thread(thread: threading.Thread) -> bool:
    """Starts a thread. Returns False if the system has no memory for it, or allows no more threads."""
    try:
        machine.limit_arenas()
        if machine.can_map(THREAD_BYTES):
            thread.start()
            return True
    except (RuntimeError, MemoryError):
        pass
    return False


_stack_size_lock = lock()


def on_large_stack(work: Callable[[], T]) -> T:
    """Runs `work` on a new thread with a large stack, or on this thread if none can be started."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="ggjit-compiler", daemon=True)
    with _stack_size_lock:  # the stack size is a setting of the whole process
        usual = threading.stack_size(LARGE_STACK_BYTES)
        try:
            started = start_thread(thread)
        finally:
            threading.stack_size(usual)
    if not started:
        return work()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def never_free(thing: object) -> None:
    """Leaks a reference, so that an object survives even the exit, when the interpreter clears every module."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def stop_if_exiting() -> None:
    """Ends a daemon thread, silently, before it enters a library whose globals are about to be destroyed."""
    if _exiting is not None and _exiting != threading.get_ident():
        raise SystemExit


def begin_exit() -> None:
    """Makes `stop_if_exiting` stop other threads. An exit handler calls it, then waits for those in its library."""
    global _exiting
    _exiting = threading.get_ident()


@contextmanager
def needing_memory(task: str) -> Iterator[None]:
    """Turns the bare MemoryError of Python or NumPy into an OutOfMemoryError that names the task."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, Error):
            raise
        raise no_memory(task) from None


def no_memory(task: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"there is too little memory to {task}; free some, or raise this process's limit")


_llvm_lock = threading.RLock()


@contextmanager
def in_compiler() -> Iterator[None]:
    """Wraps calls to LLVM, so that a fork or the exit waits for them. No other lock may be taken inside."""
    with _llvm_lock:
        stop_if_exiting()
        yield


@atexit.register
def _leave_compiler() -> None:
    begin_exit()
    with _llvm_lock:
        pass


def _after_fork() -> None:
    _llvm_lock.release()
    for each in [*_locks, *_property_locks()]:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # as the standard library does with its own
    for owner in list(_fork_listeners):
        owner.after_fork()


def _property_locks() -> Iterator[Any]:
    """Before Python 3.12, each `cached_property` has one lock for all instances."""
    modules = [module for name, module in sys.modules.items() if name.startswith("ggjit.") and module]
    for owner in (each for module in modules for each in vars(module).values() if isinstance(each, type)):
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property) and hasattr(member, "lock"):
                yield member.lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_after_fork)
