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


@dataclass
class State:
    step: int
    values: Floats  # (3, parameters): themselves, and the means of their gradients and of those squared
    torn: bool = False  # Ctrl-C came during an update, so it must not be saved

    @staticmethod
    def initial(halves: Sequence[Half], seed: int) -> State:
        """As in peft, A is uniform within the inverse root of its columns, and B is zero."""
        values, random = np.zeros((3, halves[-1].place.stop), np.float32), np.random.default_rng(seed)
        for a in halves[::2]:
            values[0, a.place] = random.uniform(-1, 1, a.shape).ravel() * a.shape[1] ** -0.5
        return State(0, values)

    def update(self, gradient: Floats, rate: float) -> None:
        self.torn, self.step = True, self.step + 1
        clip = MAX_NORM / max(float(np.linalg.norm(gradient)), MAX_NORM)
        first, second = (1 - beta**self.step for beta in BETAS)
        for at in range(0, gradient.size, PIECE):
            (x, mean, square), g = self.values[:, at : at + PIECE], gradient[at : at + PIECE] * clip
            mean += (1 - BETAS[0]) * (g - mean)
            square += (1 - BETAS[1]) * (g * g - square)
            x -= rate / first * mean / (np.sqrt(square / second) + EPSILON)
        self.torn = False


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate that a step, counted from 0, takes: a linear rise, and then a cosine's fall."""
    rise = min((step + 1) / math.ceil(WARMUP * steps), 1.0)
    return rise * (LAST_RATE + (1 - LAST_RATE) * (1 + math.cos(math.pi * step / steps)) / 2)
