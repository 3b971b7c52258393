"""Classify detector hits by the straight track that passes nearest to each.

Track m is at (x0 + vx t, y0 + vy t). Its matrix and offset turn a hit into its displacement from the track.
"""

import numpy as np

import persist
from persist.reductions import Nearest

random = np.random.default_rng(0)
starts = random.uniform(0, 1000, (500, 2))
velocities = random.uniform(-200, 200, (500, 2))

bank = np.tile(np.eye(3), (500, 1, 1))
bank[:, :2, 2] = -velocities
offsets = np.column_stack([-starts, np.zeros(500)])

true_tracks = random.integers(0, 500, 100_000)
t = random.uniform(0, 1, 100_000)
xy = starts[true_tracks] + velocities[true_tracks] * t[:, None] + random.normal(0, 0.5, (100_000, 2))

# The weight 0 leaves time out of the distance.
with persist.Engine(bank, reduction=Nearest(offsets=offsets, axis_weights=(1, 1, 0))) as engine:
    result = engine.reduce(np.column_stack([xy, t]))

print(f"{np.mean(result.indices[:, 0] == true_tracks):.1%} of the hits got their own track")
