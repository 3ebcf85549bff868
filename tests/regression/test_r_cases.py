"""Every family, and the corners of the syntax, against R on simulated data."""

import json

import numpy as np
import pytest
from pytest import approx

import jaxbayes as jb
from tests.regression.r_cases import CASES, DIRECTORY, NEW_ROWS, simulate_frame

RESULTS = json.loads((DIRECTORY / "r_results.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_r(name):
    formula, arguments, options, call = CASES[name]
    frame, expected = simulate_frame(), RESULTS[name]
    fit = jb.Regression(formula, **arguments).fit(frame, **options)
    assert fit.status == ("boundary" if name == "singular" else "converged")
    is_least_squares = call.startswith("lm(")
    if not (is_least_squares and fit.reml):
        assert fit.log_likelihood == approx(expected["log_likelihood"], rel=0, abs=1e-4)

    count = len(expected["estimate"])
    table = fit.summary()[:count]
    # lm divides the residual sum of squares by n − p, as REML does.
    scale = np.sqrt(1 - count / len(frame)) if is_least_squares and not fit.reml else 1
    if name != "natural spline":  # Its basis differs from R's, and spans the same space.
        assert table.estimate.to_numpy() == approx(expected["estimate"], rel=1e-4, abs=5e-5)
        assert table.stderr.to_numpy() / scale == approx(expected["stderr"], rel=0.01)
    sds = sorted(x for label, x in fit.estimate.items() if label.startswith("sd("))
    assert sds == approx(expected["sds"], rel=1e-4, abs=5e-5)

    prediction = fit.predict(frame.iloc[NEW_ROWS].assign(x=lambda rows: rows.x + 0.25))
    key = "probability" if "cbind" in formula else formula.split()[0]
    assert prediction.estimate[key] == approx(expected["prediction"], rel=1e-4, abs=5e-5)
    if not call.startswith("lmer"):  # Linear mixed models are compared with a closed form below.
        assert prediction.stderr()[key] / scale == approx(expected["prediction_stderr"], 0.01)


def test_prediction_errors_match_the_mixed_model_equations():
    """Henderson's equations take the variances as known, so they give a close lower bound."""
    frame = simulate_frame()
    fit = jb.Regression(CASES["nested groups"][0]).fit(frame, reml=False)
    fixed = np.column_stack([np.ones(len(frame)), frame.x, frame.a == "q", frame.a == "r"])
    matrix = np.hstack([fixed, np.eye(20)[frame.g], np.eye(60)[3 * frame.g + frame.h]])
    sds = np.inf, fit.estimate["sd(Intercept | g)"], fit.estimate["sd(Intercept | g:h)"]
    precision = matrix.T @ matrix / fit.estimate["sigma"] ** 2
    precision += np.diag(np.repeat(sds, [4, 20, 60]) ** -2)
    expected = np.sqrt(np.sum(matrix * np.linalg.solve(precision, matrix.T).T, 1))
    ratios = fit.predict().stderr()["y"] / expected
    assert ratios.min() > 1 - 1e-6 and np.median(ratios) < 1.03
