"""The classical data sets, against values that were computed independently."""

import numpy as np
import pytest
from pytest import approx

import jaxbayes as jb

TESTS = [f"x{k}" for k in range(1, 10)]


def picked(actual, expected):
    return {name: actual[name] for name in expected}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("holzinger_swineford", None),
        ("political_democracy", None),
        ("political_democracy", "equal_loadings"),
    ],
)
def test_sem(case, name, part):
    frame, expected = case(name)
    expected = expected[part] if part else expected
    fit = jb.SEM("\n".join(expected["model"])).fit(frame)
    assert fit.status == "converged"
    assert picked(fit.estimate, expected["estimates"]) == approx(expected["estimates"], rel=1e-7)
    assert [fit.estimate[name] for name in expected["fixed_to_one"]] == [1, 1, 1]
    for kind, errors in expected["standard_errors"].items():
        assert picked(fit.stderr(kind), errors) == approx(errors, rel=1e-7)
    assert fit.stderr() == fit.stderr("expected")
    indices = dict(expected["fit"])
    indices["rmsea_lower"], indices["rmsea_upper"] = indices.pop("rmsea_90_interval")
    assert picked(fit.indices, indices) == approx(indices, rel=1e-7)
    assert fit.log_likelihood == approx(expected["log_likelihood"], rel=1e-9)


def test_likelihood_ratio_of_equal_loadings(case):
    frame, expected = case("political_democracy")
    free, equal = (
        jb.SEM(one["model"]).fit(frame) for one in (expected, expected["equal_loadings"])
    )
    test = equal.likelihood_ratio_test(free)
    assert (test.statistic, test.df) == (approx(40.179489489 - 38.125218228), 3)
    assert test == free.likelihood_ratio_test(equal)


def test_exploratory(case):
    frame, reference = case("holzinger_swineford")
    expected = reference["exploratory"]
    for rotation, key in [(None, "loadings_unrotated"), ("varimax", "loadings_varimax")]:
        fit = jb.FactorAnalysis(factors=3, rotation=rotation).fit(frame[TESTS])
        assert fit.loadings.to_numpy() == approx(np.array(list(expected[key].values())), abs=1e-7)
    assert fit.uniquenesses.to_dict() == approx(expected["uniquenesses"], rel=1e-7)
    assert fit.indices["chi_square"] == approx(expected["chi_square_N_times_F"], rel=1e-8)
    assert fit.log_likelihood == approx(expected["log_likelihood_raw_scale"], rel=1e-9)
    test = fit.test()
    expected = expected["chi_square_bartlett"], expected["df"], expected["p_value_bartlett"]
    assert (test.statistic, test.df, test.p_value) == approx(expected, rel=1e-7)


@pytest.mark.parametrize("name", ["klein", "kmenta"])
def test_simultaneous_equations(case, name):
    frame, expected = case(name)
    equations = [line for line in expected["model"] if not line.startswith("identity")]
    identities = [line.removeprefix("identity: ") for line in expected["model"][len(equations) :]]
    system = jb.SimultaneousEquations(equations, identities, expected["instruments"])
    kinds = {"expected": "expected", "observed": "observed", "outer_product": "outer"}
    for key, errors in expected["standard_errors"].items():
        method, _, variant = key.partition("_")
        fit = system.fit(frame.dropna(), method=method, corrected=variant == "df_corrected")
        estimates = expected["estimates"].get(key, expected["estimates"][method])
        assert picked(fit.estimate, estimates) == approx(estimates, rel=1e-7)
        assert picked(fit.stderr(kinds.get(variant)), errors) == approx(errors, rel=1e-6)
    assert fit.log_likelihood == approx(expected["log_likelihood"], rel=1e-9)
    assert fit.error_covariance.matrix == approx(
        np.array(expected["fiml_error_covariance"]), rel=1e-7
    )


def test_klein_infers_instruments_and_identity_columns(case):
    frame, expected = case("klein")
    system = jb.SimultaneousEquations(expected["model"], missing="listwise")
    fit = system.fit(frame.drop(columns=["gnp", "wages"]), "3sls")
    assert fit.estimate["consump ~ wages"] == approx(
        expected["estimates"]["3sls"]["consumption.wages"]
    )
    with pytest.raises(jb.InputError, match=r"corpProfLag\[0\] is missing"):
        jb.SimultaneousEquations(expected["model"]).fit(frame)
