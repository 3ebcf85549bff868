"""Every kind of `jb.Fit` is saved, tested, bootstrapped and used as `init=` in the same way."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.results import fit_files
from tests.results.models import COUNT_DATA, COUNTS, simulate_indicators

FRAME = simulate_indicators().assign(school=["b", "a"] * 60).set_axis(np.arange(120)[::-1])
INCOMPLETE_FRAME = FRAME.assign(x2=FRAME["x2"].where(FRAME.index % 9 > 0))
CFA = "f =~ x1 + a*x2 + b*x3; g =~ x4 + x5 + x6; gap := a - b"
SYSTEM = jb.SimultaneousEquations({"first": "x1 ~ x2 + x4"}, instruments=["x3", "x4", "x5"])
STRUCTURAL = {
    "sem": (jb.SEM(CFA), {"data": FRAME}),
    "groups": (
        jb.SEM(CFA, group="school", equal="loadings", partial="g =~ x5"),
        {"data": INCOMPLETE_FRAME},
    ),
    "covariance": (jb.SEM(CFA), {"data": FRAME.iloc[:, :6].cov(), "n": 120}),
    "factors": (jb.FactorAnalysis(2, rotation="oblimin"), {"data": FRAME.iloc[:, :6]}),
    "2sls": (SYSTEM, {"data": FRAME, "method": "2sls", "corrected": True}),
    "fiml": (SYSTEM, {"data": FRAME}),
}
REGRESSION = jb.Model(
    {"beta": dist.Flat(), "sigma": dist.Flat(supports.positive)},
    {"y": lambda X, beta, sigma: dist.Normal(X @ beta, sigma)},
    derived={"total": lambda beta: beta.sum()},
    dims={"beta": "term"},
)
REGRESSION_DATA = {"X": FRAME[["x2", "x3", "x4"]].to_numpy(), "y": FRAME["x1"].to_numpy()}
TERMS = {"term": ["u", "v", "w"]}
STORED_FITS = Path(__file__).with_name("stored_fits")


def fit_structural(name):
    model, arguments = STRUCTURAL[name]
    return model.fit(**arguments)


def test_stored_fit_works_without_its_model(tmp_path):
    fit = jb.mle(REGRESSION, REGRESSION_DATA, coords=TERMS, fixed={"beta[w]": 0})
    fit.save(path := tmp_path / "fit")
    jb.load(path).save(path)
    stored = jb.load(path)
    assert isinstance(stored, jb.Fit) and repr(stored) == repr(fit)
    assert (stored.aic, stored.bic, stored.status) == (fit.aic, fit.bic, "converged")
    np.testing.assert_equal(stored.interval(0.9), fit.interval(0.9))
    pd.testing.assert_frame_equal(stored.covariance().to_frame(), fit.covariance().to_frame())
    for null in ({"total": 1}, {"beta[u]": 0.5, "sigma": 1}):
        assert_allclose(jb.wald_test(stored, null).statistic, jb.wald_test(fit, null).statistic)
    for call in (
        lambda: stored.stderr("sandwich"),
        lambda: stored.interval(method="profile"),
        lambda: jb.wald_test(stored, {"total": 1, "sigma": 1}),
        lambda: jb.bootstrap(stored, seed=0),
    ):
        with pytest.raises(jb.Error, match=r"jb.load\(path, model\)"):
            call()

    restored = jb.load(path, REGRESSION)
    pd.testing.assert_frame_equal(restored.summary("sandwich"), fit.summary("sandwich"))
    assert jb.likelihood_ratio_test(restored, {"beta[v]": 0}).df == 1
    for changes in (
        {"likelihood": {"y": lambda X, beta, sigma: dist.Normal(X @ beta, sigma**2)}},
        {"prior": {"sigma": dist.Flat()}},
    ):
        with pytest.raises(jb.InputError, match="does not match"):
            jb.load(path, REGRESSION.replace(**changes))


def test_boundary_fit_is_restored(tmp_path):
    jb.mle(COUNTS, {"x": [0, 0, 0]}).save(tmp_path / "fit")
    for model in (None, COUNTS):
        fit = jb.load(tmp_path / "fit", model)
        assert (fit.status, fit.estimate["rate"]) == ("boundary", 0)
        assert np.isnan(fit.stderr()["rate"])


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural_fit_is_restored_whole(name, tmp_path):
    fit = fit_structural(name)
    fit.save(path := tmp_path / "fit")
    copies = jb.load(path), jb.load(path, STRUCTURAL[name][0]), pickle.loads(pickle.dumps(fit))
    for restored in copies:
        assert type(restored) is type(fit) and repr(restored) == repr(fit)
        if name in ("sem", "groups", "factors"):
            pd.testing.assert_frame_equal(restored.scores(), fit.scores())
    with pytest.raises(jb.InputError, match="does not match"):
        jb.load(path, jb.SEM("f =~ x1 + x2 + x3"))


def test_files_of_format_1_open():
    """They hold `mle(COUNTS, COUNT_DATA)`, and structural fits to 30 simulated rows."""
    assert jb.load(STORED_FITS / "counts.npz").stderr()["rate"] == pytest.approx(0.5**0.5)
    assert jb.load(STORED_FITS / "counts.npz", COUNTS).stderr("outer")["rate"] == pytest.approx(
        4 / np.linalg.norm(COUNT_DATA["x"] - 4)
    )
    for name in ("sem", "factors", "fiml"):
        path = STORED_FITS / f"{name}.npz"
        assert jb.load(path).estimate == pytest.approx(fit_files.read_fit(path)["estimate"])
        assert jb.load(path).observations == 30


def test_invalid_fit_files_are_rejected(tmp_path):
    path = tmp_path / "fit.npz"
    path.write_bytes((STORED_FITS / "counts.npz").read_bytes()[:900])
    with pytest.raises(jb.InputError, match="not a complete file"):
        jb.load(path)
    for members, message in [
        ({"x": np.ones(2)}, "not written by"),
        ({"jaxbayes_fit": np.array([{}], object)}, "allow_pickle"),
        ({"jaxbayes_fit": np.frombuffer(json.dumps({"format": 9}).encode(), np.uint8)}, "Upgrade"),
    ]:
        np.savez(path, **members)
        assert zipfile.is_zipfile(path)
        with pytest.raises(jb.InputError, match=message):
            jb.load(path)


def test_wald_test_of_structural_regression_equals_statsmodels():
    fit = jb.SEM("x1 ~ a*x2 + b*x3; total := a + b").fit(FRAME)
    reference = sm.OLS(FRAME["x1"], sm.add_constant(FRAME[["x2", "x3"]])).fit()
    for null, text in [({"a": 0, "x1~x3": 0.5}, "x2 = 0, x3 = 0.5"), ({"total": 1}, "x2 + x3 = 1")]:
        expected = reference.wald_test(text, use_f=False, scalar=True).statistic * 120 / 117
        assert jb.wald_test(fit, null).statistic == pytest.approx(expected)
    restricted = jb.SEM("x1 ~ x2 + 0*x3").fit(FRAME)
    smaller = sm.OLS(FRAME["x1"], sm.add_constant(FRAME["x2"])).fit()
    expected = reference.compare_lr_test(smaller)[0]
    assert jb.likelihood_ratio_test(fit, restricted).statistic == pytest.approx(expected)
    with pytest.raises(jb.Error, match="singular covariance"):
        jb.wald_test(restricted, {"x1 ~ x3": 0})


def test_wald_test_takes_posterior_mode():
    """The posterior is Gamma(34, 9), whose mode 33 / 9 has the curvature 81 / 33."""
    test = jb.wald_test(jb.posterior_mode(COUNTS, COUNT_DATA), {"rate": 3})
    assert test.statistic == pytest.approx((33 / 9 - 3) ** 2 * 81 / 33)


@pytest.mark.parametrize("name", ["sem", "groups", "factors", "2sls", "fiml"])
def test_structural_bootstrap_agrees_with_sandwich_errors(name):
    fit = fit_structural(name)
    key = {"factors": "f1 ~~ f2", "2sls": "x1 ~ x2", "fiml": "x1 ~ x2"}.get(name, "gap")
    result = jb.bootstrap(fit, seed=0, replicates=60, keep=key)
    # The standard deviation of 60 replicates has a relative error of 9%.
    assert result.stderr()[key] == pytest.approx(fit.stderr("sandwich")[key], rel=0.35)
    low, high = result.interval(0.9, "studentized")[key]
    assert low < fit.estimate[key] < high and result.summary().index == [key]


def test_cluster_bootstrap_sees_duplicated_rows():
    doubled, sem = pd.concat([FRAME, FRAME]), jb.SEM("x1 ~ a*x2")
    result = jb.bootstrap(sem.fit(doubled), seed=0, replicates=200, clusters=doubled.index)
    assert result.stderr()["x1 ~ x2"] == pytest.approx(sem.fit(FRAME).stderr("sandwich")["a"], 0.17)
    with pytest.raises(jb.InputError, match="need the rows"):
        jb.bootstrap(fit_structural("covariance"), seed=0)


def test_bootstrap_of_fit_equals_that_of_its_model():
    expected = jb.bootstrap(COUNTS, COUNT_DATA, seed=0, replicates=50).estimate["rate"]
    fit, mode = jb.mle(COUNTS, COUNT_DATA), jb.posterior_mode(COUNTS, COUNT_DATA)
    assert_allclose(jb.bootstrap(fit, seed=0, replicates=50).estimate["rate"], expected)
    actual = jb.bootstrap(mode, seed=0, replicates=50).estimate["rate"]
    assert_allclose(actual, (8 * expected + 1) / 9)


def test_any_fit_selects_local_maximum(tmp_path):
    """The likelihood has maxima at ±1.5, and `init` decides between them."""
    name = "x1 ~ x2"
    model = jb.Model(
        {name: dist.Normal(0, 9)}, {"y": jb.bind(lambda b: dist.Normal(b * b, 1), b=name)}
    )
    structural = jb.SEM(name).fit(FRAME.assign(x1=-FRAME["x1"]))
    fit = jb.mle(model, {"y": 2.25}, init=structural)
    assert fit.estimate[name] == pytest.approx(-1.5)
    fit.save(tmp_path / "fit")
    assert jb.laplace(model, {"y": 2.25}, init=jb.load(tmp_path / "fit")).mode[name] < -1.4
    with pytest.raises(jb.InputError, match="none of the parameters"):
        jb.mle(COUNTS, COUNT_DATA, init=structural)
