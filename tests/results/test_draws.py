import copy
import datetime
import errno
import pickle
from pathlib import Path
from typing import NamedTuple

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density
from tests.results.synthetic_draws import build_draws

HOUSES = jb.Model(
    prior={"a": dist.Normal(0, 1), "sigma": dist.HalfNormal(1)},
    likelihood={"y": lambda a, sigma, county: dist.Normal(a[county], sigma)},
    dims={"a": "county", "y": "house"},
    groups=["county"],
)
Y = np.array([0.3, -0.1, 0.5, 0.2, 0.0])
CODES = [2, 0, 1, 0, 2]


def build_house_draws(labels=("Aitkin", "Anoka", "Becker"), length=100, spread=0.1):
    rng = np.random.default_rng(0)
    target = build_log_density(HOUSES, {"y": Y, "county": [labels[k] for k in CODES]})
    variables = {
        "a": rng.normal(0.2, spread, (2, length, 3)),
        "sigma": rng.lognormal(0, 0.1, (2, length)),
    }
    sample_stats = {
        "energy": rng.normal(size=(2, length)),
        "diverging": rng.random((2, length)) < 0.02,
    }
    return jb.Draws.from_target(
        target, variables, sample_stats, {"seed": 2**70, "tuned": True, "step": [0.5]}
    )


def assert_same(loaded, draws):
    for actual, expected in [(loaded.variables, draws.variables), (loaded.stats, draws.stats)]:
        assert list(actual) == list(expected)
        for name in actual:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    assert (loaded.attrs, loaded.group) == (draws.attrs, draws.group)


def test_lookup_and_repr():
    draws = build_house_draws()
    assert list(dict(draws)) == ["a", "sigma"] and "a" in draws and draws.shape == (2, 100)
    assert "2 chains × 100 draws" in repr(draws) and "(county: 3)" in repr(draws)
    for error in (KeyError, jb.InputError):
        with pytest.raises(error, match="Did you mean 'sigma'"):
            draws["sgima"]


def test_summary_is_arviz_table():
    draws = build_house_draws()
    table = draws.summary()
    assert list(table.index) == ["a[Aitkin]", "a[Anoka]", "a[Becker]", "sigma"]
    pd.testing.assert_frame_equal(table, az.summary(draws.to_arviz()))
    assert draws.summary("sigma", round_to="none")["mean"].item() == draws["sigma"].mean()
    with pytest.raises(jb.InputError, match="Did you mean 'sigma'"):
        draws.summary("sgima")


def test_summary_shows_enough_significant_digits():
    draws = build_house_draws()
    year = 1890 + 3 * np.random.default_rng(0).normal(size=draws.shape)
    shown = str(jb.Draws.from_target(draws.target, {"sigma": year}).summary()).split()
    np.testing.assert_allclose(
        np.array(shown[-7:-5], float), np.quantile(year, [0.055, 0.945]), 1e-4
    )


def test_boolean_and_constant_variables_round_trip(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 50))
    draws = build_draws(x=x, derived={"flag": x > 0, "one": x**0})
    draws.save(tmp_path / "flags.nc")
    assert_same(jb.load(tmp_path / "flags.nc"), draws)
    assert az.summary(draws.to_arviz(), "flag", round_to="none")["mean"].item() == (x > 0).mean()
    table = draws.summary(round_to="none")
    assert list(table["mean"]) == pytest.approx([x.mean(), (x > 0).mean(), 1])


def test_tree_has_labels_data_and_likelihood():
    draws = build_house_draws(length=300)
    tree = draws.to_arviz(log_likelihood=True)
    assert tree.posterior["a"].dims == ("chain", "draw", "county")
    assert list(tree.posterior["county"]) == ["Aitkin", "Anoka", "Becker"]
    assert tree.observed_data["y"].dims == ("house",)
    assert list(tree.constant_data["county_index"]) == CODES
    assert tree.sample_stats["diverging"].dtype == bool
    assert tree.log_likelihood["y"].dims == ("chain", "draw", "house")
    expected = stats.norm.logpdf(Y, draws["a"][..., CODES], draws["sigma"][..., None])
    np.testing.assert_allclose(tree.log_likelihood["y"], expected, rtol=1e-12)


