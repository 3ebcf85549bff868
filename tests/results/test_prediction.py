import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density

HOUSES = jb.Model(
    prior={"mu": dist.Normal(0, 3), "b": dist.Normal(0, 1), "a": lambda mu: dist.Normal(mu, 2)},
    derived={"mean": lambda a, b, county, x: a[county] + b * x},
    likelihood={"y": lambda mean, sigma: dist.Normal(mean, sigma)},
    dims={"a": "county", "y": "house", "mean": "house"},
    groups=["county"],
)
DATA = {"county": ["v", "u", "v"], "x": [0.0, 1, 2], "y": [0.1, 0.2, 0.3], "sigma": 0.5}


def assert_normal(x, loc, scale):
    assert stats.kstest(np.ravel((x - loc) / scale), "norm").pvalue > 0.001


@pytest.fixture(scope="module")
def fit():
    """Any draws will do: predictions are checked given them."""
    rng, shape = np.random.default_rng(0), (2, 500)
    values = {"mu": rng.normal(9, 1, shape), "b": rng.normal(size=shape)}
    values["a"] = rng.normal([-5, 5], 1, (*shape, 2))
    return jb.Draws.from_target(
        build_log_density(HOUSES, DATA, {"house": ["h1", "h2", "h3"]}), values
    )


def test_prior_predictive():
    draws = jb.prior_predictive(HOUSES, DATA, seed=0, draws=2000)
    assert draws["y"].shape == (1, 2000, 3)
    assert_normal(draws["a"], draws["mu"][..., None], 2)
    assert_normal(draws["y"][..., 2], 0, np.sqrt(9 + 4 + 4 + 0.25))
    assert_array_equal(draws["y"], jb.prior_predictive(HOUSES, DATA, seed=0, draws=2000)["y"])
    assert not np.any(draws["y"] == jb.prior_predictive(HOUSES, DATA, seed=1, draws=2000)["y"])
    tree = draws.to_arviz()
    assert set(tree["prior"]) >= {"mu", "a", "mean"}
    assert tree["prior_predictive"]["y"].dims == ("chain", "draw", "house")


def test_posterior_predictive_on_fitted_data(fit):
    predicted = fit.predict(seed=0)
    mean = fit["a"][..., [1, 0, 1]] + fit["b"][..., None] * [0, 1, 2]
    assert_allclose(predicted["mean"], mean)
    assert_normal(predicted["y"], mean, 0.5)
    tree = predicted.to_arviz(log_likelihood=True)
    assert list(tree["posterior_predictive"]["house"]) == ["h1", "h2", "h3"]
    assert_array_equal(tree["observed_data"]["y"], DATA["y"])
    assert_allclose(tree["log_likelihood"]["y"], stats.norm.logpdf(DATA["y"], mean, 0.5))
    assert "y" in az.plot_ppc_dist(tree, kind="ecdf", num_samples=3).viz["plot"]
    plt.close("all")


def test_new_rows_use_fitted_group_codes(fit, tmp_path):
    rows = pd.DataFrame({"county": ["v", "v"], "x": [10, 20], "note": ["", ""]}, index=[7, 3])
    predicted = fit.predict(rows, seed=0, coords={"house": rows.index})
    assert_normal(predicted["y"], fit["a"][..., 1:] + fit["b"][..., None] * [10, 20], 0.5)
    tree = predicted.to_arviz()
    assert list(tree["predictions"]["house"]) == [7, 3]
    assert_array_equal(tree["predictions_constant_data"]["x"], [10, 20])
    predicted.save(tmp_path / "new.nc")
    loaded = jb.load(tmp_path / "new.nc", HOUSES)
    for name in predicted:
        assert_array_equal(loaded[name], predicted[name])


def test_unseen_labels_require_new_groups(fit):
    rows = {"county": ["new", "u", "new"], "x": [0.0, 0, 0]}
    with pytest.raises(jb.InputError, match=r"'new', which the fit did not see.*new_groups=True"):
        fit.predict(rows, seed=0)
    predicted = fit.predict(rows, seed=0, new_groups=True)
    assert list(predicted.coords["county"]) == ["u", "v", "new"]
    assert_array_equal(predicted["a"][..., :2], fit["a"])
    assert_normal(predicted["a"][..., 2], fit["mu"], 2)
    assert_normal(predicted["y"], predicted["a"][..., [2, 0, 2]], 0.5)


