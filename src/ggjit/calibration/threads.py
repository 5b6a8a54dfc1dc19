"""One thread count for both our kernels and NumPy's BLAS."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from ggjit.backends.cpu.runtime import default_threads
from ggjit.ops.core.threads import check_threads


@cache
def blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limited(threads: int | None) -> Iterator[None]:
    """None leaves each at its default."""
    check_threads(threads)
    token = default_threads.set(count := threads and int(threads))
    try:
        with blas().limit(limits=count):
            yield
    finally:
        default_threads.reset(token)
