"""Metropolis-Hastings with a proposal of one's own, with and without the Hastings ratio."""

import jax
import jax.numpy as jnp

import jaxbayes as jb
from jaxbayes import distributions as dist

model = jb.Model(
    prior={"rate": dist.Gamma(2, 1)}, likelihood={"x": lambda rate: dist.Poisson(rate)}
)
data = {"x": [1, 0, 2]}


def propose(key, current):
    """Multiply by a random factor. That keeps the rate positive, but it is not symmetric."""
    return {"rate": current["rate"] * jnp.exp(jax.random.normal(key))}


def log_proposal(to, given):
    return dist.LogNormal(jnp.log(given["rate"]), 1).log_prob(to["rate"])


print(f"exact posterior mean: {jb.conjugate(model, data).posterior['rate'].mean():.2f}")
for name, method in {
    "with the Hastings ratio": jb.Metropolis(propose, log_proposal),
    "wrongly called symmetric": jb.Metropolis(propose, symmetric=True),
}.items():
    draws = jb.sample(model, data, seed=0, method=method, draws=10_000)
    rate = draws.stats["acceptance_rate"].mean()
    print(f"{name}: {draws['rate'].mean():.2f}, accepting {rate:.0%} of the candidates")
