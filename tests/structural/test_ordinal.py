"""Ordinal items: their statistics, inputs, files, and exploratory factors."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import jaxbayes as jb
from jaxbayes.structural.estimation.least_squares import LeastSquaresPoint
from jaxbayes.structural.statistics.normal import integrate_bivariate_density
from tests.structural.lavaan_cases import CASES, ITEMS, ORDINAL, simulate_frame

LABELS = ["never", "rarely", "sometimes", "often", "always"]


@pytest.fixture(scope="module")
def frame():
    return simulate_frame()


@pytest.fixture(scope="module")
def fit(frame):
    return jb.SEM(ITEMS, **ORDINAL).fit(frame)


@pytest.mark.parametrize("rho", [-0.999, -0.6, 0.05, 0.9, 0.999])
def test_bivariate_normal_matches_scipy(rho):
    h, k = points = np.random.default_rng(0).normal(size=(2, 1, 20)) * 1.5
    integral, density = integrate_bivariate_density(h, k, np.array([rho]))
    normal, points = stats.multivariate_normal(cov=[[1, rho], [rho, 1]]), points[:, 0].T
    expected = normal.cdf(points) - stats.norm.cdf(points).prod(1)
    assert integral[0] == approx(expected, abs=1e-10)
    assert density[0] == approx(normal.pdf(points), abs=1e-12)


def test_tetrachoric_correlation_at_median_splits_has_closed_form():
    counts = {(0, 0): 40, (0, 1): 10, (1, 0): 10, (1, 1): 40}
    rows = np.repeat(list(counts), list(counts.values()), 0)
    fit = jb.SEM("a ~~ b", ordered=True).fit({"a": rows[:, 0], "b": rows[:, 1]})
    assert fit.estimate["a ~~ b"] == approx(-np.cos(2 * np.pi * 0.4))


def test_empty_cell_of_binary_table_gets_half_a_count():
    rows = np.repeat([(0, 0), (1, 0), (1, 1)], [30, 20, 50], 0)
    rho = jb.SEM("a ~~ b", ordered=True).fit({"a": rows[:, 0], "b": rows[:, 1]}).estimate["a ~~ b"]
    normal = stats.multivariate_normal(cov=[[1, rho], [rho, 1]])
    assert normal.cdf(stats.norm.ppf([0.3, 0.5])) == approx(0.295, abs=1e-6)


@pytest.mark.parametrize("case", ["ordinal mediator", "mixed, in groups", "ordinal, stated"])
def test_jacobian_matches_finite_differences(case, frame):
    syntax, options, _ = CASES[case]
    options = options | {"parameterization": "delta"}
    optimum = jb.SEM(syntax, **options).fit(frame)._point
    direction = np.random.default_rng(0).normal(size=len(optimum.score))
    step = 1e-6 * optimum.table.row_jacobian @ direction
    up, down = (
        LeastSquaresPoint(optimum.table, optimum.samples, optimum.values + x) for x in (step, -step)
    )
    assert optimum.row_jacobian @ direction == approx((up.values - down.values) / 2e-6, abs=1e-7)
    for center, a, b in zip(optimum.implied, up.implied, down.implied, strict=True):
        assert center.jacobian @ direction == approx((a.statistics - b.statistics) / 2e-6, abs=1e-7)


def test_delta_and_theta_agree_for_an_ordinal_mediator(frame):
    syntax, options, _ = CASES["ordinal mediator"]
    theta, delta = (
        jb.SEM(syntax, ordered=options["ordered"], parameterization=x).fit(frame).standardized()
        for x in ("theta", "delta")
    )
    assert delta.estimate == approx(theta.estimate, abs=1e-7)
    assert delta.stderr() == approx(theta.stderr(), abs=1e-7)


def test_containers_and_codings_give_the_same_fit(frame, fit):
    items = frame[ORDINAL["ordered"]]
    text = items.map(lambda code: LABELS[code - 1])
    categorical = text.apply(pd.Categorical, categories=LABELS, ordered=True)
    enums = pl.DataFrame(text.to_dict("list")).cast(pl.Enum(LABELS))
    recoded = (10.0 * items**2).astype({"u2": "Int64"}).assign(u1=items.u1 > 1)
    for data, ordered in (categorical, None), (enums, None), (recoded.iloc[::-1], True):
        actual = jb.SEM(ITEMS, ordered=ordered).fit(data)
        assert actual.stderr() == approx(fit.stderr())
        assert actual.scores(data).sum().to_numpy() == approx(fit.scores().sum().to_numpy())
    numeric = items.apply(pd.Categorical, ordered=True)
    assert jb.SEM(ITEMS, ordered=False).fit(numeric).estimate == jb.SEM(ITEMS).fit(items).estimate


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"estimator": "MLR"}, {}, "needs continuous variables"),
        ({"estimator": "WLSMV", "ordered": None}, {}, "needs ordinal items"),
        ({"ordered": ["u1", "U2"]}, {}, "ordered names 'U2'"),
        ({"missing": "ml"}, {"u1": lambda d: d.u1.mask(d.index < 3)}, "missing='pairwise'"),
        ({"missing": "pairwise", "ordered": None}, {}, "is for ordinal items"),
        ({}, {"u2": lambda d: d.u2.map(LABELS.__getitem__)}, "order of the categories of 'u2'"),
        ({}, {"u2": lambda d: d.x2}, "300 categories"),
        ({}, {"u2": 3}, "'u2' is always 3"),
        ({}, {"u2": lambda d: d.u3}, "'u2' and 'u3' is estimated at 1"),
        ({"group": "school"}, {"u2": lambda d: d.u2.mask(d.index == 0, 9)}, "9.0 of 'u2' is empty"),
        ({"ordered": ["u2", "u3"]}, {}, "'u1' cannot be estimated. If it has two values"),
    ],
)
def test_invalid_input_names_the_cause(frame, options, change, message):
    with pytest.raises(jb.InputError, match=message):
        jb.SEM(ITEMS, **ORDINAL | options).fit(frame.assign(**change))


def test_separation_raises_no_maximum_error(frame):
    with pytest.raises(jb.NoMaximumError, match="regression of 'u1'"):
        jb.SEM(ITEMS + "; f ~ x1", **ORDINAL).fit(frame)


def test_likelihood_members_raise(frame, fit):
    with pytest.raises(jb.Error, match="no likelihood"):
        _ = fit.aic
    with pytest.raises(jb.InputError, match="no kind 'observed'"):
        fit.stderr("observed")
    with pytest.raises(jb.InputError, match="not available with ordinal items"):
        jb.SEM(ITEMS, **ORDINAL).model(frame)
    with pytest.raises(jb.InputError, match="not among the fitted categories"):
        fit.scores(frame.assign(u1=7))


def test_saved_and_pickled_fits_are_restored(tmp_path):
    data = simulate_frame(["u1"]).assign(
        u2=lambda d: pd.Categorical.from_codes(d.u2 - 1, LABELS, ordered=True)
    )
    options = {"ordered": ["u1", "u3"], "missing": "pairwise"}
    models = [
        jb.SEM("f =~ u1 + u2 + u3 + x4; f ~ z1", group="school", cluster="room", **options),
        jb.FactorAnalysis(1, variables=["u1", "u2", "u3", "x4"], **options),
    ]
    for model in models:
        fit = model.fit(data)
        fit.save(path := tmp_path / "fit.npz")
        for restored in jb.load(path), jb.load(path, model), pickle.loads(pickle.dumps(fit)):
            assert repr(restored) == repr(fit)
            pd.testing.assert_frame_equal(restored.scores(data), fit.scores())


def test_bootstrap_agrees_with_robust_errors(frame):
    fit = jb.SEM("f =~ u1 + u2 + u3", ordered=True, std_lv=True).fit(frame)
    errors = jb.bootstrap(fit, seed=0, replicates=80, keep=["f =~ u2", "u3 | t2"]).stderr()
    assert errors == approx({name: fit.stderr()[name] for name in errors}, rel=0.3)


@pytest.mark.parametrize("names", [ORDINAL["ordered"], ["u1", "u2", "x3", "u4", "x5", "u6"]])
def test_exploratory_fit_equals_an_echelon_sem(frame, names):
    ordered = [name for name in names if name.startswith("u")]
    fit = jb.FactorAnalysis(2, rotation="oblimin", variables=names, ordered=ordered).fit(frame)
    syntax = f"f =~ {'+'.join(names)}; g =~ {'+'.join(names[1:])}"
    sem = jb.SEM(syntax, ordered=ordered, std_lv=True, orthogonal=True).fit(frame)
    assert fit.indices == approx(sem.indices, rel=1e-5, abs=1e-6, nan_ok=True)
    assert fit.test().statistic == approx(sem.indices["chi_square_scaled"])
    expected = sem.standardized()
    for name in "u2 ~~ u2", "u4 | t2", f"{names[2]} ~~ {names[2]}":
        assert fit.estimate[name] == approx(expected.estimate[name], abs=1e-6)
        assert fit.stderr()[name] == approx(expected.stderr()[name], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["growth", "groups", "mlm", "mlr", "mlr_missing", "cluster", "wlsmv"]
)
def test_shared_lavaan_reference(shared, name):
    directory = shared / "reference" / "lavaan"
    case = json.loads((directory / f"{name}.json").read_text())
    options = {key.removeprefix("group."): x for key, x in case["options"].items()}
    sem = jb.SEM(case["syntax"], growth=case["function"] == "growth", **options)
    fit = sem.fit(pd.read_csv(directory / case["data"]))
    errors, measures = fit.stderr(), case["fit_measures"]
    for row in case["parameters"]:
        assert fit.estimate[row["name"]] == approx(row["estimate"], abs=2e-5)
        assert not row["free"] or errors[row["name"]] == approx(row["se"], abs=2e-5)
    for key in measures.keys() & {"chisq", "chisq.scaled", "cfi.scaled", "rmsea.robust", "srmr"}:
        actual = fit.indices[key.replace("chisq", "chi_square").replace(".", "_")]
        assert actual == approx(measures[key], rel=2e-5)


def test_numerals_in_lexicographic_order_raise(frame):
    numerals, sem = (frame.u4 + 6).astype(str), jb.SEM("f =~ x1 + x2 + u4")
    with pytest.raises(jb.InputError, match="'u4' are numerals that are sorted as text"):
        sem.fit(frame.assign(u4=pd.Categorical(numerals, ordered=True)))
    declared = pd.Categorical(numerals, ["7", "8", "9", "10", "11"], ordered=True)
    expected = sem.fit(frame.assign(u4=pd.Categorical(frame.u4, ordered=True)))
    assert sem.fit(frame.assign(u4=declared)).estimate == approx(expected.estimate)


def test_interaction_with_an_item_raises(frame):
    with pytest.raises(jb.InputError, match="'u4:z2' has the ordinal item 'u4'"):
        jb.SEM("u4 ~ z1; x7 ~ u4 + z2 + u4:z2", ordered="u4").fit(frame)


def test_equal_residuals_of_items_need_the_theta_parameterization(frame):
    syntax = "f =~ x1 + x2 + u4"
    options = {"ordered": "u4", "group": "school", "equal": "residuals"}
    with pytest.raises(jb.InputError, match=r"'u4 ~~ u4'.*parameterization='theta'"):
        jb.SEM(syntax, **options).fit(frame)
    fit = jb.SEM(syntax, partial="u4 ~~ u4", **options).fit(frame)
    assert fit.estimate["x1 ~~ x1"] == fit.estimate["x1 ~~ x1.g2"]
