"""`batch=` gives each data set the result that it would get alone."""

import functools
import pickle
from pathlib import Path

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.model.batch import build_batch
from tests.results.models import COUNTS

LOGISTIC = jb.Model(
    {"beta": dist.Flat(shape=2)},
    {"y": lambda X, beta: dist.Bernoulli(logits=X @ beta)},
    derived={"odds": lambda beta: jnp.exp(beta[1])},
)
COUNT_ROWS = np.array([[3, 1, 4, 1], [5, 9, 2, 6], [0, 0, 0, 0]])


def simulate_logistic(count):
    rng = np.random.default_rng(0)
    X = np.stack([np.ones((count, 60)), rng.normal(size=(count, 60))], -1)
    return {"X": X, "y": 1.0 * (rng.logistic(size=(count, 60)) < X @ [0.3, 1.0])}


def test_fits_equal_statsmodels_across_blocks():
    data = simulate_logistic(1100)
    fit = jb.mle(LOGISTIC, data, batch=["X", "y"])
    assert fit.counts == {"converged": 1100} and fit.free_labels == ["beta[0]", "beta[1]"]
    for k in (0, 600, 1099):
        model = sm.Logit(data["y"][k], data["X"][k])
        expected = model.fit(disp=0)
        assert_allclose(fit.estimate["beta"][k], expected.params, 1e-7)
        assert_allclose(fit.stderr()["odds"][k], expected.bse[1] * np.exp(expected.params[1]), 1e-6)
        assert_allclose(fit.covariance()[k], expected.cov_params(), 1e-6)
        assert_allclose(
            fit.stderr("sandwich")["beta"][k], model.fit(disp=0, cov_type="HC0").bse, 1e-6
        )
        assert_allclose([fit.aic[k], fit.bic[k]], [expected.aic, expected.bic])
        assert_allclose(np.transpose(fit.interval()["beta"])[:, k], expected.conf_int(), 1e-6)
    pd.testing.assert_frame_equal(fit.summary().loc[1099], fit[-1].summary())


def test_failures_are_reported_by_index_and_affect_no_other_data_set():
    clean = simulate_logistic(1100)
    data = {name: x.copy() for name, x in clean.items()}
    data["y"][0, 5], data["y"][7, 1], data["X"][1099, 3, 1] = np.nan, 2.5, np.nan
    data["y"][3], data["X"][4, :, 1] = data["X"][3, :, 1] > 0, 1
    pattern = r"(?s)5 of 1,100.*invalid data: data sets 0, 7, 1099.*y\[5\].*maximum: data set 3"
    with pytest.warns(jb.ConvergenceWarning, match=pattern):
        fit = jb.mle(LOGISTIC, data, batch=["X", "y"])
    failed = [0, 3, 4, 7, 1099]
    assert list(fit.status[[3, 4, 7]]) == ["no maximum", "not identified", "invalid data"]
    assert "y[1] is 2.5" in fit.message[7] and "X[3, 1]" in fit.message[1099]
    assert np.isnan(fit.estimate["beta"][failed]).all()
    assert np.isnan(fit.stderr("sandwich")["beta"][failed]).all()
    expected = jb.mle(LOGISTIC, clean, batch=["X", "y"]).estimate["beta"]
    assert_array_equal(np.delete(fit.estimate["beta"], failed, 0), np.delete(expected, failed, 0))
    with pytest.raises(jb.NoMaximumError):
        fit[3]
    with pytest.raises(jb.InputError, match="Data set 7"):
        fit[7]


def test_masked_padding_serves_unequal_lengths():
    model = jb.Model(
        {"mu": dist.Flat(), "sigma": dist.Flat(supports.positive)},
        {"y": lambda mu, sigma, y: dist.Masked(dist.Normal(mu, sigma), y == y)},
    )
    y = np.array([[1, 2, np.nan, np.nan], [1, 5, 6, 9], [1e6, 3e6, 4e6, np.nan]])
    fit = jb.mle(model, {"y": y}, batch="y")
    assert_array_equal(fit.observations, [2, 4, 3])
    assert_allclose(fit.estimate["sigma"], np.nanstd(y, 1))
    assert_allclose(fit.stderr("expected")["mu"], np.nanstd(y, 1) / np.sqrt([2, 4, 3]))


