"""`conjugate` against the textbook's formulas, and SciPy's marginal distributions."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(12), RNG.normal(3, 1, 12)])
Y = X @ [1.0, 2.0] + RNG.normal(size=12)
ROWS = RNG.normal(size=(9, 2)) @ [[1.0, 0.6], [0.0, 2.0]] + 1
PSI = np.array([[2.0, 0.5], [0.5, 1.0]])


def assert_distribution(distribution, family, **parameters):
    assert type(distribution) is family
    for name, value in parameters.items():
        assert_allclose(distribution.parameters[name], value, rtol=1e-10)


def test_gamma_poisson_with_exposure():
    model = jb.Model({"rate": dist.Gamma(2, 3)}, {"x": lambda rate, t: dist.Poisson(rate * t)})
    x, t = np.array([3, 0, 7, 0]), np.array([1.0, 0.5, 2.5, 0.0])
    result = jb.conjugate(model, pd.DataFrame({"x": x, "t": t}))
    assert_distribution(result.posterior["rate"], dist.Gamma, shape=12, rate=7)
    expected = 2 * np.log(3) + special.gammaln(12) - 12 * np.log(7)
    expected += np.sum(special.xlogy(x, t) - special.gammaln(x + 1))
    assert_allclose(result.log_evidence, expected, rtol=1e-12)
    assert repr(result) == "rate ~ Gamma(shape=12, rate=7)"


def test_independent_parts_are_solved_together():
    model = jb.Model(
        prior={
            "rate": dist.Exponential(2.0),
            "p": dist.Beta(2, 3),
            "w": dist.Dirichlet([1.0, 2.0, 3.0]),
        },
        likelihood={
            "wait": lambda rate: dist.Exponential(rate),
            "hits": lambda p: dist.Binomial(9, p),
            "counts": lambda w: dist.Multinomial(5, w),
        },
    )
    result = jb.conjugate(model, {"wait": [0.5, 1.5], "hits": 6, "counts": [4, 0, 1]})
    assert_distribution(result.posterior["rate"], dist.Gamma, shape=3, rate=4)
    assert_distribution(result.posterior["p"], dist.Beta, alpha=8, beta=6)
    assert_distribution(result.posterior["w"], dist.Dirichlet, concentration=[5, 2, 4])
    expected = np.log(2 * 2 / 4**3) + stats.betabinom.logpmf(6, 9, 2, 3)
    expected += stats.dirichlet_multinomial.logpmf([4, 0, 1], [1, 2, 3], 5)
    assert_allclose(result.log_evidence, expected, rtol=1e-12)


def test_groups_and_missing_observations():
    model = jb.Model(
        prior={"p": dist.Uniform(0, 1)},
        likelihood={"y": lambda p, arm, seen: dist.Masked(dist.Bernoulli(p[arm]), seen)},
        dims={"p": "arm"},
        groups=["arm"],
    )
    y = np.array([1, 1, np.nan, 0, 1])
    result = jb.conjugate(model, {"y": y, "arm": list("babab"), "seen": ~np.isnan(y)})
    assert_distribution(result.posterior["p"], dist.Beta, alpha=[2, 3], beta=[2, 1])
    assert_allclose(result.log_evidence, np.log(1 / 6 * 1 / 3))


def test_regression_on_separate_coefficients_keeps_their_dependence_as_prior():
    model = jb.Model(
        {"a": dist.Normal(1, 3), "b": dist.Normal(0, 2)},
        {"y": lambda a, b, x: dist.Normal(a + b * x, 0.7)},
    )
    result = jb.conjugate(model, {"y": Y, "x": X[:, 1]})
    cov = np.linalg.inv(np.diag([1 / 9, 1 / 4]) + X.T @ X / 0.49)
    mean = cov @ (np.array([1 / 9, 0]) + X.T @ Y / 0.49)
    assert_distribution(result.posterior["b"], dist.Normal, loc=mean[1], scale=cov[1, 1] ** 0.5)
    marginal = stats.multivariate_normal(X[:, 0], X @ np.diag([9, 4]) @ X.T + 0.49 * np.eye(12))
    assert_allclose(result.log_evidence, marginal.logpdf(Y), rtol=1e-10)

    first = jb.conjugate(model, {"y": Y[:6], "x": X[:6, 1]})
    second = jb.conjugate(model.replace(prior=first.posterior), {"y": Y[6:], "x": X[6:, 1]})
    assert_distribution(second.posterior["a"], dist.Normal, loc=mean[0], scale=cov[0, 0] ** 0.5)
    assert_allclose(first.log_evidence + second.log_evidence, result.log_evidence, rtol=1e-10)


def test_normal_inverse_gamma_regression():
    m, V = np.array([0.5, 1.0]), 4 * PSI
    model = jb.Model(
        prior={
            "s2": dist.InverseGamma(3, 2),
            "beta": lambda s2: dist.MultivariateNormal(m, s2 * V),
        },
        likelihood={"y": lambda X, beta, sigma: dist.Normal(X @ beta, sigma)},
        derived={"sigma": lambda s2: jnp.sqrt(s2)},
    )
    result = jb.conjugate(model, {"X": X, "y": Y})
    precision = np.linalg.inv(V) + X.T @ X
    mean = np.linalg.solve(precision, np.linalg.solve(V, m) + X.T @ Y)
    b = 2 + (Y @ Y + m @ np.linalg.solve(V, m) - mean @ precision @ mean) / 2
    scale = b / 9 * np.linalg.inv(precision)
    assert_distribution(result.posterior["s2"], dist.InverseGamma, shape=9, scale=b)
    assert_distribution(
        result.posterior["beta"], dist.MultivariateStudentT, df=18, loc=mean, scale=scale
    )
    marginal = stats.multivariate_t(X @ m, 2 / 3 * (np.eye(12) + X @ V @ X.T), df=6)
    assert_allclose(result.log_evidence, marginal.logpdf(Y), rtol=1e-10)

    repeated = jb.conjugate(model.replace(prior=result.posterior), {"X": X, "y": Y})
    twice = jb.conjugate(model, {"X": np.tile(X, (2, 1)), "y": np.tile(Y, 2)})
    assert_allclose(result.log_evidence + repeated.log_evidence, twice.log_evidence, rtol=1e-10)

    draws = result.sample(seed=0, draws=2000)
    z = (draws["beta"][..., 1] - mean[1]) / draws["sigma"] / np.linalg.inv(precision)[1, 1] ** 0.5
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.001
    assert stats.kstest(draws["s2"].ravel(), stats.invgamma(9, scale=b).cdf).pvalue > 0.001


def test_normal_gamma():
    model = jb.Model(
        {"tau": dist.Gamma(2, 3), "mu": lambda tau: dist.Normal(1, (4 * tau) ** -0.5)},
        {"y": lambda mu, tau: dist.Normal(mu, 1 / jnp.sqrt(tau))},
    )
    result = jb.conjugate(model, {"y": Y})
    rate = 3 + 12 * Y.var() / 2 + 4 * 12 / 16 * (Y.mean() - 1) ** 2 / 2
    assert_distribution(result.posterior["tau"], dist.Gamma, shape=8, rate=rate)
    loc, scale = (4 + Y.sum()) / 16, (rate / 8 / 16) ** 0.5
    assert_distribution(result.posterior["mu"], dist.StudentT, df=16, loc=loc, scale=scale)


@pytest.mark.parametrize("is_inverse", [True, False])
def test_normal_wishart(is_inverse):
    def normal(loc, S, weight):
        if is_inverse:
            return dist.MultivariateNormal(loc, S / weight)
        return dist.MultivariateNormal(loc, precision=weight * S)

    family, turn = (dist.InverseWishart, np.array) if is_inverse else (dist.Wishart, np.linalg.inv)
    model = jb.Model(
        {"S": family(4, turn(PSI)), "mu": lambda S: normal(np.zeros(2), S, 3.0)},
        {"y": lambda mu, S: normal(mu, S, 1.0)},
    )
    result, mean = jb.conjugate(model, {"y": ROWS}), ROWS.mean(0)
    scatter = PSI + 9 * np.cov(ROWS.T, ddof=0) + 3 * 9 / 12 * np.outer(mean, mean)
    assert_distribution(result.posterior["S"], family, df=13, scale=turn(scatter))
    t = {"df": 12, "loc": 9 / 12 * mean, "scale": scatter / 12 / 12}
    assert_distribution(result.posterior["mu"], dist.MultivariateStudentT, **t)
    expected = special.multigammaln(6.5, 2) - special.multigammaln(2, 2) - 9 * np.log(np.pi)
    expected += (
        2 * np.log(np.linalg.det(PSI)) - 6.5 * np.log(np.linalg.det(scatter)) + np.log(3 / 12)
    )
    assert_allclose(result.log_evidence, expected, rtol=1e-10)

    after = jb.conjugate(model.replace(prior=result.posterior), {"y": ROWS[0]})
    predictive = stats.multivariate_t(t["loc"], 13 * t["scale"], df=12)
    assert_allclose(after.log_evidence, predictive.logpdf(ROWS[0]), rtol=1e-10)


def test_flat_prior_has_posterior_but_no_evidence():
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.Normal(mu, 2)})
    result = jb.conjugate(model, {"y": Y + 1e9})
    assert_allclose(result.posterior["mu"].parameters["loc"] - 1e9, Y.mean(), atol=1e-6)
    with pytest.raises(jb.Error, match="mu is improper"):
        _ = result.log_evidence


def test_improper_posterior_raises_error():
    flat = {"a": dist.Flat(), "b": dist.Flat()}
    with pytest.raises(jb.NotIdentifiedError, match="a, b"):
        jb.conjugate(jb.Model(flat, {"y": lambda a, b: dist.Normal(a + 0.1 * b, 1)}), {"y": Y})
    model = jb.Model({"v": dist.Flat(supports.positive)}, {"y": lambda v: dist.Normal(0, v**0.5)})
    with pytest.raises(jb.Error, match="v is improper"):
        jb.conjugate(model, {"y": [1.0]})


@pytest.mark.parametrize(
    ("prior", "distribution", "reason"),
    [
        ({"m": dist.Cauchy(0, 1)}, lambda m: dist.Normal(m, 1), "Cauchy"),
        ({"m": dist.Normal(0, 1)}, lambda m: dist.Normal(jnp.clip(m, -99, 99), 1), "not linear"),
        ({"m": dist.Gamma(1, 1)}, lambda m: dist.Normal(m, m), "both the loc and the scale"),
        ({"s": dist.Gamma(1, 1)}, lambda s: dist.Normal(0, s), "does not suit"),
        ({"k": dist.Bernoulli(0.5)}, lambda k: dist.Normal(k, 1), "support"),
        (
            {"m": dist.Normal(0, 1), "v": dist.InverseGamma(1, 1)},
            lambda m, v: dist.Normal(m, v**0.5),
            "must multiply the variance",
        ),
    ],
)
def test_nonconjugate_model_raises_error(prior, distribution, reason):
    with pytest.raises(jb.Error, match=reason):
        jb.conjugate(jb.Model(prior, {"y": distribution}), {"y": Y})


def test_bare_density_raises_error():
    with pytest.raises(jb.Error, match="bare function"):
        jb.conjugate(jb.Density(lambda x: -(x**2), init=0.0))
