import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy.linalg import eigh

import jaxbayes as jb

MARKET = {"demand": "q ~ p + income", "supply": "q ~ p + cost + rain"}
INSTRUMENTS = ["income", "cost", "rain"]


@pytest.fixture(scope="module")
def market():
    rng = np.random.default_rng(0)
    income, cost, rain, u, v = rng.normal(size=(5, 200))
    demand, supply = 10 + 0.8 * income + u, 2 - cost + 0.5 * rain + 0.5 * u + v
    p = (demand - supply) / 1.5
    return pd.DataFrame({"q": demand - p, "p": p, "income": income, "cost": cost, "rain": rain})


def test_equivalent_system_notations_give_the_same_fit(market):
    expected = jb.SimultaneousEquations(MARKET, instruments=INSTRUMENTS).fit(market, "3sls")
    text = "demand: q ~ 1 + p + income  # buyers\r\nsupply:q~p+\r\n cost+rain"
    fit = jb.SimultaneousEquations(text, instruments="~ 1 + income + cost + rain").fit(
        market, "3SLS"
    )
    assert fit.estimate == expected.estimate
    assert {fit.estimate[name] for name in ("demand ~ p", "demand: q ~ p", "demand.p")} == {
        expected.estimate["demand~p"]
    }
    unnamed = jb.SimultaneousEquations(list(MARKET.values()), instruments=INSTRUMENTS)
    assert unnamed.fit(market, "3sls").estimate["eq2 ~ p"] == expected.estimate["supply ~ p"]


def test_fiml_is_invariant_to_normalization(market):
    expected = jb.SimultaneousEquations(MARKET, instruments=INSTRUMENTS).fit(market)
    inverse = jb.SimultaneousEquations("q ~ p + income; p ~ b*q + cost + rain; slope := 1/b").fit(
        market
    )
    cleared = jb.SimultaneousEquations("q ~ p + income; s ~ p + cost + rain", "s = q", INSTRUMENTS)
    assert inverse.estimate["slope"] == approx(expected.estimate["supply ~ p"])
    assert inverse.stderr()["slope"] == approx(expected.stderr()["supply ~ p"])
    for fit in inverse, cleared.fit(market.assign(s=market.q)):
        assert fit.log_likelihood == approx(expected.log_likelihood)
        assert fit.reduced_form().loc[["q", "p"]].to_numpy() == approx(
            expected.reduced_form().to_numpy()
        )


def test_the_reduced_form_of_an_exactly_identified_system_is_least_squares(market):
    system = jb.SimultaneousEquations(
        ["q ~ p + income", "q ~ p + cost"], instruments=["income", "cost"]
    )
    expected = np.linalg.lstsq(sm.add_constant(market[["income", "cost"]]), market[["q", "p"]])[0].T
    for method in "2sls", "3sls", "fiml":
        assert system.fit(market, method).reduced_form().to_numpy() == approx(expected)


def test_instrument_with_large_mean(market):
    system = jb.SimultaneousEquations(MARKET, instruments=INSTRUMENTS)
    for method in "3sls", "fiml":
        near, far = (system.fit(market.assign(cost=market.cost + x), method) for x in (0, 1e7))
        assert far.stderr()["supply ~ cost"] == approx(near.stderr()["supply ~ cost"], rel=1e-5)
        assert far.estimate["demand ~ p"] == approx(near.estimate["demand ~ p"], rel=1e-5)


def test_one_equation_gives_liml_and_its_diagnostics(market):
    system = jb.SimultaneousEquations("q ~ p + income", instruments=INSTRUMENTS)
    Z, Y = sm.add_constant(market[INSTRUMENTS]), market[["q", "p"]].to_numpy()
    short, long = (Y - X.to_numpy() @ np.linalg.lstsq(X, Y)[0] for X in (Z[["const", "income"]], Z))
    weights = eigh(short.T @ short, long.T @ long)[1][:, 0]
    assert system.fit(market).estimate["q ~ p"] == approx(-weights[1] / weights[0])

    fit = system.fit(market, "2sls")
    errors = (
        market.q
        - fit.estimate["q ~1"]
        - market[["p", "income"]] @ [fit.estimate["q ~ p"], fit.estimate["q ~ income"]]
    )
    actual = fit.diagnostics().loc["q"]
    assert actual.first_stage_f == approx(
        sm.OLS(market.p, Z).fit().f_test("cost = rain = 0").fvalue
    )
    assert (actual.sargan, actual.df) == (approx(200 * sm.OLS(errors, Z).fit().rsquared), 1)


def test_restrictions_and_white_errors(market):
    fit = jb.SimultaneousEquations("q ~ 0 + b*income + b*rain + 2*cost").fit(market, "2sls")
    expected = sm.OLS(market.q - 2 * market.cost, market.income + market.rain).fit(cov_type="HC0")
    assert (fit.estimate["b"], fit.stderr("sandwich")["b"]) == approx(
        (expected.params.iloc[0], expected.bse.iloc[0])
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            (["q ~ p + income + cost", "p ~ q + cost"],),
            jb.NotIdentifiedError,
            "'q' fails the order",
        ),
        (
            (["q ~ p + rain", "p ~ q + rain", "cost ~ q + income"],),
            jb.NotIdentifiedError,
            "'q' fails the rank",
        ),
        ((MARKET,), jb.InputError, "overdetermine.*instruments="),
        ((MARKET, None, ["q", "cost"]), jb.InputError, "'q' is on the left"),
        (("q ~ incme",), jb.InputError, "Did you mean 'income'"),
        (("q ~ p + income", "p = q - cost"), jb.InputError, "'p = q - cost' does not hold.*row 0"),
        (("q ~ p + income", "p = q * cost"), jb.InputError, "Line 1.*weighted sum"),
        (("q ~ p\nq ~~ p",), jb.InputError, "Line 2.*one variable, then ~"),
    ],
)
def test_invalid_input_raises(market, arguments, error, message):
    with pytest.raises(error, match=message):
        jb.SimultaneousEquations(*arguments).fit(market, "2sls")