def test_boundary_fits_are_saved_and_pickled(tmp_path):
    fit = jb.mle(COUNTS, {"x": COUNT_ROWS}, batch="x")
    assert list(fit.status) == ["converged", "converged", "boundary"]
    assert_allclose(fit.estimate["rate"], COUNT_ROWS.mean(1))
    assert_allclose(fit.stderr()["rate"], [0.75, 22**0.5 / 4, np.nan])
    fit.save(path := tmp_path / "fits")
    jb.load(path).save(path)
    stored = Path(__file__).with_name("stored_fits") / "batch.npz"
    assert repr(jb.load(path)) == repr(jb.load(stored)) == repr(fit)
    with pytest.raises(jb.Error, match=r"jb.load\(path, model\)"):
        jb.load(path).stderr("outer")
    for restored in jb.load(path, COUNTS), jb.load(stored, COUNTS), pickle.loads(pickle.dumps(fit)):
        assert_allclose(restored.stderr("outer")["rate"][1], fit[1].stderr("outer")["rate"])
    with pytest.raises(jb.InputError, match="does not match"):
        jb.load(path, COUNTS.replace(likelihood={"x": lambda rate: dist.Poisson(2 * rate)}))


def test_fixed_elements_follow_support_that_depends_on_data():
    model = jb.Model(
        {"mu": lambda limit: dist.Uniform(0, limit).expand(2)},
        {"y": lambda mu: dist.Normal(mu.sum(), 1)},
    )
    data = {"y": [4.0, 5.0, 6.0], "limit": [10, 20, 2]}
    with pytest.warns(jb.ConvergenceWarning, match=r"data set 2.*outside its support"):
        fit = jb.mle(model, data, batch=["y", "limit"], fixed={"mu[0]": 3})
    assert_allclose(fit.estimate["mu"], [[3, 1], [3, 2], [np.nan, np.nan]])
    assert_allclose(fit.covariance()[:2], np.ones((2, 1, 1)))
    with pytest.raises(jb.InputError, match="outside its support"):
        jb.mle(model, data, batch=["y", "limit"], init={"mu": -1})


def test_heavy_tailed_fits_avoid_local_maximum_at_start():
    model = jb.Model({"loc": dist.Flat()}, {"y": lambda loc: dist.Cauchy(loc, 0.1)})
    y = np.array([[0, 9.9, 10, 10.1], [0.1, -0.1, 0, 50]])
    assert_allclose(jb.mle(model, {"y": y}, batch="y").estimate["loc"], [10, 0], atol=0.01)


def test_prepare_is_applied_to_each_data_set():
    def prepare(data):
        if np.ptp(data["raw"]) == 0:
            raise ValueError("raw is constant")
        return {"x": data["raw"] - data["raw"].mean(), "y": data["y"]}

    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x, 1)}, prepare=prepare)
    data = {"raw": [[5, 5], [0, 2], [10, 14]], "y": np.array([0.0, 4.0])}
    with pytest.warns(jb.ConvergenceWarning, match="data set 0.*raw is constant"):
        assert_allclose(jb.mle(model, data, batch="raw").estimate["b"], [np.nan, 2, 1])


def test_groups_are_coded_alike_in_every_data_set():
    model = jb.Model(
        {"a": dist.Normal(0, 1)},
        {"y": lambda a, site: dist.Normal(a[site], 1)},
        dims={"a": "site"},
        groups="site",
    )
    data = {"site": [["s", "w"], ["n", "s"], ["n", None]], "y": [2.0, 4.0]}
    with pytest.warns(jb.ConvergenceWarning, match=r"data set 2.*site\[1\] is missing"):
        fit = jb.posterior_mode(model, data, batch="site")
    assert fit.free_labels == ["a[n]", "a[s]", "a[w]"]
    assert_allclose(fit.estimate["a"][:2], [[0, 1, 2], [1, 2, 0]], atol=1e-9)


def test_out_of_bounds_index_and_invalid_scale_are_found():
    model = jb.Model({"a": dist.Flat(shape=2)}, {"y": lambda a, k, s: dist.Normal(a[k], s)})
    data = {"k": [[0, 1], [0, 2], [-1, 0], [0, 0.5], [1, 0]], "s": [1, 1, 1, 1, -1], "y": [0.0, 1]}
    batch = build_batch(model, data, None, ["k", "s"])
    assert list(batch.errors) == [1, 2, 3, 4]
    assert_array_equal(batch.data["k"], [[0, 1]] * 5)


def test_prebuilt_density_and_bare_density():
    density = jb.build_log_density(COUNTS, {"x": COUNT_ROWS[0]})
    assert_allclose(jb.mle(density, {"x": COUNT_ROWS[:2]}, batch="x").estimate["rate"], [2.25, 5.5])
    stacked = jb.build_log_density(COUNTS, {"x": COUNT_ROWS[:2]})
    assert_allclose(jb.mle(stacked, batch="x").estimate["rate"], [2.25, 5.5])
    bare = jb.Density(lambda x, data: -((x - data["center"]) ** 2) / 2, init=1.0)
    result = jb.laplace(bare, {"center": [3, 4]}, batch="center")
    assert_allclose(result.mode["x"], [3, 4])
    assert_allclose(result.log_evidence, np.log(2 * np.pi) / 2)


