"""Progress bars on stderr, shown only to a person at a terminal."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")


def visible() -> bool:
    """Whether stderr is a terminal. It may also be closed, or absent as under pythonw."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def new_bar() -> "Progress":
    # rich takes tens of milliseconds to import, which a piped or a short run should not pay.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)


def track(
    items: Iterable[T], description: str, weight: Callable[[T], float] | None = None, after: float = 0.0
) -> Iterator[T]:
    """Yield `items` under a bar that is erased at the end. `weight` gives an item's share of the work.

    Work that is over within `after` seconds gets no bar.
    """
    if not visible():
        yield from items
        return

    work, done = [(item, weight(item) if weight else 1.0) for item in items], 0
    deadline = time.monotonic() + after
    while done < len(work) and time.monotonic() < deadline:
        yield work[done][0]
        done += 1
    if done == len(work):
        return

    with new_bar() as bar:
        task = bar.add_task(description, total=sum(share for _, share in work))
        bar.advance(task, sum(share for _, share in work[:done]))
        for item, share in work[done:]:
            yield item
            bar.advance(task, share)
