"""k-means, written once and run on NumPy and on ggjit. Only the module differs.

python examples/numpy_twin.py
"""

import numpy

import ggjit.numpy


def kmeans(np, clusters=4, count=600, steps=10):
    rng = np.random.default_rng(0)
    homes = 6 * np.eye(clusters, 8)
    points = homes[rng.integers(clusters, size=count)] + rng.normal(size=(count, 8))

    centres = points[:1]
    while len(centres) < clusters:  # each new centre is the point farthest from the others
        gaps = ((points[:, None] - centres) ** 2).sum(axis=-1).min(axis=1)
        centres = np.concatenate([centres, points[gaps.argmax()][None]])

    for _ in range(steps):
        distances = ((points[:, None] - centres) ** 2).sum(axis=-1)
        members = np.where(distances.argmin(axis=1)[:, None] == np.arange(clusters), 1.0, 0.0)
        centres = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]

    spread = np.sqrt(distances.min(axis=1))
    print(f"{np.__name__}: sizes {np.sort(members.sum(axis=0))}, mean distance {np.mean(spread):.3f},", end=" ")
    print(f"{len(spread[spread > 4])} outliers")


kmeans(numpy)
kmeans(ggjit.numpy)
