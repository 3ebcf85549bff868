"""Bridge sampling, the check on priors, and the comparison of models."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.model import build_log_density
from jaxbayes.results.normalization import require_normalized_priors

COUNTS = jb.Model(
    {"rate": lambda x: dist.Gamma(2, 1).expand(x.shape)}, {"x": lambda rate: dist.Poisson(rate)}
)
X = np.array([0, 1, 4])
LOG_Z = stats.nbinom.logpmf(X, 2, 0.5).sum()


def build_exact_draws(seed, correlation=0.0, shape=(4, 250)):
    """Chains whose normal scores are AR(1), and whose margins are exactly the posterior."""
    noise = np.random.default_rng(seed).normal(size=(shape[0], shape[1] + 100, 3))
    z = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)[:, 100:]
    rate = special.gammaincinv(2 + X, special.ndtr(z)) / 2
    return jb.Draws.from_target(build_log_density(COUNTS, {"x": X}), {"rate": rate})


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_standard_error_is_calibrated(correlation):
    actual = [build_exact_draws(seed, correlation).log_evidence(seed=seed) for seed in range(100)]
    z = np.array([(value - LOG_Z) / stderr for value, stderr in actual])
    assert abs(z.mean()) < 0.35
    assert 0.75 < z.std() < 1.3
    assert max(stderr for _, stderr in actual) < 0.03


def test_many_short_chains():
    value, stderr = build_exact_draws(0, shape=(500, 2)).log_evidence(seed=0)
    assert abs(value - LOG_Z) < 4 * stderr < 0.05


def test_pumps(shared):
    directory = shared / "reference" / "classical"
    model = jb.Model(
        {
            "alpha": dist.Exponential(1),
            "beta": dist.Gamma(0.1, 1),
            "theta": lambda alpha, beta: dist.Gamma(alpha, beta).expand(10),
        },
        {"failures": lambda theta, time: dist.Poisson(theta * time)},
    )
    value, stderr = jb.sample(model, pd.read_csv(directory / "pumps.csv"), seed=0).log_evidence(
        seed=0
    )
    truth = json.loads((directory / "pumps.json").read_text())["log_marginal_likelihood"]
    assert abs(value - truth) < min(0.02, 4 * stderr)


def test_evidence_with_discrete_parameter():
    model = jb.Model(
        {"k": dist.Categorical([0.5, 0.3, 0.2]), "mu": lambda k: dist.Normal(k, 1)},
        {"y": lambda mu: dist.Normal(mu, 1)},
    )
    joint, rng = [0.5, 0.3, 0.2] * stats.norm.pdf(2, [0, 1, 2], 2**0.5), np.random.default_rng(0)
    k = rng.choice(3, (4, 500), p=joint / joint.sum())
    draws = jb.Draws.from_target(
        build_log_density(model, {"y": 2.0}), {"k": k, "mu": rng.normal(k / 2 + 1, 0.5**0.5)}
    )
    value, stderr = draws.log_evidence(seed=0)
    assert abs(value - np.log(joint.sum())) < 4 * stderr < 0.06


def test_low_overlap_warns():
    density = jb.Density(lambda x: dist.Cauchy(0, 1).log_prob(x).sum(), np.zeros(12))
    draws = jb.Draws.from_target(
        build_log_density(density), {"x": np.random.default_rng(0).standard_cauchy((2, 200, 12))}
    )
    with pytest.warns(jb.ConvergenceWarning, match="too far from normal"):
        draws.log_evidence(seed=0)


def test_flat_prior_raises_unless_unchecked():
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.Normal(mu, 1)})
    draws = jb.Draws.from_target(
        build_log_density(model, {"y": 0.0}), {"mu": np.random.default_rng(0).normal(size=(2, 500))}
    )
    with pytest.raises(jb.Error, match="improper"):
        draws.log_evidence(seed=0)
    assert draws.log_evidence(seed=0, check_priors=False).value == pytest.approx(0, abs=0.01)


def test_unsuitable_draws_raise():
    with pytest.raises(jb.Error, match="at least 100 draws"):
        build_exact_draws(0, shape=(2, 10)).log_evidence(seed=0)
    draws = build_exact_draws(0)
    with pytest.raises(jb.Error, match="not prior draws"):
        jb.Draws.from_target(draws.target, draws.variables, group="prior").log_evidence(seed=0)
    draws["rate"][0, 0, 0] = 0
    with pytest.raises(jb.Error, match="edge of their support"):
        draws.log_evidence(seed=0)


def test_custom_prior_is_integrated_elementwise():
    def prior(rates, constants):
        return dist.Custom(lambda x: jnp.log(constants) - rates * x, supports.positive).expand(2)

    model, values = jb.Model({"x": prior}), {"x": np.ones(2)}
    require_normalized_priors(
        build_log_density(model, {"rates": [2.0, 3], "constants": [2.0, 3]}), values
    )
    with pytest.raises(jb.Error, match=r"prior of 'x' is 0.693147, not 0"):
        require_normalized_priors(
            build_log_density(model, {"rates": [2.0, 3], "constants": [2.0, 6]}), values
        )
    with pytest.raises(jb.Error, match="prior of 'x' is inf"):
        require_normalized_priors(
            build_log_density(model, {"rates": [0.0, 3], "constants": [2.0, 3]}), values
        )


def test_unnormalized_priors_raise():
    die = dist.Custom(lambda k: jnp.zeros(k.shape), supports.integer_interval(1, 6))
    with pytest.raises(jb.Error, match=r"'k' is 1.79176"):
        require_normalized_priors(build_log_density(jb.Model({"k": die})), {"k": np.array(2)})
    unlike = dist.Ordered(dist.Normal(np.array([-1.0, 1]), 1))
    with pytest.raises(jb.Error, match="not normalized"):
        require_normalized_priors(
            build_log_density(jb.Model({"x": unlike})), {"x": np.array([0.0, 1])}
        )
    field = dist.Custom(lambda x: -(x**2).sum(-1), event_shape=9)
    with pytest.raises(jb.Error, match="too many dimensions"):
        require_normalized_priors(build_log_density(jb.Model({"x": field})), {"x": np.zeros(9)})


def check_custom_likelihood(log_prob, y):
    likelihood = {"y": lambda rate: dist.Custom(lambda y: log_prob(y, rate))}
    density = build_log_density(jb.Model({"rate": dist.Gamma(2, 1)}, likelihood), {"y": y})
    require_normalized_priors(density, {"rate": np.array(2.0)})
    return density


def test_custom_likelihood_without_its_constant_raises():
    with pytest.raises(jb.Error, match=r"density of 'y' is 0\.918939, not 0"):
        check_custom_likelihood(lambda y, rate: -((y - rate) ** 2) / 2, [-1.0, 3.0])


@pytest.mark.parametrize(
    "log_prob",
    [
        lambda y, rate: dist.Normal(0, rate).log_prob(y) + np.log(2),
        lambda y, rate: np.array([0, 1]) * jnp.log(rate) - rate * abs(y) - np.log(2),
        lambda y, rate: jnp.zeros(y.shape) - rate,
        lambda y, rate: dist.Poisson(rate).log_prob(jnp.arange(50))[y],
    ],
    ids=["half-normal without support", "partly censored", "placeholder observation", "table"],
)
def test_valid_custom_likelihood_has_evidence(log_prob):
    assert check_custom_likelihood(log_prob, [1, 3]).dimension == 1


def test_ordered_prior_whose_missing_factor_varies_raises():
    prior = {
        "gap": dist.Normal(0, 1),
        "x": lambda gap: dist.Ordered(dist.Normal(gap * np.arange(2), 1)),
    }
    with pytest.raises(jb.InputError, match="lacks a factor that may depend on gap"):
        build_log_density(jb.Model(prior))
    alike = prior | {"x": lambda gap: dist.Ordered(dist.Normal(gap, 1).expand(2))}
    assert build_log_density(jb.Model(alike)).dimension == 3


def test_bayes_factors_and_probabilities():
    draws = build_exact_draws(0)
    pooled = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})
    exact = jb.conjugate(pooled, {"x": X})
    factor = jb.bayes_factor(draws, exact)
    assert abs(factor.log_value - (LOG_Z - exact.log_evidence)) < 4 * factor.error < 0.05
    table = jb.model_probabilities(
        {"apart": draws, "pooled": exact}, prior={"pooled": 3, "apart": 1}
    )
    p = factor.value / (factor.value + 3)
    assert_allclose(table["probability"], [p, 1 - p])
    assert_allclose(table["probability_error"], p * (1 - p) * factor.error)
    assert jb.bayes_factor(-1000.0, -1001.0) == (1, 0)
    with pytest.raises(jb.InputError, match="same observations"):
        jb.bayes_factor(draws, jb.conjugate(pooled, {"x": X + 1}))
    with pytest.raises(jb.InputError, match="a weight to each"):
        jb.model_probabilities({"a": 0.0, "b": 0.0}, prior={"a": 1})


def test_low_rank_proposal_for_large_hierarchy():
    model = jb.Model(
        {"mu": dist.Normal(0, 1), "a": lambda mu: dist.Normal(mu, 1).expand(300)},
        {"y": lambda a: dist.Normal(a, 3)},
    )
    rng = np.random.default_rng(0)
    y = rng.normal(0, 10**0.5, 300)
    mu = rng.normal(y.sum() / 310, 31**-0.5, (2, 300))
    a = rng.normal(0.9 * mu[..., None] + 0.1 * y, 0.9**0.5)
    value, stderr = jb.Draws.from_target(
        build_log_density(model, {"y": y}), {"mu": mu, "a": a}
    ).log_evidence(seed=0)
    exact = stats.multivariate_normal.logpdf(y, cov=10 * np.eye(300) + 1)
    assert abs(value - exact) < 4 * stderr < 0.5
