import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import jaxbayes as jb
from jaxbayes.structural.estimation.likelihood import LikelihoodPoint
from tests.structural.lavaan_cases import CASES, TWO, simulate_frame


@pytest.mark.parametrize("name", ["loop", "scalar", "missing, in groups", "label on a marker"])
def test_score_and_hessian_match_finite_differences(name):
    syntax, options, incomplete_columns = CASES[name]
    optimum = jb.SEM(syntax, **options).fit(simulate_frame(incomplete_columns))._point
    table, rng = optimum.table, np.random.default_rng(0)
    shift, direction = (
        table.row_jacobian @ rng.normal(0, 0.03, len(optimum.score)),
        rng.normal(size=len(optimum.score)),
    )
    center, up, down = (
        LikelihoodPoint(
            table, optimum.samples, optimum.values + shift + h * table.row_jacobian @ direction
        )
        for h in (0, 1e-6, -1e-6)
    )
    assert center.score @ direction == approx((up.objective - down.objective) / 2e-6, rel=1e-6)
    assert center.get_information("observed") @ direction == approx(
        (down.score - up.score) / 2e-6, rel=1e-5, abs=1e-4
    )


def test_expected_information_with_missing_values_is_sum_over_rows(two_factors):
    data = two_factors(n=150)
    data = data.mask(np.random.default_rng(0).random(data.shape) < 0.3).dropna(how="all")
    optimum = jb.SEM(TWO).fit(data)._point
    direction = np.random.default_rng(1).normal(size=len(optimum.score))
    (mean, covariance), up = (
        LikelihoodPoint(
            optimum.table,
            optimum.samples,
            optimum.values + h * optimum.table.row_jacobian @ direction,
        ).moments[0]
        for h in (0, 1e-7)
    )
    shift, change, total = (up.mean - mean) / 1e-7, (up.covariance - covariance) / 1e-7, 0.0
    for is_observed in data.notna().to_numpy():
        precision = np.linalg.inv(covariance[is_observed][:, is_observed])
        relative = precision @ change[is_observed][:, is_observed]
        total += (
            shift[is_observed] @ precision @ shift[is_observed] + np.trace(relative @ relative) / 2
        )
    assert direction @ optimum.get_information("expected") @ direction == approx(total, rel=1e-5)


def test_containers_and_dtypes_give_the_same_fit(two_factors):
    clean = (two_factors() * 10).round()
    clean.iloc[3, 1] = np.nan
    expected = jb.SEM(TWO).fit(clean).estimate
    converted = clean.astype({"x1": "int32", "x2": "Int64", "x3": object, "x4": "float32"})
    converted = converted.assign(note="text").iloc[::-1, ::-1].set_axis([7] * len(clean))
    for data in converted, pl.from_pandas(clean), clean.to_dict("list"):
        fit = jb.SEM(TWO).fit(data)
        assert fit.estimate == approx(expected, rel=1e-7)
        assert len(fit.scores()) == len(clean)


def test_fit_is_invariant_to_column_units_and_signs(two_factors):
    data, units = two_factors(), np.array([1e6, -1e-6, 1, -1e3, 1e-4, 1])
    plain, scaled = (jb.SEM(TWO).fit(x) for x in (data, data * units + 1e4 * units))
    assert scaled.status == "converged"
    assert scaled.indices["chi_square"] == approx(plain.indices["chi_square"])
    assert scaled.summary().z.abs().to_numpy() == approx(
        plain.summary().z.abs().to_numpy(), nan_ok=True
    )
    assert scaled.estimate["f =~ x2"] == approx(-1e-12 * plain.estimate["f =~ x2"], rel=1e-6, abs=0)


def test_predictor_with_large_mean_matches_least_squares(two_factors):
    data = two_factors().assign(year=lambda d: 1e9 + d.x2)
    fit = jb.SEM("x1 ~ 1 + year").fit(data)
    slope, intercept = np.polyfit(data.year - 1e9, data.x1, 1)
    intercept -= 1e9 * slope
    assert (fit.estimate["x1 ~ year"], fit.estimate["x1 ~ 1"]) == approx((slope, intercept))
    error = (fit.estimate["x1 ~~ x1"] / len(data) / data.year.var(ddof=0)) ** 0.5
    assert fit.stderr()["x1~year"] == approx(error)
    assert fit.stderr()["x1 ~1"] == approx(error * data.year.mean())
    assert (fit.indices["df"], fit.indices["cfi"], fit.indices["rmsea"]) == (0, 1, 0)


