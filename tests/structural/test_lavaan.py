"""Defaults, estimators, constraints and derived results, against the output of lavaan itself."""

import functools
import json
import re
import warnings

import numpy as np
import pytest
from pytest import approx

import jaxbayes as jb
from tests.structural.lavaan_cases import CASES, DIRECTORY, NESTED_IN, SCORED, simulate_frame

LAVAAN = json.loads((DIRECTORY / "lavaan.json").read_text())


def translate_index_name(name):
    replacements = {"chisq": "chi_square", ".ci": "", "pvalue": "p_value", "logl": "log_likelihood"}
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name.replace(".", "_")


@functools.cache
def fit_case(name):
    syntax, options, incomplete_columns = CASES[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This is a Heywood case")
        return jb.SEM(syntax, **options).fit(simulate_frame(incomplete_columns))


@pytest.mark.parametrize("case", CASES)
def test_parameters_and_standardized_solution(case):
    fit, expected = fit_case(case), LAVAAN[case]["parameters"]
    assert len(fit.estimate) == len(expected)
    standardized = fit.standardized()
    columns = fit.estimate, fit.stderr(), standardized.estimate, standardized.stderr()
    for name, row in expected.items():
        if row[1] == 0 and re.match(r"u\d ~\*?~", name):
            row = [row[0], None, *row[2:]]  # lavaan reports no error for a derived parameter.
        actual = [column[name] for column, x in zip(columns, row, strict=True) if x is not None]
        assert actual == approx([x for x in row if x is not None], rel=5e-5, abs=5e-5), name


@pytest.mark.parametrize("case", CASES)
def test_indices(case):
    fit = fit_case(case)
    expected = {translate_index_name(name): x for name, x in LAVAAN[case]["indices"].items()}
    has_equal_thresholds = "thresholds" in CASES[case][1].get("equal", ()) or "stated" in case
    lacks_robust = fit.estimator == "ML" or has_equal_thresholds
    for name in list(expected):
        if "baseline_p_value" in name or (lacks_robust and name.endswith("_robust")):
            del expected[name]
    assert {name: fit.indices[name] for name in expected} == approx(expected, rel=2e-5, abs=5e-5)


@pytest.mark.parametrize("case", [name for name in CASES if "modifications" in LAVAAN[name]])
def test_modification_indices(case):
    actual = fit_case(case).modification_indices()
    for name, row in LAVAAN[case]["modifications"].items():
        name = name if name in actual.index else " ~~ ".join(name.split(" ~~ ")[::-1])
        assert list(actual.loc[name]) == approx(row, rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize("case", SCORED)
def test_scores(case):
    for method, rows in LAVAAN[case]["scores"].items():
        actual = fit_case(case).scores(method=method).dropna(how="all").to_numpy()[:3]
        # The last factor of the second-order model has no indicator to give it a Bartlett score.
        count = 3 if method == "bartlett" else None
        assert actual[:, :count] == approx(np.array(rows)[:, :count], abs=2e-4), method


@pytest.mark.parametrize("case", NESTED_IN)
def test_scaled_difference_test(case):
    full, restricted = fit_case(NESTED_IN[case]), fit_case(case)
    tests = full.likelihood_ratio_test(restricted), restricted.likelihood_ratio_test(full)
    for test in (*tests, jb.likelihood_ratio_test(full, restricted)):
        assert [test.statistic, test.df] == approx(LAVAAN[case]["difference"], rel=1e-4)
