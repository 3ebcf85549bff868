"""Mixed models under every method, against closed forms."""

import pickle

import arviz as az
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import integrate, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.regression import estimation
from tests.regression.r_cases import simulate_frame

FRAME = simulate_frame()
GROUP_COUNT, GROUP_SIZE = 12, 5
ONE_WAY = jb.Regression("y ~ 1 + (1 | g)")


def simulate_one_way(sd):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(GROUP_COUNT, GROUP_SIZE))
    y = y + sd * rng.normal(size=(GROUP_COUNT, 1)) if sd else y - 0.8 * y.mean(1, keepdims=True)
    return pd.DataFrame({"y": 10 + y.ravel(), "g": np.repeat(list("abcdefghijkl"), GROUP_SIZE)})


@pytest.fixture(scope="module")
def one_way():
    frame = simulate_one_way(sd=1.5)
    return frame, ONE_WAY.fit(frame)


def test_reml_is_the_analysis_of_variance(one_way):
    frame, fit = one_way
    means, within = frame.groupby("g").y.mean(), frame.groupby("g").y.var().mean()
    between = means.var() - within / GROUP_SIZE
    assert fit.estimate["sigma"] == approx(within**0.5, rel=1e-5)
    assert fit.estimate["sd(Intercept | g)"] == approx(between**0.5, rel=1e-5)
    assert fit.stderr()["Intercept"] == approx(means.sem(), rel=1e-5)
    modes = between / means.var() * (means - means.mean())
    assert fit.random_effects["g"].Intercept.to_dict() == approx(modes.to_dict(), abs=1e-5)

    with pytest.raises(jb.InputError, match="'z' in row 0, which was not fitted"):
        fit.predict({"g": ["z"]})
    prediction = fit.predict({"g": ["z"]}, new_groups=True)
    assert prediction.estimate["y"] == approx([means.mean()])
    assert prediction.stderr()["y"] == approx([np.sqrt(between + means.sem() ** 2)], rel=1e-5)


def test_singular_fit_is_a_boundary():
    frame = simulate_one_way(sd=0)
    fit = ONE_WAY.fit(frame)
    assert fit.status == "boundary" and "Singular fit" in repr(fit)
    assert fit.estimate["sd(Intercept | g)"] == 0 and np.isnan(fit.stderr()["sd(Intercept | g)"])
    assert fit.stderr()["Intercept"] == approx(frame.y.sem(), rel=1e-5)
    assert fit.predict().stderr()["y"] == approx(frame.y.sem(), rel=1e-5)


@pytest.mark.parametrize("scale, shift", [(1e-7, 0), (1e8, 0), (1, 1e10)])
def test_fit_does_not_depend_on_units(one_way, scale, shift):
    frame, fit = one_way
    other = ONE_WAY.fit(frame.assign(y=frame.y * scale + shift))
    assert other.status == "converged"
    for name in ("sigma", "sd(Intercept | g)"):
        assert other.estimate[name] / scale == approx(fit.estimate[name], rel=1e-4)
    assert other.stderr() == approx({k: scale * x for k, x in fit.stderr().items()}, 1e-4, abs=0)


def test_saved_and_pickled_fits_are_whole(one_way, tmp_path):
    frame, fit = one_way
    fit.save(tmp_path / "fit.npz")
    for copy in jb.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)):
        assert repr(copy) == repr(fit)
        assert copy.predict(frame[:7]).summary().equals(fit.predict(frame[:7]).summary())


def test_likelihood_ratio_test_refuses_reml_with_other_fixed_effects(one_way):
    frame, fit = one_way
    null = jb.Regression("y ~ 1").fit(frame, reml=True)
    test = jb.likelihood_ratio_test(fit, null)
    between, within = GROUP_SIZE * frame.groupby("g").y.mean().var(), fit.estimate["sigma"] ** 2
    expected = 59 * np.log(frame.y.var()) - 11 * np.log(between) - 48 * np.log(within)
    assert (test.statistic, test.df) == (approx(expected, rel=1e-5), 1)
    for other in ONE_WAY.fit(frame, reml=False), jb.Regression("y ~ 0").fit(frame, reml=True):
        with pytest.raises(jb.InputError, match="reml=False"):
            jb.likelihood_ratio_test(fit, other)


