import numpy as np
import pytest
from pytest import approx
from statsmodels.multivariate.factor_rotation import rotate_factors

import jaxbayes as jb
from tests.structural.lavaan_cases import simulate_frame

SIX = [f"x{k}" for k in range(1, 7)]


def test_oblimin_matches_statsmodels():
    data = simulate_frame().iloc[:, :9]
    unrotated = jb.FactorAnalysis(3, rotation=None).fit(data).loadings.to_numpy()
    fit = jb.FactorAnalysis(3, rotation="oblimin").fit(data)
    actual, expected = fit.loadings.to_numpy(), rotate_factors(unrotated, "quartimin")[0]
    assert np.sort(abs(actual), 1) == approx(np.sort(abs(expected), 1), abs=1e-4)
    assert actual @ fit.factor_correlations.to_numpy() @ actual.T == approx(unrotated @ unrotated.T)


@pytest.mark.parametrize("incomplete_columns", [[], ["x1", "x5"]])
def test_agrees_with_the_same_model_in_sem(incomplete_columns):
    fit = jb.FactorAnalysis(2, variables=SIX).fit(data := simulate_frame(incomplete_columns))
    sem = jb.SEM("f =~ x1 + x2 + x3 + x5 + x6; g =~ x4 + x2 + x3 + x5 + x6").fit(data)
    assert fit.indices == approx(sem.indices, rel=1e-6)
    names = [f"{name} ~~ {name}" for name in SIX]
    for kind in None, "sandwich":
        ours, theirs = (
            one.summary(kind).loc[names].to_numpy()[:, :2] for one in (fit, sem.standardized())
        )
        assert ours == approx(theirs, rel=1e-5)


def test_errors_of_rotated_loadings_match_their_sampling_spread(two_factors):
    analysis, count = jb.FactorAnalysis(2, rotation="oblimin"), 150
    fits = [analysis.fit(two_factors(seed)) for seed in range(count)]

    def picked(fit, values):
        own, other = ("f1", "f2") if fit.estimate["f1 =~ x1"] > 0.4 else ("f2", "f1")
        return [values[name] for name in (f"{own} =~ x1", f"{other} =~ x1", "f1 ~~ f2", "x2 ~~ x2")]

    row_jacobian = np.std([picked(fit, fit.estimate) for fit in fits], 0)
    errors = np.mean([picked(fit, fit.stderr()) for fit in fits[:20]], 0)
    assert errors == approx(row_jacobian, rel=3.5 / (2 * count) ** 0.5)


def test_scores_have_their_textbook_weights(two_factors):
    data = two_factors()
    fit, z = (
        jb.FactorAnalysis(2, rotation="oblimin").fit(data),
        (data - data.mean()) / data.std(ddof=0),
    )
    L, Phi, psi = (x.to_numpy() for x in (fit.loadings, fit.factor_correlations, fit.uniquenesses))
    regression = np.linalg.solve(L @ Phi @ L.T + np.diag(psi), L @ Phi)
    bartlett = L / psi[:, None] @ np.linalg.inv(L.T / psi @ L)
    assert fit.scores().to_numpy() == approx(z.to_numpy() @ regression, abs=1e-7)
    assert fit.scores(data, "bartlett").to_numpy() == approx(z.to_numpy() @ bartlett, abs=1e-7)


def test_arrays_and_matrices(two_factors):
    data, analysis = two_factors(), jb.FactorAnalysis(2)
    expected = analysis.fit(data)
    for fit in analysis.fit(data.to_numpy() * 1e6), analysis.fit(data.corr(), n=400):
        assert fit.estimate == approx(expected.estimate, abs=1e-7)
        assert fit.stderr() == approx(expected.stderr(), abs=1e-5)


def test_number_of_factors():
    table = jb.FactorAnalysis(4).compare(simulate_frame().iloc[:, :9])
    assert list(table.df) == [27, 19, 12, 6]
    assert list(table.p_value > 0.01) == [False, False, True, True]
    assert table.bic.idxmin() == 3


def test_heywood_case(heywood):
    with pytest.warns(jb.ConvergenceWarning, match="Heywood.*uniqueness of x1 is at its bound"):
        fit = jb.FactorAnalysis(factors=1).fit(heywood)
    assert fit.status == "heywood"
    assert list(fit.loadings.f1) == approx([1, 0.8, 0.8], abs=1e-6)
    assert list(fit.uniquenesses) == approx([0, 0.36, 0.36], abs=1e-6)
    # The factor is x1, so the other loadings are correlations, with errors (1 − r²) / √n.
    assert fit.stderr()["f1 =~ x2"] == approx(0.36 / 200**0.5, rel=1e-4)
    assert np.isnan(fit.stderr()["x1 ~~ x1"])


def test_invalid_input_raises(two_factors):
    data = two_factors()
    with pytest.raises((jb.NotIdentifiedError, jb.ConvergenceWarning)):
        jb.FactorAnalysis(1).fit(np.eye(4), n=100)
    with pytest.raises(jb.NotIdentifiedError, match="6 variables identify at most 3 factors"):
        jb.FactorAnalysis(4).fit(data)
    with pytest.raises(jb.InputError, match="'school' must hold numbers"):
        jb.FactorAnalysis(1).fit(data.assign(school="north"))
    with pytest.raises(jb.InputError, match="Did you mean 'varimax'"):
        jb.FactorAnalysis(1, rotation="varymax")
    with pytest.raises(jb.InputError, match="For priors on loadings"):
        jb.FactorAnalysis(1).model(data, priors={"f1 =~ x1": jb.distributions.Normal(0, 1)})