def test_multivariate_observation_has_one_log_likelihood():
    model = jb.Model(
        prior={"mu": dist.Normal(0, 1).expand(2)},
        likelihood={"y": lambda mu: dist.MultivariateNormal(mu, np.eye(2))},
        dims={"y": ("row", "axis"), "mu": "axis"},
    )
    draws = jb.Draws.from_target(
        build_log_density(model, {"y": np.ones((5, 2))}), {"mu": np.zeros((1, 3, 2))}
    )
    assert draws.to_arviz(True).log_likelihood["y"].dims == ("chain", "draw", "row")


def test_arviz_plots_and_compares():
    good, bad = (build_house_draws(spread=spread).to_arviz(True) for spread in (0.1, 0.4))
    assert az.plot_trace(good).viz["plot"]["a"].size == 3
    az.plot_energy(good)
    plt.close("all")
    assert az.loo(good).n_data_points == 5
    assert list(az.compare({"bad": bad, "good": good}).index) == ["good", "bad"]


def test_prior_draws_are_split_into_groups(tmp_path):
    posterior = build_house_draws()
    variables = {"y": np.zeros((2, 100, 5)), **posterior.variables}
    draws = jb.Draws.from_target(posterior.target, variables, group="prior")
    tree = draws.to_arviz()
    assert (list(tree.prior), list(tree.prior_predictive)) == (["a", "sigma"], ["y"])
    draws.save(tmp_path / "prior.nc")
    assert_same(jb.load(tmp_path / "prior.nc", HOUSES), draws)


@pytest.mark.parametrize(
    "labels",
    [
        ("a/b", "$é$", "<b>"),
        (10, 20, 35),
        (False, True, "maybe"),
        tuple(pd.date_range("2020-01-01", periods=3)),
        tuple(pd.date_range("2020-01-01", periods=3, tz="UTC")),
        tuple(datetime.date(2020, 1, day) for day in (1, 2, 3)),
        tuple(pd.interval_range(0, 3)),
    ],
)
def test_file_round_trip_preserves_labels(tmp_path, labels):
    draws, path = build_house_draws(labels), tmp_path / "draws.nc"
    draws.save(path)
    np.testing.assert_array_equal(az.from_netcdf(path).posterior["a"], draws["a"])
    loaded = jb.load(path, HOUSES)
    assert_same(loaded, draws)
    assert list(map(str, loaded.coords["county"])) == list(map(str, draws.coords["county"]))
    np.testing.assert_array_equal(
        loaded.to_arviz(True).log_likelihood["y"], draws.to_arviz(True).log_likelihood["y"]
    )


def test_special_characters_in_names_round_trip(tmp_path):
    names = ["visual =~ x2", "layer.0.weight", "a/b", "/", "σ²", " padded ", "x1 ~~ x1"]
    rng = np.random.default_rng(0)
    draws = build_draws(**{name: rng.normal(size=(2, 10, 2)) for name in names})
    draws.save(tmp_path / "odd.nc")
    assert_same(jb.load(tmp_path / "odd.nc"), draws)
    assert list(draws.summary().index[::2]) == [f"{name}[0]" for name in names]


class Batch(NamedTuple):
    x: np.ndarray
    n: int


def test_nested_density_data_round_trip(tmp_path):
    density = jb.Density(lambda w, d: -jnp.sum((d["b"][0].x[: d["b"][0].n] - w) ** 2), init=0.0)
    data = {"b": (Batch(np.arange(3.0), 2), None), "a": np.array([True])}
    jb.Draws.from_target(build_log_density(density, data), {"x": np.ones((1, 4))}).save(
        tmp_path / "d.nc"
    )
    target = jb.load(tmp_path / "d.nc", density).target
    assert target.program.compute_log_density(np.array([3.0]), target.arguments) == -13


