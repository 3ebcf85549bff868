"""Simulation-based calibration of every method (Talts et al. 2018), and proof that it can fail.

Parameters and data are drawn from the model with NumPy. If a sampler is right, the rank of the true
value among its posterior draws is uniform. Each replicate is a whole call of `sample`, warm-up and
all. The data are few, so that a wrong prior term or Jacobian shows.
"""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.ConvergenceWarning")

REPLICATES = 120
SMOOTH = jb.Model(
    prior={"mu": dist.Normal(0, 1), "tau": dist.Gamma(2, 1), "p": dist.Beta(1, 2)},
    likelihood={
        "y": lambda mu, tau: dist.Normal(mu, tau**-0.5),
        "hit": lambda p: dist.Bernoulli(p),
    },
)
MIXED = jb.Model(
    prior={
        "p": dist.Beta(2, 2),
        "z": lambda p: dist.Bernoulli(p).expand(4),
        "n": dist.Poisson(3),
        "s": dist.LogNormal(0, 0.5),
        "b": dist.Logistic(0, 1).expand(4),
    },
    likelihood={
        "y": lambda z, s: dist.Normal(1.5 * z, s),
        "caught": lambda n, p: dist.Binomial(n, p),
        "total": lambda b: dist.Normal(b.sum(), 2),
    },
)


def simulate_smooth(rng):
    mu, tau, p = rng.normal(), rng.gamma(2), rng.beta(1, 2)
    data = {"y": rng.normal(mu, tau**-0.5, 2), "hit": rng.binomial(1, p, 1)}
    return {"mu": mu, "tau": tau, "p": p}, data


def simulate_mixed(rng):
    p, n, s, b = rng.beta(2, 2), rng.poisson(3), rng.lognormal(0, 0.5), rng.logistic(size=4)
    z = rng.binomial(1, p, 4)
    data = {
        "y": rng.normal(1.5 * z, s),
        "caught": rng.binomial(n, p),
        "total": rng.normal(b.sum(), 2),
    }
    return {"p": p, "z": z, "n": n, "s": s, "b": b}, data


def compute_min_p_value(model, case, method, thin=4, **options):
    """Over the sum of each variable, and the first one's distance from its posterior mean."""
    rng, ranks = np.random.default_rng(0), []
    for seed in range(REPLICATES):
        truth, data = case(rng)
        draws = jb.sample(
            model, data, seed=seed, method=method, chains=1, draws=60, thin=thin, **options
        )
        pairs = [(draws[k][0].reshape(60, -1).sum(1), np.sum(truth[k])) for k in truth]
        pairs += [(abs(x - x.mean()), abs(true - x.mean())) for x, true in pairs[:1]]
        ranks.append([(x < t).sum() + rng.random() * (1 + (x == t).sum()) for x, t in pairs])
    return stats.kstest(np.array(ranks) / 61, "uniform").pvalue.min()


def propose(key, current):
    """A step on the log scale, which is not symmetric."""
    noise = jax.random.normal(key, (3,))
    moved = {"tau": current["tau"] * jnp.exp(0.7 * noise[0]), "p": current["p"] + 0.3 * noise[1]}
    return moved | {"mu": current["mu"] + 0.7 * noise[2]}


def log_proposal(to, given):
    return dist.LogNormal(jnp.log(given["tau"]), 0.7).log_prob(to["tau"])


PROPOSAL = {"mu": dist.StudentT(3, 0, 1), "tau": dist.Exponential(0.4), "p": dist.Uniform(0, 1)}
METHODS = {
    "default": (None, 2),
    "NUTS": (jb.NUTS(), 2),
    "HMC": (jb.HMC(), 3),
    "slice": (jb.Slice(), 2),
    "random walk": (jb.Metropolis(), 20),
    "Hastings": (jb.Metropolis(propose, log_proposal), 30),
    "independence": (jb.Independence(), 6),
    "independence from a proposal": (jb.Independence(PROPOSAL), 15),
    "Gibbs": (jb.Gibbs(), 2),
    "adaptive rejection": (jb.AdaptiveRejection(), 2),
}


@pytest.mark.parametrize(("method", "thin"), METHODS.values(), ids=METHODS)
def test_method_is_calibrated(method, thin):
    assert compute_min_p_value(SMOOTH, simulate_smooth, method, thin) > 1e-3


def test_default_is_calibrated_with_discrete_parameters():
    updates = {
        step.update for step in jb.Gibbs().plan(MIXED, simulate_mixed(np.random.default_rng(0))[1])
    }
    assert updates == {"exact beta", "enumeration, in parallel", "slice", "NUTS"}
    assert compute_min_p_value(MIXED, simulate_mixed, None) > 1e-3


def test_calibration_fails_without_the_hastings_term():
    assert (
        compute_min_p_value(SMOOTH, simulate_smooth, jb.Metropolis(propose, symmetric=True), 30)
        < 1e-6
    )


def test_calibration_fails_without_a_jacobian(monkeypatch):
    honest = supports.Interval.constrain

    def constrain(self, u):
        x, log_jacobian = honest(self, u)
        return x, 0.0 if self is supports.positive else log_jacobian

    monkeypatch.setattr(supports.Interval, "constrain", constrain)
    monkeypatch.setattr("jaxbayes.model.cache._analyses", OrderedDict())
    assert compute_min_p_value(SMOOTH, simulate_smooth, jb.Slice()) < 1e-6