@pytest.mark.parametrize("scale, shift", [("unconstrained", 0), ("natural", 1)])
def test_laplace_equals_its_closed_form(scale, shift):
    """The posterior is Gamma(a, 5). The expansion is that of x^c exp(−5 x), in log x or in x."""
    result = jb.laplace(COUNTS, {"x": COUNT_ROWS}, scale=scale, batch="x")
    c = 2 + COUNT_ROWS.sum(1) - shift
    variance = c / 25 if shift else 1 / c
    log_joint = c * np.log(c / 5) - c - special.gammaln(COUNT_ROWS + 1).sum(1)
    assert_allclose(result.log_evidence, log_joint + np.log(2 * np.pi * variance) / 2)
    assert_allclose(result.covariance()[:, 0, 0], variance)
    restored = pickle.loads(cloudpickle.dumps(result))
    pd.testing.assert_frame_equal(restored.summary().loc[1], restored[1].summary())


def test_laplace_reports_mode_on_boundary_and_an_improper_prior():
    model = COUNTS.replace(prior={"rate": dist.Flat(supports.positive)})
    with pytest.warns(jb.ConvergenceWarning, match="no maximum: data set 2"):
        result = jb.laplace(model, {"x": COUNT_ROWS}, scale="natural", batch="x")
    assert_array_equal(np.isnan(result.log_normaliser), [False, False, True])
    with pytest.raises(jb.Error, match="improper"):
        _ = result.log_evidence


@pytest.mark.parametrize(
    "data, names, message",
    [
        ({"x": COUNT_ROWS}, "y", "batch names 'y'"),
        ({"x": COUNT_ROWS}, [], "at least one"),
        ({"x": 3}, "x", "leading axis"),
        ({"x": COUNT_ROWS, "z": [1]}, ["x", "z"], "leading axis"),
        ({"x": [[1], [1, 2]]}, "x", "dist.Masked"),
        ({"x": [1], "z": [1]}, "z", "reads none"),
        ({"x": -1 - COUNT_ROWS}, "x", "All 3 data sets"),
    ],
)
def test_invalid_batches_raise(data, names, message):
    with pytest.raises(jb.InputError, match=message):
        jb.mle(COUNTS, data, batch=names)


def test_fixed_value_outside_support_of_one_data_set_is_reported():
    model = jb.Model({"t": lambda low: dist.Uniform(low, 10)}, {"y": lambda t: dist.Normal(t, 1)})
    with pytest.warns(jb.ConvergenceWarning):
        fit = jb.mle(model, {"low": [0, 5.0], "y": 6.0}, batch="low", fixed={"t": 3.0})
    assert fit.status.tolist() == ["converged", "not converged"]


def test_labels_of_invalid_data_set_are_dropped():
    model = jb.Model(
        {"a": dist.Flat()}, {"y": lambda a, g: dist.Normal(a[g], 1)}, dims={"a": "g"}, groups=["g"]
    )
    data = {"g": [["a", "b"], ["b", "a"], ["a", "z"]], "y": [[1, 2], [3, 4], [np.nan, 0]]}
    with pytest.warns(jb.ConvergenceWarning):
        fit = jb.mle(model, data, batch=["g", "y"])
    assert_allclose(fit.estimate["a"], [[1, 2], [4, 3], [np.nan, np.nan]])


def test_prepare_may_return_new_sparse_matrix():
    model = jb.Model(
        {"b": dist.Flat(shape=2)},
        {"y": lambda X, b: dist.Normal(X @ b, 1)},
        prepare=lambda data: {**data, "X": 2 * data["X"]},
    )
    y = np.arange(6.0).reshape(3, 2)
    fit = jb.mle(model, {"X": sparse.eye_array(2), "y": y}, batch="y")
    assert_allclose(fit.estimate["b"], y / 2, atol=1e-9)


@pytest.mark.parametrize("fit", [jb.mle, functools.partial(jb.sample, seed=0, method=jb.Gibbs())])
def test_load_rejects_model_that_agrees_only_on_first_data_set(fit, tmp_path):
    model, other = (
        jb.Model({"b": dist.Normal(0, 5)}, {"y": lambda b, x, k=k: dist.Normal(b * x**k, 1)})
        for k in (1, 2)
    )
    density = jb.build_log_density(model, {"x": 7.0, "y": np.ones(4)})
    fit(density, {"x": [1.0, 2.0, 3.0]}, batch="x").save(tmp_path / "batch")
    assert jb.load(tmp_path / "batch", density).counts == {"converged": 3}
    with pytest.raises(jb.InputError, match="does not match"):
        jb.load(tmp_path / "batch", other)