def test_missing_predictors_do_not_default_to_fitted_rows(fit):
    with pytest.raises(jb.InputError, match="needs 'x'"):
        fit.predict({"county": ["u", "u", "u"]}, seed=0)
    with pytest.raises(jb.InputError, match="Did you mean 'sigme'"):
        fit.predict({"county": ["u"], "x": [0.0], "sigme": 2.0}, seed=0)


def test_per_row_effect_is_drawn_anew():
    model = jb.Model(
        {"b": dist.Normal(0, 1), "e": lambda b, x: dist.Normal(b * x, 1)},
        {"y": lambda e: dist.Normal(e, 1)},
    )
    b = np.random.default_rng(0).normal(size=(1, 1000))
    old = build_log_density(model, {"x": [1.0, 2], "y": [0.0, 0]})
    draws = jb.Draws.from_target(old, {"b": b, "e": np.zeros((1, 1000, 2))})
    for x, redraw in [([5.0, 6], ()), ([5.0, 6, 7], ()), ([5.0, 6, 7], "e")]:
        predicted = draws.predict({"x": x}, seed=0, redraw=redraw)
        assert_normal(predicted["y"], b[..., None] * x, 2**0.5)


def test_absent_observation_is_simulated_for_its_dependents():
    model = jb.Model(
        {"mu": dist.Normal(0, 1)},
        {"z": lambda y: dist.Normal(2 * y, 0.1), "y": lambda mu, x: dist.Normal(mu + x, 1)},
        derived={"residual": lambda y, mu, x: y - mu - x},
    )
    draws = jb.prior_predictive(model, {"x": [0.0, 5]}, seed=0)
    assert_normal(draws["z"], 2 * draws["y"], 0.1)
    assert_normal(draws["residual"], 0, 1)


def test_modelled_covariate_is_conditioned_on():
    model = jb.Model(
        {"b": dist.Normal(0, 1)},
        {"x": dist.Normal(0, 1), "y": lambda b, x: dist.Normal(b * x, 1)},
        impute="x",
    )
    old, b = build_log_density(model, {"x": [1, np.nan], "y": [0.0, 0]}), np.full((1, 1000), 2.0)
    draws = jb.Draws.from_target(old, {"b": b, "x_missing": np.full((1, 1000, 1), 7.0)})
    assert_normal(draws.predict(seed=0)["y"], np.array([2, 14]), 1)
    assert_normal(draws.predict({"x": [50.0, 60, 70]}, seed=0)["y"], np.array([100, 120, 140]), 1)


def test_frame_determines_row_count():
    model = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})
    x = jb.prior_predictive(model, pd.DataFrame({"id": range(5)}), seed=0, draws=4000)["x"]
    assert x.shape == (1, 4000, 5)
    assert np.mean(x[..., 0] == 0) == pytest.approx(0.25, abs=0.025)


def test_entries_see_every_simulated_row(tmp_path):
    model = jb.Model(
        {"rate": dist.Gamma(2, 1)},
        {"x": lambda rate: dist.Poisson(rate), "y": lambda x: dist.Normal(x, 1)},
        derived={"total": lambda x: jnp.sum(x), "double": lambda x: 2 * x},
    )
    draws = jb.prior_predictive(model, pd.DataFrame({"id": range(5)}), seed=0, draws=200)
    assert_array_equal(draws["total"], draws["x"].sum(-1))
    assert_normal(draws["y"], draws["x"], 1)
    draws.save(tmp_path / "prior.nc")
    assert_array_equal(jb.load(tmp_path / "prior.nc", model)["double"], 2 * draws["x"])


@pytest.mark.parametrize(
    "prior, likelihood, message",
    [
        (dist.Flat(), lambda s: dist.Normal(s, 1), "'s' is improper"),
        (dist.Normal(0, 1), lambda s: dist.Normal(0, s), "'y' cannot be simulated: in .* of 1000"),
        (dist.Normal(0, 1), lambda s, y: dist.Normal(s * jnp.roll(y, 1), 1), "its own"),
    ],
)
def test_invalid_simulation_raises(prior, likelihood, message):
    with pytest.raises(jb.Error, match=message):
        jb.prior_predictive(jb.Model({"s": prior}, {"y": likelihood}), {"y": [1.0, 2]}, seed=0)