@pytest.mark.parametrize("sd", [1.5, 0])
def test_profile_interval_ends_where_the_deviance_is_critical(sd):
    from scipy.optimize import minimize_scalar

    frame = simulate_one_way(sd)
    fit = ONE_WAY.fit(frame, reml=False)
    residuals = (frame.y - frame.y.mean()).to_numpy().reshape(GROUP_COUNT, GROUP_SIZE)

    def compute_deviance(sigma, scale):
        normal = stats.multivariate_normal(cov=scale**2 + sigma**2 * np.eye(GROUP_SIZE))
        return 2 * (fit.log_likelihood - normal.logpdf(residuals).sum())

    low, high = fit.interval(method="profile")["sd(Intercept | g)"]
    assert sd or low == approx(0, abs=1e-6)
    for bound in (low, high) if sd else (high,):
        deviance = minimize_scalar(compute_deviance, bounds=(0.3, 3), args=(bound,)).fun
        assert deviance == approx(stats.chi2(1).ppf(0.95), abs=1e-3)


@pytest.mark.parametrize("clusters", [None, "g"])
def test_bootstrap_recovers_the_standard_error(one_way, clusters):
    _, fit = one_way
    result = jb.bootstrap(fit, seed=0, replicates=100, clusters=clusters)
    assert result.stderr()["Intercept"] == approx(fit.stderr()["Intercept"], rel=0.3)


def test_bootstrap_resamples_weighted_observations():
    frame = pd.DataFrame({"y": [0, 1, 2], "frequency": [300, 200, 100]})
    fit = jb.Regression("y ~ 1", "ordinal", weights="frequency").fit(frame)
    result = jb.bootstrap(fit, seed=0, replicates=100)
    assert result.stderr()["thresholds"] == approx(fit.stderr()["thresholds"], rel=0.3)


def test_weights_are_repeated_rows(one_way):
    frame = one_way[0].assign(frequency=np.arange(60) % 4)
    weighted = jb.Regression("y ~ 1 + (1 | g)", weights="frequency").fit(frame)
    repeated = ONE_WAY.fit(frame.loc[frame.index.repeat(frame.frequency)])
    assert weighted.estimate == approx(repeated.estimate, rel=1e-5)
    assert weighted.stderr() == approx(repeated.stderr(), rel=1e-3)
    assert weighted.bic == approx(repeated.bic)


def test_marginal_effect_averages_over_groups():
    fit = jb.Regression("flag ~ x + (1 | g)", "bernoulli").fit(FRAME)
    intercept, slope, sd = fit.estimate.values()

    def compute_slope(z):
        mean = special.expit(intercept + slope * FRAME.x + sd * z)
        return slope * np.mean(mean * (1 - mean))

    expected = integrate.quad(lambda z: compute_slope(z) * stats.norm.pdf(z), -9, 9)[0]
    assert fit.compute_marginal_effects().estimate["x"] == approx(expected, rel=1e-6)
    conditional = fit.compute_marginal_effects(random_effects=False)
    assert conditional.estimate["x"] == approx(compute_slope(0), rel=1e-6)


def test_separation_in_a_mixed_model_raises():
    frame = FRAME.assign(flag=FRAME.flag.mask(FRAME.a == "q", 1))
    with pytest.raises(jb.NoMaximumError, match=r"a\[q\]"):
        jb.Regression("flag ~ a + (1 | g)", "bernoulli").fit(frame)


def test_posterior_matches_quadrature(one_way, assert_moments):
    frame = pd.concat([one_way[0], pd.DataFrame({"y": [np.nan], "g": ["a"]})])
    priors = {"Intercept": dist.Flat(), "sd(Intercept | g)": dist.Exponential(2)}
    draws = ONE_WAY.sample(frame, seed=0, priors=priors)
    assert draws.attrs["dropped_row_count"] == 1

    sd, sigma = np.meshgrid(np.linspace(0.01, 5, 300), np.linspace(0.3, 2, 300))
    groups, total = frame.groupby("g").y, sigma**2 + GROUP_SIZE * sd**2
    log_density = (
        -48 * (np.log(sigma) + groups.var().mean() / sigma**2 / 2)
        - 11 * (np.log(total) + GROUP_SIZE * groups.mean().var() / total) / 2
        - 2 * sd
        - (sigma / (2.5 * frame.y.std(ddof=0))) ** 2 / 2
    )
    weights = special.softmax(log_density)
    assert_moments(draws["sd(Intercept | g)"], np.sum(weights * sd))
    assert_moments(draws["sigma"], np.sum(weights * sigma))

    assert az.loo(draws.to_arviz(log_likelihood=True)).n_data_points == 60
    y = draws.predict(pd.DataFrame({"g": ["new"]}), seed=0, new_groups=True)["y"]
    variance = np.sum(weights * (sd**2 + sigma**2 + total / 60))
    assert_moments(y, frame.y.mean(), np.sqrt(variance))


