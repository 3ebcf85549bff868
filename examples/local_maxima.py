"""What is the period of a variable star, from 60 irregularly timed observations?"""

import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
days = np.sort(rng.uniform(0, 40, 60))
data = {"days": days, "brightness": rng.normal(0.8 * np.sin(2 * np.pi * days / 1.7 + 1), 0.4)}


def build_likelihood(frequency, amplitudes, sigma, days):
    phase = 2 * jnp.pi * frequency * days
    return dist.Normal(amplitudes[0] * jnp.sin(phase) + amplitudes[1] * jnp.cos(phase), sigma)


model = jb.Model(
    prior={
        "frequency": dist.Uniform(0.05, 2),
        "amplitudes": dist.Normal(0, 1).expand(2),
        "sigma": dist.HalfNormal(1),
    },
    likelihood={"brightness": build_likelihood},
    derived={"period": lambda frequency: 1 / frequency},
)

# With init=, the optimizer stops at the nearest of about 80 local maxima.
local = jb.mle(model, data, init={"frequency": 1.0, "amplitudes": [0.1, 0.1]})
print(f"Local: period {local.estimate['period']:.3f}, log likelihood {local.log_likelihood:.1f}")

fit = jb.mle(model, data)
print(f"Global: period {fit.estimate['period']:.3f}, log likelihood {fit.log_likelihood:.1f}")
print(fit.message)