def test_evaluation_requires_matching_model(tmp_path):
    build_house_draws().save(path := tmp_path / "draws.nc")
    with pytest.raises(jb.Error, match=r"jb.load\(path, model\)"):
        jb.load(path).to_arviz(log_likelihood=True)
    other = HOUSES.replace(prior={"sigma": dist.HalfNormal(1).expand(5)})
    with pytest.raises(jb.InputError, match="'sigma'"):
        jb.load(path, other)


def test_invalid_files_raise_input_error(tmp_path):
    draws, path = build_house_draws(), tmp_path / "draws.nc"
    with pytest.raises(FileNotFoundError):
        jb.load(path)
    draws.to_arviz().to_netcdf(path)
    with pytest.raises(jb.InputError, match="not written by"):
        jb.load(path)
    tree = draws.to_arviz()
    tree.attrs["jaxbayes_format"] = 99
    tree.to_netcdf(path)
    with pytest.raises(jb.InputError, match="Upgrade"):
        jb.load(path)
    draws.save(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(jb.InputError, match="not a complete"):
        jb.load(path)


def test_failed_write_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (draws := build_house_draws()).save(path := tmp_path / "draws.nc")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*draws\.nc"):
        build_house_draws(length=7).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(jb.load(path), draws)


def test_file_of_format_1_loads():
    loaded = jb.load(Path(__file__).with_name("format_1.nc"), HOUSES)
    assert loaded["a"].shape == (2, 4, 3) and loaded["a"][0, 0, 0] == 0.21257302210933934
    assert list(loaded.coords["county"]) == ["Aitkin", "Anoka", "Becker"]
    assert list(loaded.target.data["county"]) == CODES


def test_copies_share_the_target():
    draws = build_house_draws()
    assert_same(pickle.loads(pickle.dumps(draws)), draws)
    assert copy.deepcopy(draws).target is copy.copy(draws).target is draws.target


def test_missing_values_are_omitted_from_log_likelihood():
    model = jb.Model(
        {"mu": dist.Flat()}, {"y": lambda mu, y: dist.Masked(dist.Normal(mu, 1), y == y)}
    )
    mu = np.random.default_rng(0).normal(0, 0.1, (2, 200))
    tree = jb.Draws.from_target(
        build_log_density(model, {"y": [0.5, np.nan, 1]}), {"mu": mu}
    ).to_arviz(True)
    assert list(tree["log_likelihood"]["y_observed"]) == [0, 2]
    assert az.loo(tree).elpd == pytest.approx(stats.norm.logpdf([0.5, 1]).sum(), abs=0.05)


def test_colliding_names_preserve_data(tmp_path):
    model = jb.Model(
        {"a": dist.Flat(shape=2)},
        {"y": lambda a, chain, chain_index: dist.Normal(a[chain], chain_index)},
        groups="chain",
    )
    target = build_log_density(model, {"chain": ["v", "u"], "chain_index": [7.0, 8], "y": [0.0, 0]})
    jb.Draws.from_target(target, {"a": np.zeros((3, 1, 2))}).save(tmp_path / "draws.nc")
    np.testing.assert_equal(jb.load(tmp_path / "draws.nc", model).target.data, target.data)


def test_unused_density_data_are_not_saved(tmp_path):
    density = jb.Density(lambda x, data: -x * data["studies"][1]["y"].sum(), init=0.0)
    studies = [{"y": np.ones(2)}, {"y": np.ones(3)}]
    target = build_log_density(density, {"studies": studies, "salary": [5e4, 6e4]})
    jb.Draws.from_target(target, {"x": np.zeros((1, 1))}).save(tmp_path / "draws.nc")
    np.testing.assert_equal(jb.load(tmp_path / "draws.nc").context.data, {"studies": studies})
    by_shape = jb.Density(lambda x, data: -x * len(data["salary"]), init=0.0)
    assert jb.score(by_shape, {"salary": [5e4, 6e4]}, at=0.0) == -2
