"""Custom ops in plain Python: element-wise, row-wise and by index. They fuse like built-in ops.

python examples/custom_op.py [--device webgpu]
"""

import argparse

import numpy as np

import ggjit as gg
from ggjit import kernel as k

parser = argparse.ArgumentParser(description="Write three ops.")
parser.add_argument("--device", default="cpu")
device = parser.parse_args().device


def snake(x, alpha):
    """An activation for audio. `alpha` broadcasts."""
    return gg.map_custom(lambda x, alpha: x + k.sin(alpha * x) ** 2 / alpha, x, alpha)


def log_soft_max(x):
    def of_row(x):
        shifted = x - k.row_max(x)
        return shifted - k.log(k.row_sum(k.exp(shifted)))

    return gg.map_custom(of_row, x, grad=lambda g, x: g - gg.soft_max(x) * gg.sum_rows(g))


def token_shift(x, mix):
    """Blends each row with the one before it. `select` keeps the first row from reading row -1."""

    def element(at, x):
        t, c = at
        return (1 - mix) * x[t, c] + mix * k.select(t > 0, x[t - 1, c], 0)

    return gg.custom(element, x.shape, x)


rng = np.random.default_rng(0)
array, alpha = rng.normal(size=(4, 100)), rng.uniform(0.5, 2, 100)
x = gg.tensor(array, "f32", device)
y = log_soft_max(snake(token_shift(x, 0.25) * 2, gg.tensor(alpha, "f32", device)))
print(gg.Program(y))

wanted = 2 * (0.75 * array + 0.25 * np.pad(array, ((1, 0), (0, 0)))[:-1])
wanted += np.sin(alpha * wanted) ** 2 / alpha
wanted -= np.log(np.exp(wanted).sum(-1, keepdims=True))
print(f"largest difference from NumPy: {np.abs(y.numpy() - wanted).max():.1e}")

z = gg.tensor(np.zeros(4), "f32", device)
print("gradient:", gg.grad(log_soft_max(z)[0], [z])[0].numpy())

try:
    gg.custom(lambda at, x: x[at[0] + 1, at[1]], x.shape, x).numpy()
except gg.RangeError as error:
    print("reading past the end:", error)
