"""Simulated and resampled estimates against their exact distributions."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

COUNTS = jb.Model(
    {"rate": dist.Flat(supports.positive)},
    {"x": lambda rate: dist.Poisson(rate)},
    {"p_zero": lambda rate: jnp.exp(-rate)},
)
LINE = jb.Model({"b": dist.Flat(shape=2)}, {"y": lambda b, x: dist.Normal(b[0] + b[1] * x, 1)})


def simulate(rate, replicates, seed=0):
    data = {"x": np.zeros(20)}
    return jb.sampling_distribution(
        COUNTS, data, at={"rate": rate}, replicates=replicates, seed=seed
    )


def test_standardised_poisson_estimate_approaches_normal():
    distances = []
    for rate in (0.5, 500):
        z = np.sqrt(20 / rate) * (simulate(rate, 4000).estimate["rate"] - rate)
        distances.append(stats.kstest(z, "norm").statistic)
    assert distances[1] < stats.kstwo(4000).ppf(0.999) < distances[0]


def test_boundary_replicates_are_counted_and_coverage_is_exact():
    result, totals = simulate(0.1, 1000), np.arange(1, 40)
    rate, is_zero = result.estimate["rate"], result.status == "boundary"
    assert_array_equal(is_zero, rate == 0)
    assert stats.binomtest(is_zero.sum(), 1000, np.exp(-2)).pvalue > 0.001
    assert result.counts == {"converged": 1000 - is_zero.sum(), "boundary": is_zero.sum()}
    assert_allclose(result.stderr()["rate"], np.where(is_zero, np.nan, np.sqrt(rate / 20)), 1e-6)
    assert_allclose(result.estimate["p_zero"], np.exp(-rate))
    exact = stats.poisson(2).pmf(totals) @ (abs(totals - 2) <= 1.959964 * np.sqrt(totals))
    assert abs(result.coverage()["rate"] - exact) < 4 * result.coverage_error()["rate"] < 0.05
    assert result.summary().loc["rate", "mean"] == pytest.approx(rate.mean())
    x, density = result.plot("rate").lines[0].get_data()
    assert_allclose(density, stats.norm(0.1, (0.1 / 20) ** 0.5).pdf(x))


def test_replicates_depend_only_on_seed():
    few, many, other = simulate(3, 5), simulate(3, 1500), simulate(3, 5, seed=1)
    assert_array_equal(few.estimate["rate"], many.estimate["rate"][:5])
    assert not np.array_equal(few.estimate["rate"], other.estimate["rate"])


def test_separated_replicates_are_counted_as_misses():
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Bernoulli(logits=b * x)})
    x = np.array([-2.0, -1, 1, 2])
    result = jb.sampling_distribution(model, {"x": x}, at={"b": 1}, replicates=200, seed=0)
    failed = result.status == "no maximum"
    probability = np.prod(stats.logistic.cdf(abs(x))) + np.prod(stats.logistic.sf(abs(x)))
    assert stats.binomtest(failed.sum(), 200, probability).pvalue > 0.001
    assert_array_equal(np.isnan(result.estimate["b"]), failed)
    assert result.coverage(0.99999)["b"] == pytest.approx(1 - failed.mean())
    assert "no maximum" in repr(result)


def test_misspecified_fixed_element_biases_estimate():
    x = np.arange(10.0)
    options = {"at": {"b": [2, 1]}, "fixed": {"b[0]": 0}, "replicates": 400, "seed": 0}
    b = jb.sampling_distribution(LINE, {"x": x}, **options).estimate["b"]
    assert_array_equal(b[:, 0], 0)
    assert (
        stats.kstest(b[:, 1], stats.norm(1 + 2 * x.sum() / (x @ x), (x @ x) ** -0.5).cdf).pvalue
        > 0.001
    )


def test_autoregression_cannot_be_simulated():
    model = jb.Model({"a": dist.Flat()}, {"y": lambda a, y: dist.Normal(a * jnp.roll(y, 1), 1)})
    with pytest.raises(jb.Error, match="own observed value"):
        jb.sampling_distribution(model, {"y": [1.0, 2, 3]}, at={"a": 0.5}, seed=0)


def test_replicates_beyond_memory_raise_error():
    model = LINE.replace(derived={"mean": lambda b, x: b[0] + b[1] * x})
    with pytest.raises(jb.InputError, match="keep="):
        jb.sampling_distribution(
            model, {"x": np.ones(20_000)}, at={"b": 0}, replicates=10**9, seed=0
        )


def test_bootstrap_of_mean_has_its_exact_variance():
    x = np.random.default_rng(0).negative_binomial(2, 0.2, 20)
    result = jb.bootstrap(COUNTS, {"x": x}, replicates=4000, seed=0)
    rate = result.estimate["rate"]
    assert_allclose(20 * rate, np.round(20 * rate))
    assert result.stderr()["rate"] == pytest.approx(x.std() / 20**0.5, rel=4 / 8000**0.5)
    assert_allclose(result.interval(0.9)["rate"], np.sort(rate)[[199, -200]])
    pivots = np.sort((x.mean() - rate) / np.sqrt(rate))[[199, -200]]
    assert_allclose(
        result.interval(0.9, "studentized")["rate"], x.mean() + x.mean() ** 0.5 * pivots
    )
    assert result.summary().loc["rate", "estimate"] == pytest.approx(x.mean())

    frame = pd.DataFrame({"x": x, "ward": np.repeat(list("abcde"), 4)})
    labels = frame["ward"].sample(frac=1, random_state=0)
    clustered = jb.bootstrap(COUNTS, frame, replicates=4000, seed=0, clusters=labels)
    expected = x.reshape(5, 4).mean(1).std() / 5**0.5
    assert clustered.stderr()["rate"] == pytest.approx(expected, rel=4 / 8000**0.5)


def test_failed_resamples_widen_interval():
    data = {"x": [0, 0, 0, 0, 0, 0, 0, 1, 1, 1], "y": np.arange(10.0)}
    with pytest.warns(jb.ConvergenceWarning, match="not identified"):
        result = jb.bootstrap(LINE, data, replicates=400, seed=0)
    assert stats.binomtest(result.counts["not identified"], 400, 0.7**10 + 0.3**10).pvalue > 0.001
    assert np.isnan(result.stderr()["b"]).all()
    assert np.isfinite(result.interval(0.8)["b"]).all()
    assert np.isinf(result.interval(0.99)["b"]).all()


def test_censoring_cannot_be_simulated():
    distribution = {"x": lambda rate, lost: dist.Censored(dist.Exponential(rate), is_right=lost)}
    with pytest.raises(jb.Error, match="censored"):
        jb.sampling_distribution(
            COUNTS.replace(likelihood=distribution), {"lost": [0, 1]}, at={"rate": 1}, seed=0
        )
