"""Which frequency produced 16 noisy samples? Evenly spaced ones cannot tell it from its aliases."""

import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

t = np.linspace(0, 10, 16)
y = np.sin(2 * t) + 0.3 * np.random.default_rng(0).normal(size=len(t))
wave = jb.Model(
    prior={"frequency": dist.Normal(0, 10)},
    likelihood={"y": lambda frequency, t: dist.Normal(jnp.sin(frequency * t), 0.3)},
)

draws = jb.sample(wave, {"t": t, "y": y}, seed=0)
print(draws.attrs["method"])

period = 2 * np.pi / (t[1] - t[0])
aliases, counts = np.unique(np.round((draws["frequency"] - 2) / period), return_counts=True)
for alias, count in zip(aliases, counts, strict=True):
    print(f"frequency {2 + alias * period:6.1f}: probability {count / counts.sum():.2f}")
print(draws.log_evidence(seed=0))
