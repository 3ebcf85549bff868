"""Models without lambdas, which plain pickle accepts. The stored test files were made with them."""

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist


def build_effect_prior(mu, tau):
    return dist.Normal(mu, tau)


def build_site_likelihood(effect, site, scale):
    return dist.Normal(effect[site], scale)


def compute_variance(tau):
    return tau**2


HIERARCHY = jb.Model(
    prior={"mu": dist.Normal(0, 5), "tau": dist.HalfNormal(1), "effect": build_effect_prior},
    likelihood={"y": build_site_likelihood},
    derived={"variance": compute_variance},
    dims={"effect": "site"},
    groups=["site"],
)
HIERARCHY_DATA = {"site": ["n", "s", "w", "n"], "y": [0.3, -0.4, 1.2, 0.8], "scale": 2}


def build_count_likelihood(rate):
    return dist.Poisson(rate)


def compute_wait(rate):
    return 1 / rate


COUNTS = jb.Model(
    {"rate": dist.Gamma(2, 1)}, {"x": build_count_likelihood}, derived={"wait": compute_wait}
)
COUNT_DATA = {"x": np.array([3, 1, 4, 1, 5, 9, 2, 7])}


def simulate_indicators(row_count=120, seed=0):
    """Two correlated factors with three indicators each."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    factors = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], row_count)
    rows = factors.repeat(3, axis=1) + 0.6 * rng.normal(size=(row_count, 6))
    return pd.DataFrame(rows, columns=[f"x{k}" for k in range(1, 7)])
