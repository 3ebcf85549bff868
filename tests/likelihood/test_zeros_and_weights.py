"""Fits of zero-inflated, hurdle and weighted models, against statsmodels and repeated rows."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from statsmodels.discrete import count_model, truncated_model

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

ROW_COUNT = 400
COEFFICIENTS = {"gamma": dist.Flat(shape=2), "beta": dist.Flat(shape=2)}


def simulate_counts():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(ROW_COUNT), rng.normal(size=ROW_COUNT)])
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(X @ [1.2, 0.4])))
    return {"X": X, "y": counts * (rng.logistic(size=ROW_COUNT) > X @ [-0.7, 0.6])}


def assert_fit_matches(fit, reference):
    """Compare with the maximum of a statsmodels likelihood, from Newton steps that start nearby."""
    estimate, stderr = (np.hstack(list(x.values())) for x in (fit.estimate, fit.stderr()))
    expected = estimate + 0.01
    for _ in range(6):
        gradient, hessian = differentiate(reference.loglike, expected)
        expected = expected - np.linalg.solve(hessian, gradient)
    np.testing.assert_allclose(fit.log_likelihood, reference.loglike(expected), 1e-10)
    np.testing.assert_allclose(estimate, expected, 1e-6)
    np.testing.assert_allclose(stderr, np.diag(np.linalg.inv(-hessian)) ** 0.5, 1e-6)


def differentiate(function, x, step=2e-3):
    """The gradient and the Hessian, by fourth-order central differences."""

    def compute_gradient(function, x):
        shifts = step * np.eye(len(x))
        pairs = [[function(x + k * h) - function(x - k * h) for h in shifts] for k in (1, 2)]
        return (8 * np.array(pairs[0]) - np.array(pairs[1])) / (12 * step)

    return compute_gradient(function, x), compute_gradient(
        lambda x: compute_gradient(function, x), x
    )


def test_zero_inflated_negative_binomial_matches_statsmodels():
    def build_likelihood(X, gamma, beta, alpha):
        base = dist.NegativeBinomial(jnp.exp(X @ beta), 1 / alpha)
        return dist.ZeroInflated(base, logits=X @ gamma)

    data, prior = simulate_counts(), COEFFICIENTS | {"alpha": dist.Flat(supports.positive)}
    reference = count_model.ZeroInflatedNegativeBinomialP(data["y"], data["X"], data["X"])
    assert_fit_matches(jb.mle(jb.Model(prior, {"y": build_likelihood}), data), reference)


def test_hurdle_poisson_matches_statsmodels():
    def build_likelihood(X, gamma, beta):
        return dist.Hurdle(dist.Poisson(log_rate=X @ beta), jnp.exp(-jnp.exp(X @ gamma)))

    data = simulate_counts()
    reference = truncated_model.HurdleCountModel(data["y"], data["X"])
    assert_fit_matches(jb.mle(jb.Model(COEFFICIENTS, {"y": build_likelihood}), data), reference)


@pytest.fixture(scope="module")
def weighted_and_repeated():
    """Each a model with its data."""
    data = {name: x[:40] for name, x in simulate_counts().items()}
    weights = np.random.default_rng(1).integers(0, 4, 40)
    data["cluster"], prior = np.arange(40) // 4, {"beta": dist.Normal(0, 5).expand(2)}
    weighted = {"y": lambda X, beta, w: dist.Weighted(dist.Poisson(log_rate=X @ beta), w)}
    plain = {"y": lambda X, beta: dist.Poisson(log_rate=X @ beta)}
    repeated = {name: np.repeat(x, weights, 0) for name, x in data.items()}
    return (jb.Model(prior, weighted), data | {"w": weights}), (jb.Model(prior, plain), repeated)


def test_weighted_fit_equals_fit_of_repeated_rows(weighted_and_repeated):
    def summarize(model, data):
        fit = jb.mle(model, data)
        errors = [
            fit.stderr(kind)["beta"] for kind in ("observed", "expected", "outer", "sandwich")
        ]
        clustered = fit.stderr("sandwich", clusters=data["cluster"])["beta"]
        return np.hstack([fit.estimate["beta"], *errors, clustered, fit.observations, fit.bic])

    np.testing.assert_allclose(*(summarize(*pair) for pair in weighted_and_repeated), 1e-8)


def test_observation_wrappers_commute():
    base, y = dist.Exponential(2.0), np.array([1.0, 2.0, np.nan, -1.0])
    weights, is_right, is_observed = [3, 2, 1, 0], [0, 1, 0, 0], [1, 1, 0, 1]
    inner = dist.Masked(
        dist.Weighted(dist.Censored(dist.Truncated(base, 0.5), is_right), weights), is_observed
    )
    outer = dist.Truncated(
        dist.Censored(dist.Weighted(dist.Masked(base, is_observed), weights), is_right), 0.5
    )
    for distribution in inner, outer:
        np.testing.assert_allclose(distribution.log_prob(y), [3 * (np.log(2) - 1), -6, 0, 0])
        np.testing.assert_array_equal(distribution.get_frequencies(), [3, 2, 0, 0])


def test_weighted_loo_equals_loo_of_repeated_rows(weighted_and_repeated):
    (model, data), (_, repeated) = weighted_and_repeated
    draws = jb.sample(model, data, seed=0, draws=200)
    tree = draws.to_arviz(log_likelihood=True)
    expected = stats.poisson(np.exp(draws["beta"] @ repeated["X"].T)).logpmf(repeated["y"])
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected)
    np.testing.assert_array_equal(tree["observed_data"]["y"], repeated["y"])
    assert az.loo(tree).n_data_points == data["w"].sum()
    with pytest.raises(jb.Error, match="integer weights"):
        jb.sample(model, data | {"w": data["w"] / 2}, seed=0, draws=200).to_arviz(
            log_likelihood=True
        )
