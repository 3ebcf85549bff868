import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.approximate.laplace import approximate_target

COIN = jb.Model({"p": dist.Uniform(0, 1)}, {"k": lambda p: dist.Binomial(9, p)})


def test_six_successes_in_nine():
    natural, logit = (jb.laplace(COIN, {"k": 6}, scale=s) for s in ("natural", "unconstrained"))
    assert natural.mode["p"] == pytest.approx(2 / 3, abs=1e-9)
    assert natural.covariance()["p", "p"] ** 0.5 == pytest.approx(0.157135, abs=1e-6)
    assert logit.mode["p"] == pytest.approx(7 / 11, abs=1e-9)
    assert logit.covariance()["p", "p"] ** 0.5 == pytest.approx(0.626783, abs=1e-6)
    height = stats.binom.pmf(6, 9, 2 / 3)
    assert natural.log_evidence == pytest.approx(np.log(height * np.sqrt(2 * np.pi * 2 / 81)))


def test_error_of_evidence_falls_as_one_over_n():
    # On the log scale the approximation is Stirling's, whose error is 1 / (12 × shape).
    model = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate, n: dist.Poisson(rate * n)})
    for n in (10.0, 100.0, 1000.0):
        exact = stats.nbinom.logpmf(3 * n, 2, 1 / (1 + n))
        error = exact - jb.laplace(model, {"x": 3 * n, "n": n}).log_evidence
        assert error == pytest.approx(1 / (12 * (2 + 3 * n)), rel=1e-4)


def test_normal_posterior_is_exact():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(8, 2)) + 2, rng.normal(size=8)
    model = jb.Model(
        {"beta": dist.Normal(0, 2)},
        {"y": lambda X, beta: dist.Normal(X @ beta, 1)},
        derived={"total": lambda beta: beta.sum()},
        dims={"beta": "term"},
    )
    result = jb.laplace(model, {"X": X, "y": y}, coords={"term": ["a", "b"]})
    covariance = np.linalg.inv(X.T @ X + np.eye(2) / 4)
    assert_allclose(result.mode["beta"], covariance @ X.T @ y)
    assert_allclose(result.covariance().matrix, covariance)
    assert result.covariance().labels == ["beta[a]", "beta[b]"]
    assert result.summary().loc["total", "sd"] == pytest.approx(covariance.sum() ** 0.5)
    evidence = stats.multivariate_normal(cov=np.eye(8) + 4 * X @ X.T).logpdf(y)
    assert result.log_evidence == pytest.approx(evidence, abs=1e-10)

    draws = result.sample(seed=0, draws=20_000)
    assert_allclose(np.cov(draws["beta"][0].T), covariance, rtol=0.05)
    assert_allclose(draws.stats["log_weight"], 0, atol=1e-9)
    assert draws.attrs["pareto_k"] < 0
    assert list(az.summary(draws.to_arviz(), kind="stats").index) == ["beta[a]", "beta[b]", "total"]
    with pytest.raises(jb.Error, match="not from an approximation"):
        draws.log_evidence(seed=0)


def test_simplex_on_natural_scale():
    alpha = np.array([21.0, 31, 51])
    result = jb.laplace(jb.Model({"p": dist.Dirichlet(alpha)}), scale="natural")
    p = (alpha - 1) / 100
    assert_allclose(result.mode["p"], p)
    assert_allclose(result.covariance().matrix, (np.diag(p) - np.outer(p, p))[:2, :2] / 100)
    assert_allclose(result.sample(seed=0)["p"].sum(-1), 1)


def test_resampling_corrects_draws():
    result = jb.laplace(COIN, {"k": 6}, scale="natural")
    plain, resampled = (result.sample(seed=1, draws=4000, resample=r)["p"] for r in (False, True))
    assert plain.shape == resampled.shape == (1, 4000)
    assert 0 < plain.min() < plain.max() < 1
    assert stats.kstest(plain[0], stats.beta(7, 4).cdf).pvalue < 1e-6
    assert stats.kstest(resampled[0], stats.beta(7, 4).cdf).pvalue > 0.01
    assert_array_equal(plain, result.sample(seed=1, draws=4000)["p"])


def test_heavy_tail_warns():
    # Outside the normal's central 99.9% a Cauchy has 26% of its mass.
    with pytest.warns(jb.ConvergenceWarning, match="about 2[4-8]% of the posterior"):
        jb.laplace(jb.Model({"x": dist.Cauchy(0, 1)})).sample(seed=0, draws=4000)


def test_second_mode_warns():
    model = jb.Model({"x": dist.Mixture([0.5, 0.5], dist.Normal(np.array([-6.0, 6]), 1))})
    with pytest.warns(jb.ConvergenceWarning, match="poor"):
        jb.laplace(model, init={"x": 5}).sample(seed=0)


def test_funnel_has_large_pareto_k_unless_it_is_marginalized():
    model = jb.Model(
        {"v": dist.Normal(0, 3), "x": lambda v: dist.Normal(0, jnp.exp(v / 2)).expand(3)}
    )
    with pytest.warns(jb.ConvergenceWarning, match="Pareto k"):
        joint = approximate_target(jb.build_log_density(model), "unconstrained", None)
        assert joint.sample(seed=0).attrs["pareto_k"] > 0.7
    assert jb.laplace(model).log_evidence == pytest.approx(0, abs=1e-4)


def test_no_mode_is_error_that_names_parameter():
    with pytest.raises(jb.NoMaximumError, match=r"as p goes to an end.*unconstrained"):
        jb.laplace(COIN, {"k": 9}, scale="natural")
    model = jb.Model(
        {"slope": dist.Flat()}, {"y": lambda slope, x: dist.Bernoulli(logits=slope * x)}
    )
    with pytest.raises(jb.NoMaximumError, match="slope"):
        jb.laplace(model, {"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1]})
    result = jb.laplace(model, {"x": [-2, -1, 1, 2], "y": [0, 1, 0, 1]})
    assert special.expit(result.mode["slope"]) > 0.5
    with pytest.raises(jb.Error, match="improper"):
        _ = result.log_evidence


def test_singular_hessian_is_error_that_names_parameters():
    model = jb.Model(
        {"a": dist.Flat(), "b": dist.Flat()}, {"y": lambda a, b: dist.Normal(a + b, 1)}
    )
    with pytest.raises(jb.NotIdentifiedError, match="a, b"):
        jb.laplace(model, {"y": [0.5, 1.5]})


def test_invalid_input_raises_error():
    with pytest.raises(jb.InputError, match="scale must be"):
        jb.laplace(COIN, {"k": 6}, scale="log")
    with pytest.raises(jb.InputError, match="'n' is discrete"):
        jb.laplace(jb.Model({"n": dist.Poisson(3)}))


def test_periodic_copies_of_an_angle_are_not_tail_mass():
    model = jb.Model({"angle": dist.VonMises(0.5, 20)})
    assert jb.laplace(model, init={"angle": 0.4}).log_evidence == pytest.approx(0, abs=0.01)
