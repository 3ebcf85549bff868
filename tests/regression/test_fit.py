"""The `Fit` protocol, predictions and marginal effects of regressions without random effects."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from pytest import approx

import jaxbayes as jb
from tests.regression.r_cases import simulate_frame

FRAME = simulate_frame()
FORMULA = "flag ~ x + I(x**2) + a"


@pytest.fixture(scope="module")
def fit():
    return jb.Regression(FORMULA, "bernoulli").fit(FRAME)


@pytest.fixture(scope="module")
def reference():
    return smf.logit("flag ~ x + I(x**2) + a", FRAME).fit(disp=False)


ORDER = [0, 3, 4, 1, 2]
"""statsmodels puts factors first."""


def test_sandwich_errors_match_statsmodels(fit, reference):
    options = {"groups": FRAME.g, "use_correction": False}
    expected = reference.model.fit(disp=False, cov_type="cluster", cov_kwds=options).bse
    actual = fit.stderr("sandwich", FRAME.g)
    assert list(actual.values()) == approx(expected.to_numpy()[ORDER], rel=1e-6)


def test_wald_test_matches_statsmodels(fit, reference):
    expected = reference.wald_test(np.eye(5)[1:3], scalar=True).statistic
    assert jb.wald_test(fit, {"a[q]": 0, "a[r]": 0}).statistic == approx(expected, rel=1e-6)


def test_marginal_effects_match_closed_form(fit):
    beta, x = np.array(list(fit.estimate.values())), FRAME.x.to_numpy()

    def compute_effects(beta):
        base = beta[0] + beta[1] * x + beta[2] * x**2
        mean = 1 / (1 + np.exp(-base - beta[3] * (FRAME.a == "q") - beta[4] * (FRAME.a == "r")))
        levels = [np.mean(1 / (1 + np.exp(-base - shift))) for shift in (0, *beta[3:])]
        slope = np.mean(mean * (1 - mean) * (beta[1] + 2 * beta[2] * x))
        return np.array([slope, levels[1] - levels[0], levels[2] - levels[0]])

    jacobian = sm.tools.numdiff.approx_fprime(beta, compute_effects, centered=True)
    table = fit.compute_marginal_effects()
    assert list(table.index) == ["x", "a[q - p]", "a[r - p]"]
    assert table.estimate.to_numpy() == approx(compute_effects(beta), rel=1e-6)
    variances = np.diag(jacobian @ fit.covariance().matrix @ jacobian.T)
    assert table.stderr.to_numpy() == approx(np.sqrt(variances), rel=1e-5)


def test_prediction_interval_matches_statsmodels(fit, reference):
    expected = reference.get_prediction(FRAME[:5]).conf_int(alpha=0.1)
    assert np.transpose(fit.predict(FRAME[:5]).interval(0.9)["flag"]) == approx(expected, rel=1e-6)
    with pytest.raises(jb.InputError, match="'s' in row 0, which is not among the fitted levels"):
        fit.predict({"x": [0], "a": ["s"]})
    with pytest.raises(jb.InputError, match="'x' is missing in row 1"):
        fit.predict({"x": [0, None], "a": ["p", "p"]})


def test_saved_and_pickled_fits_are_whole(fit, tmp_path):
    fit.save(path := tmp_path / "fit.npz")
    assert b"heavy" not in path.read_bytes()  # A column that the formula does not read.
    for copy in jb.load(path), pickle.loads(pickle.dumps(fit)):
        assert repr(copy) == repr(fit)
        assert copy.predict(FRAME[:3]).summary().equals(fit.predict(FRAME[:3]).summary())
        assert copy.stderr("sandwich", FRAME.g) == approx(fit.stderr("sandwich", FRAME.g))
    with pytest.raises(jb.InputError, match="the file holds"):
        jb.load(path, jb.Regression("flag ~ x", "bernoulli"))


def test_separation_names_the_predictor():
    frame = FRAME.assign(flag=FRAME.flag.mask(FRAME.a == "q", 1))
    with pytest.raises(jb.NoMaximumError, match=r"rising as a\[q\] goes to infinity"):
        jb.Regression(FORMULA, "bernoulli").fit(frame)


def test_dropped_rows_are_counted_and_not_compared(fit):
    frame = pd.concat([FRAME[::-1], FRAME[:3].assign(x=np.nan)])
    other = jb.Regression(FORMULA, "bernoulli").fit(frame)
    assert other.estimate == approx(fit.estimate)
    assert other.dropped_rows.tolist() == [400, 401, 402]
    assert "3 rows dropped for missing values" in repr(other)
    with pytest.raises(jb.InputError, match="different observations"):
        jb.likelihood_ratio_test(fit, other)


def test_labels_stay_text_in_html():
    frame = FRAME.assign(a=FRAME.a.replace("r", "z<script>"))
    page = jb.Regression(FORMULA, "bernoulli").fit(frame)._repr_html_()
    assert "z&lt;script&gt;" in page and "<script>" not in page


def test_marginal_effect_at_a_threshold_is_nan():
    fit = jb.Regression("flag ~ x + I(n >= 4) + a", "bernoulli").fit(FRAME)
    with pytest.warns(jb.ConvergenceWarning, match="no derivative in n"):
        assert np.isnan(fit.compute_marginal_effects(variables="n").estimate["n"])
