"""Simulated data that the models of both galleries share."""

import numpy as np

rng = np.random.default_rng(0)
ROW_COUNT, GROUP_COUNT = 80, 8
x = rng.normal(size=ROW_COUNT)
X = rng.normal(size=(ROW_COUNT, 3))
group = np.arange(ROW_COUNT) % GROUP_COUNT
effects = rng.normal(size=(GROUP_COUNT, 2)) * [1.0, 0.5]
y = 1 + 2 * x + rng.normal(size=ROW_COUNT)
y_grouped = effects[group, 0] + (1 + effects[group, 1]) * x + 0.5 * rng.normal(size=ROW_COUNT)
flags = (rng.logistic(size=ROW_COUNT) < X @ [1.0, -1.0, 0.0]).astype(int)
counts = rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.5 * x)))
inflated_counts = rng.poisson(np.exp(1.5 + 0.3 * x)) * (rng.random(ROW_COUNT) < 0.7)
ratings = np.digitize(x + rng.logistic(size=ROW_COUNT), [-1, 0, 1.2])
bimodal = np.where(rng.random(ROW_COUNT) < 0.4, -2.0, 2.0) + 0.7 * rng.normal(size=ROW_COUNT)
durations = np.minimum(3 * rng.weibull(1.5, ROW_COUNT), 4.0)
x_incomplete = np.where(np.arange(ROW_COUNT) % 16 == 3, np.nan, x)
grid = np.linspace(0, 5, 20)
curve = np.sin(grid) + 0.2 * rng.normal(size=20)
walk = np.cumsum(0.5 * rng.normal(size=30)) + 0.3 * rng.normal(size=30)
series = np.zeros(60)
for step in range(1, 60):
    series[step] = 0.4 + 0.6 * series[step - 1] + 0.5 * rng.normal()
events = rng.poisson(np.where(np.arange(40) < 24, 4.0, 1.0))
tallies = rng.multinomial(30, [0.2, 0.3, 0.5], size=6)
