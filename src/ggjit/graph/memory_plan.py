"""The memory plan: temporaries whose lifetimes do not overlap share the same bytes."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass

from ggjit.errors import OutOfMemoryError
from ggjit.system import machine

ALIGNMENT = 256  # what every GPU accepts for a binding, and more than a cache line
MIN_CHECKED_BYTES = 64 << 20  # above this, the check is cheap beside filling the memory


@dataclass(frozen=True)
class Lifetime:
    nbytes: int
    first: int  # the step that writes it first
    last: int  # the step that uses it last


def check_room(nbytes: int, task: str) -> None:
    """Raises if the CPU's memory has no room. Linux grants more than it has, then kills the process that fills it."""
    if nbytes >= MIN_CHECKED_BYTES and (free := machine.free_memory()) is not None and nbytes > free:
        raise OutOfMemoryError(
            f"the CPU's memory has no room for {task}: {nbytes:,} bytes, of {free:,} free; work in smaller parts"
        )


def plan(lifetimes: Sequence[Lifetime], limit: int) -> tuple[list[tuple[int, int]], list[int]]:
    """Each temporary's arena and offset, and each arena's size.

    No arena passes `limit`, except to hold a single temporary that is larger.
    """
    places = [(0, 0)] * len(lifetimes)
    sizes: list[int] = []
    tenants: list[list[tuple[int, int, int]]] = []  # of each arena, by address: start, end, last step
    for number in sorted(range(len(lifetimes)), key=lambda number: lifetimes[number].first):
        life = lifetimes[number]
        nbytes = life.nbytes + -life.nbytes % ALIGNMENT
        for arena, living in enumerate([*tenants, []]):
            living[:] = [tenant for tenant in living if tenant[2] >= life.first]
            offset = 0
            for start, end, _ in living:
                if start - offset >= nbytes:
                    break
                offset = max(offset, end)
            if arena == len(tenants):
                tenants.append(living)
                sizes.append(nbytes)
            if offset + nbytes <= limit or (offset == 0 and nbytes <= sizes[arena]):
                insort(living, (offset, offset + nbytes, life.last))
                sizes[arena], places[number] = max(sizes[arena], offset + nbytes), (arena, offset)
                break
    return places, sizes