def test_covariance_matrices(two_factors):
    data, sem = two_factors(), jb.SEM(TWO)
    expected, matrix = sem.fit(data), data.cov()
    for given in (
        matrix,
        matrix.where(np.tri(6, dtype=bool)),
        matrix.iloc[::-1],
        pl.from_pandas(matrix),
    ):
        fit = sem.fit(given, n=len(data))
        assert fit.stderr() == approx(expected.stderr())
        assert fit.indices == approx(expected.indices)
    with pytest.raises(jb.InputError, match="need the rows"):
        fit.stderr("sandwich")
    with pytest.raises(jb.InputError, match="look like a covariance matrix"):
        sem.fit(matrix)
    with pytest.raises(jb.InputError, match="symmetric"):
        sem.fit(matrix * np.tri(6), n=400)
    with pytest.raises(jb.InputError, match="needs means="):
        jb.SEM(TWO + "; x1 ~ 1").fit(matrix, n=400)


def test_covariance_matrices_of_groups():
    sem, data = jb.SEM(TWO, group="school", equal=["loadings", "intercepts"]), simulate_frame()
    parts = {
        label: rows.drop(columns="school") for label, rows in data.groupby("school", sort=False)
    }
    fit = sem.fit(
        {k: x.cov() for k, x in parts.items()},
        n={k: len(x) for k, x in parts.items()},
        means={k: x.mean() for k, x in parts.items()},
    )
    assert fit.estimate == approx(sem.fit(data).estimate)
    assert fit.groups == list(parts)


def test_rows_with_missing_predictors_are_kept():
    data = simulate_frame().assign(z1=lambda d: d.z1.where(d.x1 < 2))
    fit = jb.SEM("x1 ~ z1 + z2").fit(data)
    assert (fit.observations, fit.indices["df"]) == (300, 0)
    # The missing values are monotone, so the likelihood factors (Anderson 1957).
    is_observed = data.dropna()
    slopes = np.linalg.lstsq(is_observed[["x1", "z2"]].assign(one=1.0), is_observed.z1)[0]
    assert fit.estimate["z1 ~1"] == approx(slopes @ [data.x1.mean(), data.z2.mean(), 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.rename(columns={"x2": "X2 "}), "no column 'x2'. Did you mean 'X2 '"),
        (lambda d: d.assign(x2=4), "'x2' is constant at 4"),
        (lambda d: d.assign(x2=np.nan), "'x2' has no values"),
        (lambda d: d.assign(x2=["1.5"] * 399 + ["n/a"]), "'x2' must hold numbers, but holds 'n/a'"),
        (lambda d: d.assign(x2=d.x2.where(d.index != 5, np.inf)), r"x2\[5\] is infinite"),
        (lambda d: d.assign(x2=d.x1 - 2 * d.x5), "'x1', 'x2', 'x5' are collinear"),
        (lambda d: pd.concat([d, d.x2], axis=1), "more than one column named 'x2'"),
        (lambda d: d.head(5), "5 usable rows for 6 variables"),
        (lambda d: d.head(0), "0 usable rows"),
        (lambda d: d.to_numpy(), "a dict, a data frame"),
    ],
)
def test_invalid_column_raises_input_error(two_factors, change, message):
    with pytest.raises(jb.InputError, match=message):
        jb.SEM(TWO).fit(change(two_factors()))


@pytest.mark.parametrize(
    ("syntax", "message"),
    [
        (
            "f =~ NA*x1 + x2 + x3 + x4",
            "f =~ x1, f =~ x2, f =~ x3, f =~ x4, f ~~ f. Fix or equate 1",
        ),
        ("f =~ x1 + x2 + x3; g =~ x4 + x5; f ~~ 0*g", "of g =~ x5, x4 ~~ x4, x5 ~~ x5, g ~~ g\\."),
        ("x1 ~ x2; x2 ~ x1", "x1 ~ x2, x2 ~ x1"),
        (TWO + "; f ~ 1", "of f ~1, x1 ~1, x2 ~1, x3 ~1\\."),
    ],
)
def test_unidentified_parameters_are_named(two_factors, syntax, message):
    with pytest.raises(jb.NotIdentifiedError, match=message):
        jb.SEM(syntax).fit(two_factors())


def test_heywood_case(heywood):
    with pytest.warns(jb.ConvergenceWarning, match=r"Heywood.*x1 ~~ x1 is negative \(-0.28\)"):
        fit = jb.SEM("f =~ x1 + x2 + x3").fit(heywood)
    assert (fit.status, fit.estimate["x1 ~~ x1"]) == ("heywood", approx(-0.28))
    assert "Heywood" in repr(fit)


def test_correlation_beyond_one():
    matrix = np.full((4, 4), 0.5) - 0.2 * np.kron(np.eye(2), np.ones((2, 2))) + 0.7 * np.eye(4)
    with pytest.warns(jb.ConvergenceWarning, match="among f, g imply a correlation beyond one"):
        jb.SEM("f =~ a + b; g =~ c + d").fit(pd.DataFrame(matrix, columns=list("abcd")), n=100)