def test_model_gives_the_same_maximum_as_fit():
    regression = jb.Regression("y ~ x + a + (x | g) + (1 | item)")
    fit = regression.fit(FRAME, reml=False)
    other = jb.mle(regression.model(FRAME), FRAME, init=fit)
    assert other.log_likelihood == approx(fit.log_likelihood, abs=1e-5)
    assert {name: other.estimate[name] for name in fit.estimate} == approx(fit.estimate, abs=1e-3)


def test_default_priors_are_weak_for_uncentered_interactions():
    rng, year = np.random.default_rng(0), np.repeat(np.arange(2000.0, 2020), 10)
    frame = pd.DataFrame({"year": year, "dose": np.tile([0, 1], 100)})
    frame["y"] = rng.normal((year - 2010) * (1 - frame.dose / 2), 3)
    matrix = np.column_stack([np.ones(200), year, frame.dose, year * frame.dose])
    expected = np.linalg.lstsq(matrix, frame.y)[0][-1]
    result = jb.laplace(jb.Regression("y ~ year * dose").model(frame), frame)
    assert result.mode["year:dose"] == approx(expected, rel=0.01)


def test_likelihood_ratio_test_requires_one_node_count():
    frame = FRAME.assign(y=FRAME.k)
    laplace = jb.Regression("y ~ (1 | g)", "poisson").fit(frame)
    quadrature = jb.Regression("y ~ x + (1 | g)", "poisson").fit(frame, node_count=3)
    with pytest.raises(jb.InputError, match="node_count=3 and node_count=1"):
        jb.likelihood_ratio_test(quadrature, laplace)


@pytest.mark.parametrize(
    "priors, message",
    [
        ({"sd(Intercept|g)": dist.HalfNormal(1)}, r"Did you mean 'sd\(Intercept \| g\)'"),
        ({"sigma": dist.Normal(0, 1)}, "within its support"),
        ({"cor(g)": dist.LKJ(3, 1)}, "shape of its default"),
        ({"a": 1.0}, "must be a distribution"),
    ],
)
def test_invalid_priors_raise(priors, message):
    with pytest.raises(jb.InputError, match=message):
        jb.Regression("y ~ a + (x | g)").model(FRAME, priors=priors)


@pytest.mark.parametrize(
    "formula, reml",
    [
        ("y ~ x + (x | g) + (t || item) + (1 | g:h)", True),
        ("heavy ~ x + offset(t) + (x | item)", False),
    ],
)
def test_cross_products_match_the_marginal_density(monkeypatch, formula, reml):
    regression = jb.Regression(formula, weights="n" if reml else None)
    with monkeypatch.context() as patch:
        patch.setattr(estimation, "mle", None)
        fit = regression.fit(FRAME, reml=reml)
    monkeypatch.setattr(estimation, "maximize_linear_model", lambda *arguments: None)
    expected = regression.fit(FRAME, reml=reml)
    assert fit.status == expected.status
    assert fit.log_likelihood == approx(expected.log_likelihood, abs=1e-7)
    assert fit.estimate == approx(expected.estimate, abs=1e-5, nan_ok=True)
    assert fit.stderr() == approx(expected.stderr(), rel=2e-3, nan_ok=True)
    assert fit.predict().estimate["link"] == approx(expected.predict().estimate["link"], abs=1e-4)


def test_identical_grouping_factors_are_not_identified():
    with pytest.raises(jb.NotIdentifiedError, match="covariance of"):
        jb.Regression("y ~ (1 | g) + (1 | copy)").fit(FRAME.assign(copy=FRAME.g))
