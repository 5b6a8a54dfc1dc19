"""A matmul, in f32 and with the matrix quantized, and a look at the kernels that it becomes.

python examples/matrix_product.py [--device webgpu]
"""

import argparse

import numpy as np

import ggjit as gg

parser = argparse.ArgumentParser(description="Multiply two matrices.")
parser.add_argument("--device", default="cpu")
device = parser.parse_args().device

# Every row of `x` times every row of `w`: (M, K), (N, K) -> (N, M).
w = gg.tensor([[1, 2], [3, 4], [5, 6]], "f32", device)
x = gg.tensor([[10, 1], [0, -1]], "f32", device)
print(gg.mul_mat(w, x).numpy())

rng = np.random.default_rng(0)
weights, inputs = rng.normal(size=(512, 256)), rng.normal(size=(8, 256))
x, exact = gg.tensor(inputs, "f32", device), inputs @ weights.T
for dtype in ("f32", "q8_0", "q4_0"):
    w = gg.tensor(weights, dtype, device)
    error = np.linalg.norm(gg.mul_mat(w, x).numpy() - exact) / np.linalg.norm(exact)
    print(f"{dtype}: {len(w.tobytes()):,} bytes, relative error {error:.1e}")

# Ops are lazy, so their neighbours fuse with them.
print(gg.Program(gg.silu(gg.mul_mat(w, gg.rms_norm(x, 1e-5)) + 1)))