@pytest.mark.parametrize("seed", range(4))
def test_bifactor_model_with_reversed_items_recovers_parameters(seed):
    rng, names = np.random.default_rng(seed), [f"x{k}" for k in range(9)]
    narrow = np.kron(np.eye(3), np.ones((3, 1))) * rng.uniform(0.3, 0.6, (9, 1))
    loadings = np.hstack([narrow * rng.choice([-1, 1], (9, 1)), rng.uniform(0.4, 1, (9, 1))])
    syntax = [f"f{k} =~ {' + '.join(names[3 * k : 3 * k + 3])}" for k in range(3)]
    syntax += [
        f"g =~ {' + '.join(names)}",
        "g ~~ 0*f0 + 0*f1 + 0*f2; f0 ~~ 0*f1 + 0*f2; f1 ~~ 0*f2",
    ]
    matrix = pd.DataFrame(loadings @ loadings.T + 0.5 * np.eye(9), columns=names)
    fit = jb.SEM(syntax).fit(matrix, n=500)
    assert fit.indices["chi_square"] == approx(0, abs=1e-7)
    assert fit.estimate["f1 =~ x4"] == approx(loadings[4, 1] / loadings[3, 1])


def test_fit_converges_from_wrong_marker_sign(two_factors):
    wrong = jb.SEM(
        "f =~ x1 + start(-30)*x2 + start(-40)*x3; f ~~ start(0.001)*f; g =~ x4 + x5 + x6"
    )
    assert wrong.fit(two_factors()).log_likelihood == approx(
        jb.SEM(TWO).fit(two_factors()).log_likelihood
    )


def test_no_maximum_is_reported():
    # With b and c uncorrelated, only an infinite variance of f would fit.
    matrix = pd.DataFrame([[1, 0.5, 0.5], [0.5, 1, 0], [0.5, 0, 1]], columns=list("abc"))
    with pytest.raises((jb.Error, jb.ConvergenceWarning), match=r"f ~~ f|a ~~ a"):
        jb.SEM("f =~ a + b + c").fit(matrix, n=100)


def test_name_lookup_ignores_spacing_and_order(two_factors):
    fit = jb.SEM("f =~ x1 + a*x2 + x3; g =~ x4 + x5 + x6; d := abs(-a)").fit(two_factors())
    assert fit.estimate["f=~x2"] == fit.estimate["a"] == fit.estimate["d"]
    assert fit.stderr()["d"] == approx(fit.covariance()["f =~ x2", "f =~ x2"] ** 0.5)
    with pytest.raises(jb.InputError, match="For profile intervals"):
        fit.interval(0.9, method="profile")
    assert fit.interval(0.9, "wald")["g~~f"].low == approx(
        fit.estimate["f ~~ g"] - 1.644854 * fit.stderr()["f ~~ g"]
    )
    with pytest.raises(KeyError, match="Did you mean 'f =~ x"):
        fit.estimate["f =~ x7"]
    assert pickle.loads(pickle.dumps(fit)).estimate["a"] == fit.estimate["a"]


def test_scores_of_new_rows():
    data = simulate_frame(["x1"]).set_axis(range(100, 400))
    for options in {"missing": "listwise"}, {"group": "school"}:
        fit = jb.SEM(TWO + "; f ~ z1", **options).fit(data)
        rows = data.dropna().iloc[[5, 2]]
        pd.testing.assert_frame_equal(fit.scores(rows), fit.scores().loc[rows.index])


def test_likelihood_ratio_needs_the_same_data(two_factors):
    first, other = (jb.SEM(TWO).fit(two_factors(seed)) for seed in (0, 1))
    with pytest.raises(jb.InputError, match="same variables, rows"):
        first.likelihood_ratio_test(other)
    with pytest.raises(jb.InputError, match="not nested"):
        first.likelihood_ratio_test(first)


def test_fit_does_not_compile(two_factors, caplog):
    with jax.log_compiles():
        fit = jb.SEM(TWO + "; g ~ b*f; d := exp(b)").fit(two_factors())
        fit.standardized().summary("sandwich"), fit.modification_indices(), fit.scores(), repr(fit)
    assert not caplog.records


def test_labels_are_escaped_in_html_and_plots(two_factors):
    fit = jb.SEM("f =~ `$a$` + `<b>` + x3").fit(
        two_factors().rename(columns={"x1": "$a$", "x2": "<b>"})
    )
    assert "f =~ &lt;b&gt;" in fit._repr_html_()
    ax = fit.plot(standardized=False)
    texts = {text.get_text(): text for text in ax.texts}
    assert texts.keys() == {
        "f",
        "$a$",
        "<b>",
        "x3",
        *(f"{x:.2f}" for x in list(fit.estimate.values())[:3]),
    }
    assert not texts["$a$"].get_parse_math()
    plt.close(ax.figure)
