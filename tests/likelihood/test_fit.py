"""A fit's errors, intervals, tests and tables, against least squares and closed forms."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

Z = stats.norm.ppf(0.975)
COUNTS = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})
COUNTED = {"x": np.array([2, 0, 5, 3, 1, 4])}
LINEAR = jb.Model(
    {"b": dist.Flat(shape=3), "s": dist.Flat(supports.positive)},
    {"y": lambda X, b, s: dist.Normal(X @ b, s)},
    {"ratio": lambda b: b[1] / b[2], "variance": lambda s: s**2},
)
N = 40
RNG = np.random.default_rng(0)
X = np.c_[np.ones(N), RNG.normal(size=(N, 2))]
Y = X @ [1, 0.3, 1] + RNG.normal(size=N) * (1 + abs(X[:, 1]))
DATA = {"X": X, "y": Y}
BREAD = np.linalg.inv(X.T @ X)
B = BREAD @ X.T @ Y
RSS = np.sum((Y - X @ B) ** 2)


@pytest.fixture(scope="module")
def fit():
    return jb.mle(LINEAR, DATA)


def test_poisson_estimate_is_mean_for_any_prior():
    fit = jb.mle(COUNTS, COUNTED)
    assert_allclose([fit.estimate["rate"], fit.stderr()["rate"]], [2.5, (2.5 / 6) ** 0.5])
    assert_allclose(fit.interval(0.95)["rate"], 2.5 + np.array([-Z, Z]) * (2.5 / 6) ** 0.5)


def test_posterior_mode_has_prior_and_no_jacobian():
    mode = jb.posterior_mode(COUNTS, COUNTED)
    assert_allclose([mode.estimate["rate"], mode.stderr()["rate"]], [16 / 7, 4 / 7])
    assert_allclose(mode.log_likelihood, stats.poisson(16 / 7).logpmf(COUNTED["x"]).sum())
    assert repr(mode).startswith("Posterior mode: converged")
    for call in (lambda: mode.aic, lambda: mode.stderr("sandwich"), lambda: mode.profile("rate")):
        with pytest.raises(jb.Error, match=r"jb\.mle"):
            call()


def test_regression_agrees_with_least_squares(fit):
    assert_allclose(fit.estimate["b"], B)
    assert fit.covariance().labels == ["b[0]", "b[1]", "b[2]", "s"]
    assert_allclose(fit.covariance().matrix[:3, :3], RSS / N * BREAD)
    assert_allclose(fit.stderr()["variance"], RSS / N * (2 / N) ** 0.5)
    slope = np.array([0, 1 / B[2], -B[1] / B[2] ** 2])
    assert_allclose(fit.stderr()["ratio"] ** 2, RSS / N * slope @ BREAD @ slope)
    deviance = N * np.log(2 * np.pi * RSS / N) + N
    assert_allclose([fit.aic, fit.bic], [deviance + 8, deviance + 4 * np.log(N)])


def test_sandwich_errors_are_white_and_liang_zeger(fit):
    each = X * (Y - X @ B)[:, None]
    assert_allclose(fit.covariance("sandwich").matrix[:3, :3], BREAD @ each.T @ each @ BREAD)
    labels = pd.Series(list("abcde") * 8, index=np.arange(N)[::-1])
    summed = each.reshape(8, 5, 3).sum(0)
    expected = np.sqrt(np.diag(BREAD @ summed.T @ summed @ BREAD))
    assert_allclose(fit.stderr("sandwich", clusters=labels)["b"], expected)
    for bad, words in [(labels[1:], "shape"), (["a"] * N, "two different"), ("firm", "no data")]:
        with pytest.raises(jb.InputError, match=words):
            fit.stderr("sandwich", clusters=bad)
    with pytest.raises(jb.InputError, match="requires"):
        fit.stderr(clusters=labels)


def test_one_observation_has_no_outer_product():
    fit = jb.mle(COUNTS, {"x": 7})
    for kind in ("outer", "sandwich"):
        with pytest.raises(jb.Error, match="too few"):
            fit.stderr(kind)


def test_profiles_match_their_closed_forms(fit):
    actual, allowed = fit.interval(0.95, method="profile"), RSS * np.expm1(Z**2 / N)
    assert_allclose(actual["b"], B + [[-1], [1]] * np.sqrt(allowed * np.diag(BREAD)))
    # Fieller's interval: (b₁ − r b₂)² = allowed × Var(b₁ − r b₂).
    form = np.outer(B, B) - allowed * BREAD
    assert_allclose(actual["ratio"], np.sort(np.roots([form[2, 2], -2 * form[1, 2], form[1, 1]])))
    ratios = [
        optimize.brentq(lambda r: N * (r - 1 - np.log(r)) - Z**2, *b) for b in [(1, 9), (0.1, 1)]
    ]
    assert_allclose(actual["variance"], RSS / N / np.array(ratios))
    table = fit.profile("b[1]", points=7)
    expected = -N / 2 * np.log1p((table["value"] - B[1]) ** 2 / (RSS * BREAD[1, 1]))
    assert_allclose(table["log_likelihood"] - fit.log_likelihood, expected, atol=1e-8)
    assert list(actual) == ["b", "s", "ratio", "variance"]


def test_profile_of_proportion_is_binomial():
    model = jb.Model(
        {"p": dist.Flat(supports.simplex, 3)}, {"x": lambda p: dist.Multinomial(12, p)}
    )
    for counts in ([1, 4, 7], [0, 4, 8]):
        ends = jb.mle(model, {"x": counts}).interval(method="profile")["p"]
        maximum = stats.binom.logpmf(counts, 12, np.array(counts) / 12)
        expected = np.where([np.array(counts) == 0, [False] * 3], 0, Z**2)
        assert_allclose(2 * (maximum - stats.binom.logpmf(counts, 12, ends)), expected, atol=1e-5)


def test_unbounded_profile_interval_ends_at_support_bound():
    model = jb.Model(
        {"v": dist.Flat(supports.positive)}, {"y": lambda v: dist.Normal(0, jnp.sqrt(1 + v))}
    )
    assert jb.mle(model, {"y": [1.2, -1.3, 1.1]}).interval(method="profile")["v"].low == 0


def test_fixed_elements_and_whole_parameters(fit):
    fixed = jb.mle(LINEAR, DATA, fixed={"b[1]": 0, "s": 2})
    rest = X[:, [0, 2]]
    assert_allclose(fixed.estimate["b"], np.insert(np.linalg.lstsq(rest, Y)[0], 1, 0))
    assert fixed.covariance().labels == ["b[0]", "b[2]"]
    assert_allclose(fixed.covariance().matrix, 4 * np.linalg.inv(rest.T @ rest))
    assert (fixed.estimate["s"], fixed.stderr()["s"], fixed.stderr()["b"][1]) == (2, 0, 0)
    everything = jb.mle(LINEAR, DATA, fixed={"b": B, "s": fit.estimate["s"]})
    assert (everything.free_parameters, everything.stderr()["ratio"]) == (0, 0)
    assert_allclose(everything.log_likelihood, fit.log_likelihood)
    assert "k = 0" in repr(everything)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": {"b[3]": 0}}, "Did you mean"),
        ({"fixed": {"ratio": 1}}, "derived"),
        ({"fixed": {"b": [1, 2]}}, "shape"),
        ({"fixed": {"s": -1}}, "s is outside its support"),
        ({"init": {"s": -1}}, "s is outside its support"),
        ({"init": {"sigma": 1}}, "no parameter"),
    ],
)
def test_invalid_values_are_named_in_error(options, words):
    with pytest.raises(jb.InputError, match=words):
        jb.mle(LINEAR, DATA, **options)


def test_discrete_parameters_and_parents_of_fixed_effects_must_be_fixed():
    model = jb.Model(
        {"k": dist.Poisson(3), "tau": dist.HalfNormal(1), "m": lambda tau: dist.Normal(0, tau)},
        {"y": lambda k, m: dist.Normal(k + m, 1)},
    )
    with pytest.raises(jb.InputError, match="prior of 'm' depends on tau"):
        jb.mle(model, {"y": [1.0, 2.0]}, fixed={"k": 2, "m": 0})
    with pytest.raises(jb.InputError, match="discrete k"):
        jb.mle(model, {"y": [1.0, 2.0]}, fixed={"tau": 2})
    fit = jb.mle(model, {"y": [1.0, 2.0]}, fixed={"k": 4, "tau": 2})
    assert fit.estimate == {"k": 4, "tau": 2, "m": pytest.approx(-2.5)}
    assert_allclose(fit.covariance("expected").matrix, [[0.5]])


def test_three_tests_of_linear_restriction(fit):
    null = {"b[0]": 1, "b[1]": 0}
    restricted = np.linalg.lstsq(X[:, 2:], Y - 1)[1][0]
    actual = [test(fit, null) for test in (jb.wald_test, jb.likelihood_ratio_test, jb.score_test)]
    expected = N * np.array([restricted / RSS - 1, np.log(restricted / RSS), 1 - RSS / restricted])
    assert_allclose([test.statistic for test in actual], expected)
    assert_allclose([test.p_value for test in actual], stats.chi2(2).sf(expected))
    z = (fit.estimate["ratio"] - 1) / fit.stderr("sandwich")["ratio"]
    assert_allclose(jb.wald_test(fit, {"ratio": 1}, kind="sandwich").statistic, z**2)


def test_score_test_of_simplex_is_pearson_statistic():
    model = jb.Model(
        {"p": dist.Flat(supports.simplex, 3)}, {"x": lambda p: dist.Multinomial(30, p)}
    )
    fit, null = jb.mle(model, {"x": [5, 10, 15]}), {"p": [0.3, 0.3, 0.4]}
    for test, power in [(jb.score_test, 1), (jb.likelihood_ratio_test, 0), (jb.wald_test, -2)]:
        actual, expected = (
            test(fit, null),
            stats.power_divergence([5, 10, 15], [9, 9, 12], lambda_=power),
        )
        assert_allclose([actual.statistic, actual.p_value], expected)


def test_invalid_comparison_raises_error(fit):
    smaller = jb.mle(LINEAR, DATA, fixed={"b[1]": 0})
    assert jb.likelihood_ratio_test(fit, smaller).df == 1
    with pytest.raises(jb.InputError, match="larger model first"):
        jb.likelihood_ratio_test(smaller, fit)
    with pytest.raises(jb.InputError, match="different observations"):
        jb.likelihood_ratio_test(fit, jb.mle(LINEAR, {"X": X, "y": -Y}, fixed={"b[1]": 0}))
    with pytest.raises(jb.InputError, match="already fixed"):
        jb.score_test(smaller, {"b[1]": 1})
    with pytest.raises(jb.Error, match="singular"):
        jb.wald_test(fit, {"s": 1, "variance": 1})


def test_labels_stay_text_in_tables_and_plots():
    model = jb.Model(
        {"m": dist.Normal(0, 1)},
        {"y": lambda m, g: dist.Normal(m[g], 1)},
        dims={"m": "g"},
        groups="g",
    )
    fit = jb.mle(model, {"g": ["<b>", "<b>", r"$\no$"], "y": [1.0, 2.0, 4.0]})
    row = fit.summary().loc["m[<b>]"]
    assert_allclose(row[:4], [1.5, 0.5**0.5, 4.5**0.5, 2 * stats.norm.sf(4.5**0.5)])
    assert "m[<b>]" in repr(fit)
    assert "<b>" not in fit._repr_html_() + fit.covariance()._repr_html_()
    axes = fit.plot_profile(r"m[$\no$]")
    axes.figure.canvas.draw()
    x, y = axes.lines[0].get_data()
    assert_allclose(y, -((x - 4) ** 2) / 2, atol=1e-8)
