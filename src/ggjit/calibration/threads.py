"""One thread count for both our kernels and NumPy's BLAS."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from ggjit.backends.cpu.runtime import default_threads
from ggjit.errors import check_number
from ggjit.model import MAX_THREADS


@contextmanager
def limited(threads: int | None) -> Iterator[None]:
    """None leaves each at its default."""
    if threads is not None:
        check_number("threads", threads, 1, MAX_THREADS, whole=True)
    token = default_threads.set(count := threads and int(threads))
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        default_threads.reset(token)
