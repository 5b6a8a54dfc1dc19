"""The setting for how many of the CPU's threads ops use."""

from ggjit.backends import get_device
from ggjit.errors import check_number

MAX_THREADS = 1024


def check_threads(count: int | None, name: str = "threads") -> None:
    if count is not None:
        check_number(name, count, 1, MAX_THREADS, whole=True)


def set_num_threads(count: int | None) -> None:
    """Sets the threads of ops, compiled functions, and models that name no number. None restores the default."""
    check_threads(count, "the number of threads")
    get_device().use_threads(count and int(count))


def get_num_threads() -> int:
    """The most threads that an op on the CPU uses: by default, one for each physical core."""
    return get_device().info().limits["threads"]
