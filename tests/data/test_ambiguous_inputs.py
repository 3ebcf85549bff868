"""Inputs whose labels or masks could be misread give the right result, or a named error."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(size=12), "y": RNG.normal(size=12), "c": np.arange(12) // 3})
SHUFFLED = FRAME.sample(frac=1, random_state=0)
LINE = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x, 1)})


def test_new_named_series_is_not_matched_to_shuffled_rows():
    with pytest.raises(jb.InputError, match="different orders"):
        jb.build_log_density(LINE, {"y": SHUFFLED.y, "x": SHUFFLED.reset_index().x})


def test_loaded_fit_takes_clusters_only_in_the_order_of_its_rows(tmp_path):
    fit = jb.mle(LINE, SHUFFLED)
    expected = fit.stderr("sandwich", clusters=SHUFFLED.c.to_numpy())
    fit.save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit", LINE)
    assert loaded.stderr("sandwich", clusters=SHUFFLED.c) == pytest.approx(expected)
    with pytest.raises(jb.InputError, match="another index"):
        loaded.stderr("sandwich", clusters=FRAME.c)
    loaded = jb.load(tmp_path / "fit", jb.build_log_density(LINE, SHUFFLED))
    assert loaded.stderr("sandwich", clusters=FRAME.c[::-1]) == pytest.approx(expected)


def test_density_matches_series_across_nested_dicts():
    model = jb.Density(lambda b, data: b * data["y"] @ data["covariates"]["x"], 0.0)
    frame = FRAME.set_axis(list("abcdefghijkl"))
    density = jb.build_log_density(model, {"y": frame.y, "covariates": {"x": frame.x[::-1]}})
    assert density([1.0]) == pytest.approx(FRAME.x @ FRAME.y)


def test_values_with_most_column_labels_in_another_order_are_rejected():
    model = jb.Model({"b": dist.Flat(shape=3)}, {"y": lambda b, X: dist.Normal(X @ b, 1)})
    data = {"X": pd.DataFrame(np.eye(3), columns=["const", "u", "v"]), "y": np.ones(3)}
    b = pd.Series({"Intercept": 1.0, "u": 2.0, "v": 3.0})
    expected = stats.norm.logpdf(b, 1).sum()
    assert jb.log_likelihood(model, data, at={"b": b}) == pytest.approx(expected)
    with pytest.raises(jb.InputError, match="most of the labels of 'X'"):
        jb.log_likelihood(model, data, at={"b": b[::-1]})


def test_ordered_counts_keep_the_code_of_an_absent_category():
    model = jb.Model({"rate": dist.Flat()}, {"y": lambda rate: dist.Poisson(rate)}, groups=["y"])
    data = {"y": pd.Categorical.from_codes([0, 1, 3], list("wxyz"), ordered=True)}
    expected = stats.poisson.logpmf([0, 1, 3], 2).sum()
    assert jb.log_likelihood(model, data, at={"rate": 2.0}) == pytest.approx(expected)


def test_list_of_masked_arrays_keeps_its_masks():
    y = [np.ma.masked_equal(row, -999) for row in ([1, 2], [1, -999])]
    with pytest.raises(jb.InputError, match=r"y\[1, 1\] is missing"):
        jb.build_log_density(LINE, {"y": y, "x": 0.0})


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=12, name="t"),
        pd.IntervalIndex.from_arrays(range(12), range(3, 15)),
    ],
)
def test_lagged_series_is_matched_by_position(index):
    y = FRAME.y.set_axis(index)
    data, model = {"y": y[1:], "x": y[:-1]}, LINE.replace(dims={"y": "t"})
    coords = {"t": index[1:]} if index.name else None
    value = jb.log_likelihood(model, data, at={"b": 1.0}, coords=coords)
    assert value == pytest.approx(stats.norm.logpdf(np.diff(y)).sum())
