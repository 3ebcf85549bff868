"""Stochastic volatility: how large may the returns of the next 20 days be?"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist


def build_log_variance(mu, phi, sigma, day):
    """A stationary autoregression with one state for each day."""
    initial = dist.Normal(mu, sigma / jnp.sqrt(1 - phi**2))
    return dist.Markov(initial, lambda h: dist.Normal(mu + phi * (h - mu), sigma), len(day))


day = np.arange(500)
log_variance = build_log_variance(-1.0, 0.95, 0.3, day).sample(jax.random.key(0))
returns = np.random.default_rng(0).normal(0, np.exp(log_variance / 2))

model = jb.Model(
    prior={
        "mu": dist.Normal(0, 5),
        "phi": dist.Beta(20, 1.5),
        "sigma": dist.HalfNormal(1),
        "h": build_log_variance,
    },
    likelihood={"returns": lambda h: dist.Normal(0, jnp.exp(h / 2))},
)
draws = jb.sample(model, {"day": day, "returns": returns}, seed=0)
print(draws.summary(["mu", "phi", "sigma"]))

forecast = draws.predict({"day": np.arange(500, 520)}, seed=0)["returns"]
print(f"5% quantile of the 20-day return: {np.quantile(forecast.sum(-1), 0.05):.2f}")
