"""Trains a small network to tell three interleaved spirals apart, to over 97% on points that it has not seen.

python examples/train.py [--device webgpu]
"""

import argparse
import itertools

import numpy as np

import ggjit as gg

CLASSES, WIDTH, BATCH, STEPS, RATE = 3, 64, 128, 400, 0.02

parser = argparse.ArgumentParser(description="Train a classifier with AdamW.")
parser.add_argument("--device", default="cpu")
device = parser.parse_args().device
rng = np.random.default_rng(0)


def tensor(array, dtype="f32"):
    return gg.tensor(array, dtype, device)


def spirals(count):
    """Points, (count, 2), and the arm that each lies on."""
    arms, radii = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angles = 2 * np.pi * (arms / CLASSES + radii) + rng.normal(0, 0.25, count)
    return 2 * radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1), arms


def network(parameters, x):
    w1, b1, w2, b2, w3, b3 = parameters
    x = gg.gelu(gg.mul_mat(w1, x) + b1)
    x = gg.gelu(gg.mul_mat(w2, x) + b2)
    return gg.mul_mat(w3, x) + b3


def step(state, x, labels, count, rate):
    """`state` has each parameter with its two moments. `count` and `rate` are tensors, so that it is traced once."""
    parameters = [parameter for parameter, _, _ in state]
    loss = gg.cross_entropy_loss(network(parameters, x), labels)
    pairs = zip(state, gg.grad(loss, parameters), strict=True)
    return [gg.opt_step_adamw(a, gradient, m, v, count, rate, wd=0.01) for (a, m, v), gradient in pairs], loss


step = gg.compile(step, donate="state")  # the updates are made in place

state = []
for inputs, outputs in itertools.pairwise([2, WIDTH, WIDTH, CLASSES]):
    for first in (rng.normal(0, inputs**-0.5, (outputs, inputs)), np.zeros(outputs)):
        state.append((tensor(first), tensor(0 * first), tensor(0 * first)))

points, arms = spirals(4000)
for count in range(1, STEPS + 1):
    batch, rate = rng.integers(len(points), size=BATCH), RATE * (1 - count / STEPS)
    state, loss = step(state, tensor(points[batch]), tensor(arms[batch], "i32"), tensor(count), tensor(rate))
    if count == 1 or count % 100 == 0:
        print(f"step {count}: loss {loss:.4f}")

points, arms = spirals(1000)
guesses = network([parameter for parameter, _, _ in state], tensor(points)).argmax(axis=1)
print(f"held-out accuracy: {(guesses == tensor(arms, 'i32')).mean():.1%}")
