"""The bootstrap of models with data summaries and weights, against NumPy on the same resamples."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.data.selection import take_raw_rows
from jaxbayes.likelihood.resampling import Units, sample_counts
from jaxbayes.random import generate_key_data

ROW_COUNT, REPLICATE_COUNT = 24, 6
X = np.random.default_rng(0).normal(3, 1, ROW_COUNT)
Y = np.random.default_rng(1).normal(1 + 2 * X)
DATA, PRIOR = {"x": X, "y": Y}, {"b": dist.Flat(shape=2)}
LINE = jb.Model(PRIOR, {"y": lambda b, x: dist.Normal(b[0] + b[1] * x, 1)})


def run_bootstrap(model, data=DATA, **options):
    return jb.bootstrap(model, data, seed=0, replicates=REPLICATE_COUNT, **options).estimate


def get_resamples(codes=None):
    """The row indices of each resample of `run_bootstrap`."""
    units = Units(np.arange(ROW_COUNT) if codes is None else codes)
    counts = [sample_counts(units, key) for key in generate_key_data(0, shape=(REPLICATE_COUNT,))]
    return [np.repeat(np.arange(ROW_COUNT), np.asarray(x, int)) for x in counts]


def fit_line(x, y):
    return np.polyfit(x, y, 1)[::-1]


def standardize(x):
    return (x - x.mean()) / x.std()


def test_derived_summary_uses_resample_and_row_values_use_original_rows():
    derived = {
        "effect": lambda b, x: b[1] * x.mean(),
        "largest": lambda b, x: b[1] * x.max(),
        "fitted": lambda b, x: b[0] + b[1] * x,
        "first": lambda b, x: b[1] * x[0],
    }
    actual = run_bootstrap(LINE.replace(derived=derived))
    for k, rows in enumerate(get_resamples()):
        a, b = fit_line(X[rows], Y[rows])
        assert_allclose(actual["effect"][k], b * X[rows].mean())
        assert_allclose(actual["largest"][k], b * X[rows].max())
        assert_allclose(actual["fitted"][k], a + b * X)
        assert_allclose(actual["first"][k], b * X[0])


def test_likelihood_summary_uses_resample_beside_table_of_same_length():
    def build_likelihood(b, x, table, index):
        return dist.Normal(b[0] + b[1] * standardize(x) + table[index], 1)

    index, table = np.arange(ROW_COUNT) % 5, np.linspace(0, 1, ROW_COUNT)
    model = jb.Model(PRIOR, {"y": build_likelihood}, {"fitted": lambda b, x: b[1] * x})
    data = DATA | {"table": table, "index": index}
    expected = [fit_line(standardize(X[k]), (Y - table[index])[k]) for k in get_resamples()]
    assert_allclose(run_bootstrap(model, data, keep="b")["b"], expected)
    with pytest.raises(jb.InputError, match=r"cannot give fitted.*keep=\['b'\]"):
        run_bootstrap(model, data)


def test_prepare_runs_on_each_resample():
    model = LINE.replace(prepare=lambda f: {"x": standardize(f["x"].to_numpy()), "y": f["y"]})
    expected = [fit_line(standardize(X[k]), Y[k]) for k in get_resamples()]
    assert_allclose(run_bootstrap(model, pd.DataFrame(DATA))["b"], expected)


def test_prepare_that_drops_rows_is_resampled_after_it_or_raises():
    frame = pd.concat([pd.DataFrame({"x": [np.nan], "y": [0.0]}), pd.DataFrame(DATA)])
    actual = run_bootstrap(LINE.replace(prepare=lambda f: f.dropna()), frame)["b"]
    assert_allclose(actual, [fit_line(X[k], Y[k]) for k in get_resamples()])
    with pytest.raises(jb.InputError, match="computes y, x from many rows"):
        run_bootstrap(LINE.replace(prepare=lambda f: standardize(f.dropna())), frame)


def test_unequal_clusters_recompute_summary():
    codes = np.repeat([0, 1], [10, 14])
    model = LINE.replace(derived={"effect": lambda b, x, n: b[1] * x.sum() / n})
    actual = run_bootstrap(model, DATA | {"n": ROW_COUNT}, clusters=codes, keep="effect")
    expected = [fit_line(X[k], Y[k])[1] * X[k].mean() for k in get_resamples(codes)]
    assert_allclose(actual["effect"], expected)


def test_lag_stays_with_its_row_and_raises_with_summary():
    lagged = jb.Model(PRIOR, {"y": lambda b, x: dist.Normal(b[0] + b[1] * jnp.roll(x, 1), 1)})
    expected = [fit_line(np.roll(X, 1)[k], Y[k]) for k in get_resamples()]
    assert_allclose(run_bootstrap(lagged)["b"], expected)
    outer = jb.Model(PRIOR, {"y": lambda b, x: dist.Normal(b[0] * X**2 + b[1] * x.mean(), 1)})
    with pytest.raises(jb.InputError, match="array outside the data"):
        run_bootstrap(outer)


def test_weighted_rows_are_resampled_as_repeated_rows():
    w = np.arange(ROW_COUNT) % 4 * 10
    model = jb.Model(
        {"mu": dist.Flat()},
        {"y": lambda mu, w: dist.Weighted(dist.Normal(mu, 1), w)},
        {"x_mean": lambda mu, x, w: 0 * mu + x @ w / w.sum()},
    )
    result = jb.bootstrap(model, DATA | {"w": w}, seed=0, replicates=1000)
    for name, values in {"mu": Y, "x_mean": X}.items():
        expected = np.repeat(values, w).std() / w.sum() ** 0.5
        assert result.stderr()[name] == pytest.approx(expected, rel=4 / 2000**0.5)


def test_series_raises():
    def build_series(a):
        return dist.Markov(dist.Normal(0, 1), lambda y: dist.Normal(a * y, 1), ROW_COUNT)

    with pytest.raises(jb.InputError, match="'y' is one joint observation"):
        run_bootstrap(jb.Model({"a": dist.Flat()}, {"y": build_series}), {"y": Y})


def test_marginalized_effects_raise():
    prior = {"tau": dist.HalfNormal(1), "u": lambda tau: dist.Normal(0, tau).expand(ROW_COUNT)}
    model = jb.marginalize_parameters(jb.Model(prior, {"y": lambda u: dist.Normal(u, 1)}), ["u"])
    with pytest.raises(jb.InputError, match="marginalized parameters make the rows dependent"):
        run_bootstrap(model, {"y": Y})


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "xarray", "dict"])
def test_raw_rows_are_selected_from_every_container(library):
    data = {"x": [1.0, 2.0, 3.0]}
    if library != "dict":
        module = pytest.importorskip(library)
        if library == "xarray":
            data = module.Dataset({"x": ("row", data["x"])}, {"row": list("abc")})
        else:
            data = module.table(data) if library == "pyarrow" else module.DataFrame(data)
    assert_allclose(np.asarray(take_raw_rows(data, np.array([2, 2, 0, 1]), 3)["x"]), [3, 3, 1, 2])


def test_batch_estimate_keeps_integer_and_boolean_dtypes():
    derived = {"is_positive": lambda b: b > 0, "largest": lambda b: jnp.argmax(b)}
    fit = jb.mle(LINE.replace(derived=derived), {"x": X, "y": np.stack([Y, -Y])}, batch="y")
    for name in derived:
        assert fit.estimate[name].dtype == fit[1].estimate[name].dtype
        np.testing.assert_array_equal(fit.estimate[name][1], fit[1].estimate[name])
