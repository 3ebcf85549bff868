"""Kriging: a Gaussian process fills a gap in a noisy curve, and extends it."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist


def build_process(x, scale, length, noise):
    kernel = scale**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    return dist.MultivariateNormal(0, kernel + noise**2 * jnp.eye(len(x)))


model = jb.Model(
    prior={
        "scale": dist.LogNormal(0, 0.5),
        "length": dist.LogNormal(0, 0.5),
        "noise": dist.HalfNormal(0.5),
    },
    likelihood={"y": build_process},
)
x = np.append(np.linspace(0, 3, 15), np.linspace(6, 9, 15))
y = np.sin(x) + np.random.default_rng(0).normal(0, 0.1, len(x))
draws = jb.sample(model, {"x": x, "y": y}, seed=0, draws=400)

grid = np.linspace(0, 11, 45)
predicted = draws.predict({"x": grid}, seed=0)["y"]
low, high = np.quantile(predicted, [0.05, 0.95], axis=(0, 1))
print(f"At x = 4.5, in the gap, the 90% interval is {low[18]:.2f} to {high[18]:.2f}.")
print(f"The true curve is at {np.sin(4.5):.2f}.")

plt.plot(x, y, "k.")
plt.fill_between(grid, low, high, alpha=0.25)
plt.savefig("gaussian_process.png", dpi=120)