@pytest.mark.parametrize("center", [jnp.mean, jnp.min, jnp.median])
def test_changed_row_reduction_raises(center):
    model = jb.Model(
        {"b": dist.Flat()},
        {"y": lambda b, x, Z: dist.Normal(b * (x - center(x)) + Z.sum(1), 1)},
    )
    data = {"x": [1.0, 2], "Z": np.zeros((2, 2)), "y": [0.0, 0]}
    draws = jb.Draws.from_target(build_log_density(model, data), {"b": np.ones((1, 500))})
    with pytest.raises(jb.InputError, match="the distribution of 'y'"):
        draws.predict(data | {"x": [5.0, 6]}, seed=0)
    if center is jnp.mean:
        assert_normal(
            draws.predict(data | {"Z": np.ones((2, 2))}, seed=0)["y"], np.array([1.5, 2.5]), 1
        )


def test_empty_observation_column_is_ignored(fit):
    rows = pd.DataFrame({"county": ["v", "v"], "x": [10, 20]})
    expected = fit.predict(rows, seed=0)["y"]
    assert_array_equal(fit.predict(rows.assign(y=np.nan), seed=0)["y"], expected)


def test_changed_matrix_columns_raise(tmp_path):
    model = jb.Model({"b": dist.Flat()}, {"y": lambda X, b: dist.Normal(X @ b, 1)}, dims={"b": "k"})
    data = {"X": pd.DataFrame({"u": [1.0], "v": [2.0]}), "y": [0.0]}
    assert build_log_density(model, data, {"k": ["v", "u"]}).data["X"].tolist() == [[2, 1]]
    jb.Draws.from_target(
        build_log_density(model, data, {"k": ["u", "v"]}), {"b": np.ones((1, 1, 2))}
    ).save(tmp_path / "a")
    with pytest.raises(jb.InputError, match="has the columns u, w, but had u, v"):
        jb.load(tmp_path / "a", model).predict({"X": data["X"].rename(columns={"v": "w"})}, seed=0)


def test_new_groups_with_sum_to_zero_effects_raise():
    model = jb.Model(
        {"z": dist.Normal(0, 1)},
        {"y": lambda z, g: dist.Normal((z - z.mean())[g], 1)},
        dims={"z": "g"},
        groups="g",
    )
    draws = jb.Draws.from_target(
        build_log_density(model, {"g": [1, 2], "y": [0.0, 0]}), {"z": np.ones((1, 200, 2))}
    )
    assert_normal(draws.predict({"g": [2]}, seed=0)["y"], 0, 1)
    with pytest.raises(jb.InputError, match="changes the distribution of 'y' for the fitted"):
        draws.predict({"g": [1, 3]}, seed=0, new_groups=True)


def build_series_draws(mean):
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, t: dist.Normal(b * mean(t), 1e-9)})
    return jb.Draws.from_target(
        build_log_density(model, {"t": [3.0, 4, 8], "y": [0.0, 0, 0]}), {"b": np.ones((1, 1))}
    )


@pytest.mark.parametrize(
    ("mean", "same", "expected"),
    [
        (lambda t: t - t[0], [3.0, 9], [0, 6]),
        (lambda t: t - t[-1], [8.0], [0]),
        (lambda t: t - t.mean(), [0.0, 10], [-5, 5]),
    ],
)
def test_new_rows_must_preserve_row_reductions(mean, same, expected):
    draws = build_series_draws(mean)
    assert draws.predict({"t": same}, seed=0)["y"][0, 0] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(jb.InputError, match="the distribution of 'y'"):
        draws.predict({"t": [9.0, 10]}, seed=0)


def test_observed_group_is_predicted_for_each_row():
    model = jb.Model(
        {"p": dist.Dirichlet(np.ones(2))}, {"c": lambda p: dist.Categorical(p)}, groups="c"
    )
    target = build_log_density(model, {"c": ["a", "b"]})
    draws = jb.Draws.from_target(target, {"p": np.array([[[0.0, 1.0]]])})
    assert draws.predict(pd.DataFrame({"id": range(3)}), seed=0)["c"].tolist() == [[[1, 1, 1]]]
