"""The optimizer, on one flat array of all parameters. It runs on the host: an adapter is small beside its model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggjit.training.backprop import Floats, Half

BETAS, EPSILON = (0.9, 0.99), 1e-8
MAX_NORM = 1.0  # of a step's gradient
WARMUP, LAST_RATE = 0.1, 0.1  # the share of the steps over which the rate rises, and the share of it that the last has
PIECE = 1 << 16  # parameters that are updated together, in cache


@dataclass(frozen=True)
class State:
    """A step makes a new one, so Ctrl-C never finds it half updated."""

    step: int
    values: Floats  # (3, parameters): themselves, and the means of their gradients and of those squared

    @staticmethod
    def initial(halves: Sequence[Half], seed: int) -> State:
        """As in peft, A is uniform within the inverse root of its columns, and B is zero."""
        values, random = np.zeros((3, halves[-1].place.stop), np.float32), np.random.default_rng(seed)
        for a in halves[::2]:
            values[0, a.place] = random.uniform(-1, 1, a.shape).ravel() * a.shape[1] ** -0.5
        return State(0, values)

    def updated(self, gradient: Floats, rate: float) -> State:
        step, values = self.step + 1, np.empty_like(self.values)
        clip = MAX_NORM / max(float(np.linalg.norm(gradient)), MAX_NORM)
        first, second = (1 - beta**step for beta in BETAS)
        for at in range(0, gradient.size, PIECE):
            (x, mean, square), g = self.values[:, at : at + PIECE], gradient[at : at + PIECE] * clip
            mean, square = mean + (1 - BETAS[0]) * (g - mean), square + (1 - BETAS[1]) * (g * g - square)
            values[:, at : at + PIECE] = x - rate / first * mean / (np.sqrt(square / second) + EPSILON), mean, square
        return State(step, values)


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate that a step, counted from 0, takes: a linear rise, and then a cosine's fall."""
    rise = min((step + 1) / math.ceil(WARMUP * steps), 1.0)
    return rise * (LAST_RATE + (1 - LAST_RATE) * (1 + math.cos(math.pi * step / steps)) / 2)
