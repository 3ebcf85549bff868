"""One posterior drawn three exact ways, each against its density.

The data are Rao's genetic linkage counts (125, 18, 20, 34), whose cell probabilities are
(2 + θ, 1 − θ, 1 − θ, θ) / 4. The prior on θ is uniform.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist


def log_posterior(theta):
    return 125 * jnp.log(2 + theta) + 38 * jnp.log1p(-theta) + 34 * jnp.log(theta)


grid = np.linspace(0.4, 0.85, 451)
log_heights = np.asarray(log_posterior(grid))
options = {"draws": 100_000, "seed": 0}
unit = jb.supports.unit_interval

results = {
    "Inversion": jb.inversion(log_posterior, support=unit, **options),
    "Adaptive rejection": jb.adaptive_rejection(log_posterior, support=unit, **options),
    "Rejection": jb.rejection(
        log_posterior, proposal=dist.Uniform(0, 1), log_bound=log_heights.max() + 0.01, **options
    ),
}

heights = np.exp(log_heights - log_heights.max())
figure, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
for axis, (name, draws) in zip(axes, results.items(), strict=True):
    print(
        f"{name}: mean {draws.mean():.4f}, sd {draws.std():.4f}, "
        f"{draws.acceptance_rate:.1%} accepted, error {draws.error:.0e}"
    )
    axis.hist(draws, bins=grid[::10], density=True, color="lightgrey")
    axis.plot(grid, heights / np.trapezoid(heights, grid))
    axis.set(title=name, xlabel="θ")
axes[0].set(ylabel="posterior density")
figure.savefig("exact_draws.png")
