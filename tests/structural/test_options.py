"""Constraints, clusters, group labels, identification errors and files of earlier releases."""

import subprocess
import sys

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import jaxbayes as jb
from jaxbayes.structural.estimation.chi_square import NoncentralChiSquare, compute_p_value
from tests.structural.lavaan_cases import DIRECTORY, GROWTH, ITEMS, TWO, simulate_frame


@pytest.fixture(scope="module")
def frame():
    return simulate_frame()


@pytest.mark.parametrize("df", [1, 2, 7, 24.6, 1695, 120_000])
@pytest.mark.parametrize("ratio", [1e-9, 0.5, 1.02, 3, 40])
def test_chi_square_functions_match_scipy(df, ratio):
    statistic = ratio * df
    expected = stats.chi2.sf(statistic, int(df))
    assert compute_p_value(statistic, int(df)) == approx(expected, rel=1e-7, abs=1e-300)
    for probability in 0.05, 0.95:
        noncentrality = NoncentralChiSquare(statistic, df).find_noncentrality(probability)
        if noncentrality:
            assert stats.ncx2.cdf(statistic, df, noncentrality) == approx(probability, abs=1e-6)
        else:
            assert stats.chi2.cdf(statistic, df) <= probability


def test_fits_import_no_scipy_and_no_sampler():
    program = (
        "import sys, jaxbayes as jb; from tests.structural.lavaan_cases import *\n"
        "repr(jb.SEM(ITEMS, **ORDINAL).fit(simulate_frame()))\n"
        "repr(jb.SEM(TWO, estimator='MLR').fit(simulate_frame(['x1'])))\n"
        "assert not {'scipy.special', 'scipy.optimize', 'jaxbayes.mcmc'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=DIRECTORY.parents[1])


def test_active_bound_equals_fixed_value(heywood):
    bounded = jb.SEM("f =~ x1 + x2 + x3; x1 ~~ v*x1; v > 0").fit(heywood)
    fixed = jb.SEM("f =~ x1 + x2 + x3; x1 ~~ 0*x1").fit(heywood)
    assert (bounded.status, bounded.estimate["v"], bounded.stderr()["v"]) == ("boundary", 0, 0)
    assert "'v > 0'" in bounded.message
    assert bounded.estimate == approx(fixed.estimate, abs=1e-5)
    assert bounded.stderr() == approx(fixed.stderr(), abs=1e-5)


def test_equality_constraint_equals_shared_label_in_any_units(frame):
    data = frame.assign(x1=1e-3 * frame.x1, x4=1e4 * frame.x4)
    constrained = jb.SEM("f =~ x1 + a*x2 + b*x3 + x4; a == b").fit(data)
    tied = jb.SEM("f =~ x1 + a*x2 + a*x3 + x4").fit(data)
    assert constrained.indices == approx(tied.indices, rel=1e-6)
    assert constrained.stderr() == approx(tied.stderr(), rel=1e-4)


@pytest.mark.parametrize("constraints", ["a > 2; a < 1", "a == 1; a == 2", "m == 2", "a^2 == -1"])
def test_infeasible_constraints_raise(frame, constraints):
    with pytest.raises(jb.InputError, match="No estimate was found that satisfies"):
        jb.SEM(f"f =~ m*x1 + a*x2 + x3; {constraints}").fit(frame)


@pytest.mark.parametrize("missing_label", [None, np.nan])
def test_rows_without_a_label_are_dropped_and_counted(frame, missing_label):
    data = frame.astype({"school": object})
    data.loc[[0, 7], "school"], data["room"] = missing_label, data.room.mask(data.index == 9)
    sem = jb.SEM(TWO, group="school", cluster="room")
    fit, expected = sem.fit(data), sem.fit(data.drop([0, 7, 9]))
    assert (fit.groups, fit.dropped_row_count) == (expected.groups, 3)
    assert fit.stderr() == approx(expected.stderr())
    assert "3 rows dropped for a missing group or cluster label" in repr(fit)
    assert fit.scores().isna().all(axis=1).sum() == 3


def test_bootstrap_resamples_the_clusters_of_a_fit(frame):
    fit = jb.SEM("x9 ~ a*z1", cluster="room").fit(frame.loc[frame.index.repeat(4)])
    error = jb.bootstrap(fit, seed=0, replicates=100, keep="a").stderr()["x9 ~ z1"]
    assert error == approx(fit.stderr()["a"], rel=0.25)
    assert error > 1.5 * fit.stderr("expected")["a"]


@pytest.mark.parametrize(
    ("syntax", "options", "cause"),
    [
        ("f =~ NA*x1 + x2 + x3 + x4", {}, "Nothing sets the scale of f"),
        ("f =~ NA*x1 + x2 + x3", {"group": "school", "equal": "loadings"}, "the scale of f"),
        (GROWTH + "; i + s ~ 1", {}, "more free intercepts.*growth=True"),
        ("f =~ x1 + x2", {}, "f has only 2 indicators"),
        ("x1 ~ x2; x2 ~ x1", {}, "feedback loop"),
        ("x1 ~ z1; x2 ~ x1 + z1; x1 ~~ x2", {}, "x2 ~ x1 and x1 ~~ x2 explain the same"),
        ("f =~ x1 + x2 + x3; x1 ~~ x2", {}, "outnumber the variances"),
        (ITEMS + "; f ~ 1", {"ordered": True}, "thresholds of an item absorb"),
        (ITEMS + "; u2 ~*~ NA*u2", {"ordered": True}, "scale of the items u2"),
    ],
)
def test_identification_error_names_only_the_cause(frame, syntax, options, cause):
    with pytest.raises(jb.NotIdentifiedError, match=cause) as error:
        jb.SEM(syntax, **options).fit(frame)
    assert ("fixed loading" in str(error.value)) == ("scale of f" in cause)


@pytest.mark.parametrize(
    ("syntax", "options", "message"),
    [
        (TWO, {"estimator": "GLS"}, "estimator"),
        (TWO, {"estimator": "MLM", "missing": "ml"}, "no full-information"),
        (TWO, {"growth": "no"}, "True or False"),
        (TWO, {"cluster": "x1"}, "different columns"),
        (f"group: 1\n{TWO}\ngroup: 2\n{TWO}", {}, "2 group: blocks"),
        (f"group: 1\n{TWO}\ngroup: 2\nf =~ x1 + x2 + x3", {"group": "school"}, "differs from"),
        ("group: {1}\nx1 ~ x2\ngroup: {0}\nx1 ~ x2", {"group": "school"}, "Reorder the blocks"),
    ],
)
def test_invalid_options_raise(syntax, options, message):
    data = simulate_frame(["x1"])
    with pytest.raises(jb.InputError, match=message):
        jb.SEM(syntax.format(*data.school.unique()), **options).fit(data)


def test_posterior_refuses_what_it_would_ignore(frame):
    with pytest.raises(jb.InputError, match="Line 1: the posterior cannot be constrained"):
        jb.SEM("f =~ x1 + a*x2 + x3; a > 1").sample(frame, seed=0)
    with pytest.raises(jb.InputError, match="cannot allow for cluster="):
        jb.SEM(TWO, cluster="room").sample(frame, seed=0)
    assert jb.SEM("f =~ x1 + lower(1)*x2 + x3").model(frame).prior["f =~ x2"].low == 1


def test_difference_test_needs_one_estimator(frame):
    with pytest.raises(jb.InputError, match="one estimator"):
        jb.SEM(TWO).fit(frame).likelihood_ratio_test(jb.SEM(TWO, estimator="MLR").fit(frame))


def test_fit_of_0_3_0_keeps_its_parameters():
    """That release ignored `partial=` on a marker. The expected values are its own output."""
    sem = jb.SEM("f =~ x1 + x2 + x3 + x4", group="school", equal="loadings", partial="f =~ x1")
    fit = jb.load(DIRECTORY / "partial_marker_0.3.0.npz", sem)
    assert (fit.indices["df"], fit.estimate["f =~ x1.g2"]) == (7, 1)
    assert (fit.indices["chi_square"], fit.stderr()["f =~ x2"]) == approx((13.011156, 0.21436025))


def test_singular_cluster_robust_covariance_warns(frame):
    with pytest.warns(jb.ConvergenceWarning, match="3 clusters for 3 free parameters"):
        fit = jb.SEM("x1 ~ x2", cluster="room").fit(frame.assign(room=frame.room % 3))
    assert np.linalg.matrix_rank(fit.covariance().matrix, rtol=1e-9) == 2
