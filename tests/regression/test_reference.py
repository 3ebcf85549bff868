"""Classic data sets against lme4, glmmTMB and MASS."""

import re

import numpy as np
import pytest
from pytest import approx

from benchmarks.mixed_cases import CASES, load_case

DEFAULT_CASES = ("insurance/weighted", "housing/probit", "sleepstudy/reml", "cbpp/laplace")
DIGITS = {"rel": 1e-4, "abs": 1e-5}


def convert_name(name):
    """R's name of a coefficient."""
    return re.sub(r"[][]", "", name).replace("Intercept", "(Intercept)")


@pytest.mark.parametrize(
    "name", [x if x in DEFAULT_CASES else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_fit_matches_r(shared, name):
    regression, frame, options, expected = load_case(shared / "reference/mixed", name)
    fit = regression.fit(frame, **options)
    assert fit.status == "converged"
    assert fit.log_likelihood == approx(expected["loglik"], rel=0, abs=1e-4)
    assert fit.free_parameters == expected["n_parameters"]

    table = fit.summary().rename(convert_name)
    for key, prefix in {"fixed": "", "zi_fixed": "zi_", "thresholds": "thresholds"}.items():
        for label, row in expected.get(key, {}).items():
            assert table.estimate[prefix + label] == approx(row["estimate"], **DIGITS)
            assert table.stderr[prefix + label] == approx(row["se"], rel=0.01)
    for term in expected.get("random", ()):
        for effect, sd in term["sd"].items():
            assert table.estimate[f"sd({effect} | {term['group']})"] == approx(sd, **DIGITS)
        if "correlation" in term:
            label = f"cor({', '.join(term['sd'])} | {term['group']})"
            assert table.estimate[label] == approx(term["correlation"], **DIGITS)
    for key, label in {"residual_sd": "sigma", "dispersion": "dispersion"}.items():
        if key in expected:
            assert fit.estimate[label] == approx(expected[key], **DIGITS)

    for mode in expected.get("modes", ()):
        for key, tables in {"mode": fit.random_effects, "sd": fit.random_effects_sd}.items():
            effects = tables[mode["group"]].rename(index=str, columns=convert_name)
            if key in mode:
                assert effects.loc[mode["level"], mode["term"]] == approx(mode[key], **DIGITS)

    predictions = expected["predictions"]
    rows = frame.iloc[predictions["rows"]]
    for key in predictions.keys() - {"rows"}:
        prediction = fit.predict(rows, random_effects="without" not in key)
        values = prediction.stderr() if key == "link_se" else prediction.estimate
        mean = values.get("probability", next(iter(values.values())))
        actual = values["link"] if key.startswith("link") else mean
        assert actual == approx(np.array(predictions[key]), **DIGITS)
