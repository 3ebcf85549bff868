"""Synthetic chains with known properties."""

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density


def simulate_autoregression(rng, rho, shape):
    """Stationary standard normal chains whose autocorrelation time is (1 + rho) / (1 − rho)."""
    x = rng.normal(size=shape)
    for t in range(1, shape[1]):
        x[:, t] = rho * x[:, t - 1] + np.sqrt(1 - rho**2) * x[:, t]
    return x


def build_draws(stats=None, derived=None, **parameters):
    """Draws of a model that has these parameters: discrete where the arrays hold integers."""
    prior = {
        name: (dist.Normal(0, 1) if x.dtype.kind == "f" else dist.Poisson(1)).expand(x.shape[2:])
        for name, x in parameters.items()
    }
    return jb.Draws.from_target(
        build_log_density(jb.Model(prior)), parameters | (derived or {}), stats
    )
