"""Labelled data are matched by dim and label, or raise `InputError` where that is ambiguous."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model.batch import build_batch

SITES, YEARS, SHUFFLE = ["a", "b", "c"], [2001, 2002, 2003], [2, 0, 1]
X = xr.DataArray(np.random.default_rng(0).normal(size=(3, 3)), {"site": SITES, "year": YEARS})
Y = X.copy(data=np.random.default_rng(1).normal(size=(3, 3)))
U = pd.Series([1.0, 2.0, 4.0], SITES)
LINE = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x, 1)})
PANEL = jb.Model(
    prior={"a": dist.Normal(0, 1)},
    likelihood={"y": lambda a, x: dist.Normal(a[:, None] + x, 1)},
    dims={"a": "site"},
)
GROUPED = jb.Model(
    prior={"a": lambda u: dist.Normal(u, 1)},
    likelihood={"y": lambda a, g: dist.Normal(a[g], 1)},
    dims={"a": "g"},
    groups="g",
)
GROUPED_DATA = {"g": list("cabc"), "y": [0.0, 1, 2, 3], "u": U}
DESIGN = jb.Model({"b": dist.Flat(shape=2)}, {"y": lambda b, X: dist.Normal(X @ b, 1)})
MATRIX = pd.DataFrame({"p": [1.0, 2, 3], "q": [0.0, 5, 1]})
DENSITY = jb.Density(lambda b, data: -jnp.sum((data["y"] - b * data["x"]) ** 2), init=0.0)


def shuffle(array):
    return array.isel(dict.fromkeys(array.dims, SHUFFLE)).T


@pytest.mark.parametrize(
    "data",
    [
        xr.Dataset({"x": X.T, "y": Y}),
        xr.Dataset({"x": X.T, "y": Y}).drop_vars(["site", "year"]),
        {"x": shuffle(X), "y": Y},
        {"x": shuffle(X).T.to_pandas(), "y": Y.to_pandas()},
        {"x": shuffle(X).T.to_pandas(), "y": Y},
        {"x": X.to_numpy(), "y": Y},
    ],
)
def test_panel_follows_the_observation(data):
    density = jb.build_log_density(LINE, data)
    assert_array_equal(density.data["x"], X)
    assert_array_equal(density.data["y"], Y)


@pytest.mark.parametrize("data", [{"y": Y, "x": shuffle(X)}, {"x": U[::-1] ** 2, "y": U}])
def test_bare_density_is_aligned(data):
    expected = -float(((data["y"] - data["x"]) ** 2).sum())  # xarray and pandas align by label.
    assert jb.build_log_density(DENSITY, data)([1.0]) == pytest.approx(expected)


def test_nested_frames_of_a_bare_density_are_aligned():
    density = jb.Density(lambda b, data: -b * data[0]["u"] @ data[1]["v"], init=0.0)
    frames = U.to_frame("u"), U[::-1].to_frame("v")
    assert jb.build_log_density(density, frames)([1.0]) == pytest.approx(-U @ U)


def test_polars_column_names_match_numeric_coordinates():
    x = pl.DataFrame({str(year): X.sel(year=year).data[:2] for year in YEARS[::-1]})
    assert_array_equal(jb.build_log_density(LINE, {"x": x, "y": Y[:2]}).data["x"], X[:2])


def test_reordered_rows_of_an_unlabelled_parameter_are_not_predicted():
    model = jb.Model({"a": dist.Flat(shape=3)}, {"y": lambda a, x: dist.Normal(a, x)})
    density = jb.build_log_density(model, {"x": U, "y": U})
    with pytest.raises(jb.InputError, match="'a' has a fixed size"):
        jb.Draws.from_target(density, {"a": np.ones((1, 1, 3))}).predict({"x": U[::-1]}, seed=0)


def test_multi_index_matches_in_any_order_of_levels():
    x = X.to_series().swaplevel().sort_index()
    density = jb.build_log_density(LINE, {"x": x, "y": Y.to_series()})
    assert_array_equal(density.data["x"], X.to_numpy().ravel())


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X.assign_coords(site=list("abd")), Y, "lacks c and adds d"),
        (X.isel(site=[0, 1]), Y, "lacks c"),
        (X.isel(year=0, drop=True), Y, "combine the dim 'year' with the dim 'site'"),
        (
            X.rename(year="month").assign_coords(month=[1, 2, 3]),
            Y,
            "combine the dim 'year' with the dim 'month'",
        ),
        (X.T.to_pandas(), Y.to_pandas(), "appears to combine"),
        (X.T.to_pandas(), Y, "has the labels of|appears to combine"),
        (U, Y.to_pandas(), "appears to combine"),
        (U.set_axis(list("aab")), U.set_axis(list("aba")), "labels repeat"),
        (pd.Series(U.to_numpy()), U.set_axis(SHUFFLE), "a default 0, 1"),
        (U.set_axis(list("bad")), U, "differ in some rows"),
        ([U, U[::-1]], np.zeros((2, 3)), "items of 'x'"),
    ],
)
def test_ambiguous_labels_raise_input_error(x, y, message):
    with pytest.raises(jb.InputError, match=message):
        jb.build_log_density(LINE, {"x": x, "y": y})


def test_unlabelled_entry_prevents_reordering():
    model = LINE.replace(likelihood={"y": lambda b, x, z: dist.Normal(b * x + z, 1)})
    with pytest.raises(jb.InputError, match="'z' has the same length but no labels"):
        jb.build_log_density(model, {"x": U[::-1], "y": U, "z": np.zeros(3)})


def test_explicit_broadcasting_is_accepted_for_equal_lengths():
    model = LINE.replace(likelihood={"y": lambda b, x: dist.Normal(b * x[:, None], 1)})
    actual = jb.log_likelihood(model, xr.Dataset({"x": X[:, 0], "y": Y}), at={"b": 1.0})
    assert actual == pytest.approx(stats.norm.logpdf(Y - X[:, 0]).sum())


def test_parameter_broadcast_along_another_dim_raises_input_error():
    with pytest.raises(jb.InputError, match="appears to combine"):
        jb.build_log_density(PANEL, xr.Dataset({"x": X, "y": Y.T}))


def test_declared_dims_and_coords_set_the_order():
    model = PANEL.replace(dims={"y": ("site", "year")})
    density = jb.build_log_density(model, {"x": X, "y": shuffle(Y)}, {"site": SITES, "year": YEARS})
    assert_array_equal(density.data["y"], Y)
    assert_array_equal(density.data["x"], X)


def test_observation_without_dims_is_not_reordered():
    model = jb.Model({"a": dist.Flat()}, {"y": lambda a: dist.Normal(a, 1)}, dims={"a": "site"})
    frame, coords = U[::-1].to_frame("y"), {"site": SITES}
    with pytest.raises(jb.InputError, match="name the axis in dims="):
        jb.build_log_density(model, frame, coords)
    density = jb.build_log_density(model.replace(dims={"y": "site"}), frame, coords)
    assert_array_equal(density.data["y"], U)


def test_sorted_frame_keeps_its_row_order():
    frame = pd.DataFrame({"x": [2.0, 0, 1], "y": [5.0, 3, 4]}).sort_values("x")
    density = jb.build_log_density(LINE.replace(dims={"y": "t"}), frame, {"t": range(3)})
    assert_array_equal(density.data["y"], [3, 4, 5])


def test_frame_indexed_by_its_group_keeps_its_row_order():
    model = GROUPED.replace(prior={"a": dist.Normal(0, 1)})
    frame = pd.DataFrame({"g": list("cab"), "y": [4.0, 1, 2]}, list("cab"))
    assert_array_equal(jb.build_log_density(model, frame).data["y"], [4, 1, 2])


def test_dataset_supplies_dims_and_coords(tmp_path):
    density = jb.build_log_density(PANEL, xr.Dataset({"x": X.T, "y": Y}))
    assert density.get_labels("a") == ["a[a]", "a[b]", "a[c]"]
    draws = jb.Draws.from_target(density, {"a": 1000 * U.to_numpy()[None, None]})
    xr.testing.assert_equal(draws.to_arviz().observed_data["y"], Y)
    draws.save(tmp_path / "draws.nc")
    new_data = xr.Dataset({"x": shuffle(X).isel(year=[0, 1])})
    for restored in (jb.load(tmp_path / "draws.nc", PANEL), pickle.loads(pickle.dumps(draws))):
        y = restored.predict(new_data, seed=0).to_arviz().predictions["y"][0, 0]
        assert y["year"].to_numpy().tolist() == [2003, 2001]
        assert_allclose(y.sel(site=SITES, year=2001), 1000 * U, atol=10)


def test_dataset_coordinates_code_a_group():
    variables = {"g": ("row", list("cabc")), "y": ("row", np.zeros(4)), "u": ("site", U[::-1])}
    density = jb.build_log_density(
        GROUPED.replace(dims={"a": "site"}), xr.Dataset(variables, {"site": SITES[::-1]})
    )
    assert_array_equal(density.data["u"][density.data["g"]], U[list("cabc")])


def test_group_level_series_follows_the_labels():
    density = jb.build_log_density(GROUPED, GROUPED_DATA | {"u": U[::-1]})
    assert_array_equal(density.data["u"], U)


def test_group_of_a_group_follows_the_labels():
    model = jb.Model(
        prior={"a": dist.Normal(0, 1)},
        likelihood={"y": lambda a, g, region: dist.Normal(a[region][g], 1)},
        dims={"a": "region"},
        groups=["g", "region"],
    )
    data = GROUPED_DATA | {"region": pd.Series({"c": "east", "a": "west", "b": "west"})}
    assert jb.build_log_density(model, data).data["region"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("value", [U[::-1], xr.DataArray(U[::-1], dims="g")])
def test_values_follow_the_labels(value, tmp_path):
    model = GROUPED.replace(
        prior={"s": dist.HalfNormal(1)}, likelihood={"y": lambda a, g, s: dist.Normal(a[g], s)}
    )
    density = jb.build_log_density(model, GROUPED_DATA)
    residuals = GROUPED_DATA["y"] - U[GROUPED_DATA["g"]]
    actual = jb.log_likelihood(density, at={"a": value, "s": 1.0})
    assert actual == pytest.approx(stats.norm.logpdf(residuals).sum())
    assert_array_equal(density.get_initial_values({"a": value})["a"], U)
    fit = jb.mle(density, fixed={"a": value})
    assert fit.estimate["s"] == pytest.approx(np.sqrt(np.mean(residuals**2)))
    with pytest.raises(jb.InputError, match="lacks c"):
        density.get_initial_values({"a": U.set_axis(list("abd"))})


def test_coefficients_and_new_matrices_follow_the_column_names():
    density = jb.build_log_density(DESIGN, {"X": MATRIX, "y": np.zeros(3)})
    assert density.get_initial_values({"b": pd.Series({"q": 2, "p": 1})})["b"].tolist() == [1, 2]
    swapped = pl.from_pandas(MATRIX[["q", "p"]])
    assert_array_equal(density.replace_data({"X": swapped}).data["X"], MATRIX)
    draws = jb.Draws.from_target(density, {"b": np.array([[[1000.0, 0]]])})
    assert_allclose(draws.predict({"X": swapped}, seed=0)["y"][0, 0], 1000 * MATRIX["p"], atol=10)
    with pytest.raises(jb.InputError, match="has the columns p, r"):
        density.replace_data({"X": MATRIX.rename(columns={"q": "r"})})


@pytest.mark.parametrize("model", [LINE, DENSITY])
def test_replace_data_follows_the_remaining_entries(model):
    density = jb.build_log_density(model, {"x": U.to_numpy(), "y": U})
    assert_array_equal(density.replace_data({"y": 2 * U[::-1]}).data["y"], 2 * U)
    assert_array_equal(density.replace_data({"x": U[::-1], "y": U[::-1]}).data["y"], U[::-1])
    panel = jb.build_log_density(model, {"x": X, "y": Y})
    assert_array_equal(panel.replace_data({"x": shuffle(Y)}).data["x"], Y)


def test_prediction_rows_in_two_orders_raise_input_error():
    model = LINE.replace(likelihood={"y": lambda b, x, z: dist.Normal(b * x + z, 1)})
    density = jb.build_log_density(model, dict.fromkeys("xyz", np.zeros(3)))
    with pytest.raises(jb.InputError, match="which order the results should have"):
        jb.Draws.from_target(density, {"b": np.ones((1, 1))}).predict(
            {"x": U, "z": U[::-1]}, seed=0
        )


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.to_pandas()])
def test_batch_matches_data_sets_and_rows(convert):
    data = {"y": convert(Y), "x": convert(shuffle(X).T)}
    assert_array_equal(build_batch(LINE, data, None, ["x", "y"]).data["x"], X)
    shared = build_batch(LINE, data | {"x": convert(X[0, ::-1])}, None, "y")
    assert_array_equal(shared.target.data["x"], X[0])
    density = jb.build_log_density(LINE, {"x": convert(X[0]), "y": convert(Y[0])})
    assert_array_equal(build_batch(density, {"y": convert(Y[:, ::-1])}, None, "y").data["y"], Y)


def test_batch_with_different_leading_dims_raises_input_error():
    with pytest.raises(jb.InputError, match="same leading dim"):
        build_batch(LINE, {"x": X.T, "y": Y}, None, ["x", "y"])


def test_covariance_matrix_and_means_are_read_by_label():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["x", "y"])
    covariance = dict(frame.cov().iloc[::-1].items())
    means = xr.DataArray(frame.mean()[::-1])
    fit = jb.SEM("y ~ 1 + x").fit(covariance, n=20, means=means)
    actual = fit.estimate["y ~ x"], fit.estimate["y ~ 1"]
    assert_allclose(actual, np.polyfit(frame["x"], frame["y"], 1), atol=1e-6)
