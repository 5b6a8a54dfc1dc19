"""A run's settings and their defaults, and which examples each step takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggjit.errors import ArgumentError, check_number
from ggjit.training.examples import Example

EPOCHS, FEWEST_STEPS = 3, 60
RATE_TIMES_WIDTH, HIGHEST_RATE = 0.6, 2e-3  # Adam moves a wider matrix's results further at the same rate
HELD_OUT, MOST_HELD_OUT = 0.1, 100
FEW_EXAMPLES = 500  # in a smaller set, each example may hold something that no other does
MAX_RANK = 1024


@dataclass(frozen=True)
class Settings:
    """None stands for a default that depends on the model or the data."""

    steps: int | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    rank: int = 8
    alpha: float | None = None
    held_out: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, most in (("steps", 1 << 30), ("batch_size", 1 << 20), ("rank", MAX_RANK)):
            if name != "steps" or self.steps is not None:
                check_number(name, getattr(self, name), 1, most, whole=True)
        check_number("seed", self.seed, 0, whole=True)
        for name, least, highest in (("learning_rate", 1e-9, 1e3), ("alpha", 1e-3, 1e6), ("held_out", 0, 0.5)):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), least, highest)


class Plan:
    """By default a small set's held-out examples are held out only for the first third of the steps."""

    def __init__(self, given: Settings, examples: Sequence[Example], validation: Sequence[Example], width: int) -> None:
        if validation and given.held_out:
            raise ArgumentError("give either a share of the examples to hold out or a file for validation, not both")
        self.seed, self.rank, self.batch_size = int(given.seed), int(given.rank), int(given.batch_size)
        count = 0 if validation else min(round(HELD_OUT * len(examples)), MOST_HELD_OUT)
        count = count if given.held_out is None else min(math.ceil(given.held_out * len(examples)), len(examples) - 1)
        self._all = [examples[at] for at in np.random.default_rng(self.seed).permutation(len(examples))]
        self.trained, self.held_out = self._all[count:], validation or self._all[:count]
        self.steps = int(given.steps or max(math.ceil(EPOCHS * len(self.trained) / self.batch_size), FEWEST_STEPS))
        rejoins = count and given.held_out is None and len(examples) < FEW_EXAMPLES
        self.held_until = self.steps // 3 if rejoins else self.steps
        self.learning_rate = float(given.learning_rate or min(RATE_TIMES_WIDTH / width, HIGHEST_RATE))
        self.alpha = float(given.alpha or 2 * self.rank)

    @property
    def identity(self) -> dict[str, object]:
        names = ("steps", "batch_size", "learning_rate", "rank", "alpha", "seed")
        held = {"held-out examples": [len(self.held_out), self.held_until]}
        return {name.replace("_", " "): getattr(self, name) for name in names} | held

    def batches(self) -> Iterator[list[Example]]:
        """One for each step. Each epoch has an order of its own."""
        random = np.random.default_rng([self.seed, 1])
        for pool, steps in ((self.trained, self.held_until), (self._all, self.steps - self.held_until)):
            order = itertools.chain.from_iterable(map(random.permutation, itertools.repeat(len(pool))))
            for _ in range(steps):
                yield [pool[at] for at in itertools.islice(order, min(self.batch_size, len(pool)))]
