"""Progress bars on stderr, shown only to a person at a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def visible() -> bool:
    """Whether stderr is a terminal. It may also be closed, or absent as under pythonw."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def track(items: Iterable[T], description: str, weight: Callable[[T], float] | None = None) -> Iterator[T]:
    """Yield `items` under a bar that is erased at the end. `weight` gives an item's share of the work."""
    if not visible():
        yield from items
        return

    # rich takes tens of milliseconds to import, which a piped run should not pay.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    work = [(item, weight(item) if weight else 1.0) for item in items]
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=sum(share for _, share in work))
        for item, share in work:
            yield item
            bar.advance(task, share)
