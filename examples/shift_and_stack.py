"""Find a faint moving point in noise: undo each velocity of a grid, and see which stacks the most events in a pixel."""

import numpy as np

import persist
from persist.banks import VelocityGrid, speeds
from persist.reductions import Histogram

random = np.random.default_rng(0)
noise = random.uniform(0, [128, 128, 1], (20_000, 3))
t = random.uniform(0, 1, 40)
point = np.column_stack([30.5 + 24 * t, 90.5 - 16 * t, t])  # 40 events among 20,040
events = np.concatenate([noise, point])
events = events[events[:, 2].argsort()]

grid = VelocityGrid(speeds(-32, 32, 2), speeds(-32, 32, 2))
histogram = Histogram(bins=(128, 128), range=[(0, 128), (0, 128)], score="peak")

with persist.Engine(grid.bank(), reduction=histogram) as engine:
    for batch in np.array_split(events, 10):  # the histograms accumulate between calls
        engine.reduce(batch)
    window = engine.close_window()

best = window.best_index
print(
    f"velocity {grid.velocity(best)}, from pixel {window.peak_bins[best].tolist()}, {window.scores[best]} events"
)
