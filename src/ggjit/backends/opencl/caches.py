"""Configures pyopencl's and PoCL's own caches, so that they cannot fail or run code that another user wrote."""

import atexit
import contextlib
import functools
import importlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyopencl as cl


@functools.cache
def configure() -> None:
    _keep_pyopencl_off_disk()
    _give_pocl_a_private_cache()


def _keep_pyopencl_off_disk() -> None:
    """Its caches hold pickles, have no bound, and raise if they cannot be written."""
    cl._PYOPENCL_NO_CACHE = True  # PYOPENCL_NO_CACHE would come too late for a program that has imported it
    # It then writes a Python module for each kernel object, and never frees it. Equal ones can share a module.
    invoker: Any = importlib.import_module("pyopencl.invoker")
    if generate := getattr(invoker, "_generate_enqueue_and_set_args_module", None):
        shared = functools.cache(generate)

        def generate_once(*key: Any) -> Any:
            return (generate if any(isinstance(each, tuple | list) for each in key) else shared)(*key)

        invoker._generate_enqueue_and_set_args_module = generate_once


def _give_pocl_a_private_cache() -> None:
    """PoCL lists no device if it cannot write its cache, and without a home it shares one with all users."""
    if "POCL_CACHE_DIR" in os.environ or os.name != "posix":
        return
    home = os.environ.get("HOME")
    if base := os.environ.get("XDG_CACHE_HOME") or (home and os.path.join(home, ".cache")):
        nearest = Path(base, "pocl", "kcache").absolute()
        while not os.path.lexists(nearest):
            nearest = nearest.parent
        if os.path.isdir(nearest) and os.access(nearest, os.W_OK):
            return
    with contextlib.suppress(OSError):
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="ggjit-pocl-")
        maker = os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == maker else None)
