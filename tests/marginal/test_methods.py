"""`mle`, `laplace` and `sample` on hierarchies and on marginal models."""

import cloudpickle
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist

GROUP_COUNT, GROUP_SIZE = 12, 5
ONE_WAY = jb.Model(
    prior={
        "mu": dist.Normal(0, 100),
        "tau": dist.HalfNormal(5),
        "sigma": dist.HalfNormal(5),
        "theta": lambda mu, tau: dist.Normal(mu, tau),
    },
    likelihood={"y": lambda theta, sigma, group: dist.Normal(theta[group], sigma)},
    derived={"contrast": lambda theta: theta[0] - theta[1]},
    dims={"theta": "group"},
    groups="group",
)


def simulate_one_way(scale=2.0):
    rng = np.random.default_rng(0)
    y = 10 + rng.normal(size=(GROUP_COUNT, GROUP_SIZE))
    y += scale * rng.normal(size=(GROUP_COUNT, 1))
    return y, {"y": y.ravel(), "group": np.repeat(list("abcdefghijkl"), GROUP_SIZE)}


def test_mle_of_centered_hierarchy_is_the_anova_estimate(tmp_path):
    y, data = simulate_one_way()
    fit, within, between = jb.mle(ONE_WAY, data), y.var(1, ddof=1).mean(), y.mean(1).var()
    variance = between - within / GROUP_SIZE
    expected = {"mu": y.mean(), "tau": variance**0.5, "sigma": within**0.5}
    assert fit.estimate == pytest.approx(expected, rel=1e-6)
    assert fit.stderr()["mu"] == pytest.approx((between / GROUP_COUNT) ** 0.5, rel=1e-4)
    sigma_error = (within / (2 * GROUP_COUNT * (GROUP_SIZE - 1))) ** 0.5
    assert fit.stderr()["sigma"] == pytest.approx(sigma_error, rel=1e-4)
    modes = y.mean() + variance / between * (y.mean(1) - y.mean())
    np.testing.assert_allclose(fit.random_effects["theta"], modes, rtol=1e-6)
    sd = (1 / variance + GROUP_SIZE / within) ** -0.5
    np.testing.assert_allclose(fit.random_effects.sd["theta"], sd, rtol=1e-6)
    assert fit.observations == y.size
    assert "theta by exact normal integration" in repr(fit)

    fit.save(path := tmp_path / "fit")
    for restored in (
        jb.load(path),
        jb.load(path, ONE_WAY),
        cloudpickle.loads(cloudpickle.dumps(fit)),
    ):
        np.testing.assert_allclose(restored.random_effects["theta"], modes, rtol=1e-6)
        assert restored.marginalization == fit.marginalization
    with pytest.raises(jb.InputError, match="dependent"):
        jb.bootstrap(fit, seed=0)


def test_zero_variance_is_a_boundary():
    y, data = simulate_one_way()
    y = y - 0.99 * y.mean(1, keepdims=True)
    fit = jb.mle(ONE_WAY, data | {"y": y.ravel()})
    assert fit.status == "boundary"
    assert fit.estimate["tau"] == 0
    assert fit.log_likelihood == pytest.approx(stats.norm(y.mean(), y.std()).logpdf(y).sum())


def test_confounded_variances_are_not_identified():
    y = simulate_one_way()[0][:, 0]
    model = ONE_WAY.replace(derived={"contrast": None})
    with pytest.raises(jb.NotIdentifiedError, match="tau, sigma"):
        jb.mle(model, {"y": y, "group": np.arange(GROUP_COUNT)})


def test_restricted_fit_gives_the_covariances_of_effects():
    rng = np.random.default_rng(0)
    group, x = np.arange(60) // 6, np.stack([np.ones(60), rng.normal(size=60)], 1)
    y = (x * rng.normal(size=(10, 2))[group]).sum(1) + rng.normal(size=60)
    model = jb.Model(
        prior={
            "sigma": dist.HalfNormal(1),
            "beta": dist.Flat(shape=2),
            "z": dist.Normal(0, 1).expand((10, 2)),
        },
        likelihood={
            "y": lambda sigma, beta, z, x: dist.Normal(x @ beta + (x * z[group]).sum(1), sigma)
        },
    )
    fit = jb.mle(model, {"y": y, "x": x}, marginalize=["beta", "z"])
    design = np.c_[x, (np.eye(10)[group, :, None] * x[:, None]).reshape(60, 20)]
    precision = design.T @ design / fit.estimate["sigma"] ** 2 + np.diag([0, 0] + [1] * 20)
    covariance, effects = np.linalg.inv(precision), fit.random_effects
    np.testing.assert_allclose(effects.compute_covariance("beta"), covariance[:2, :2])
    np.testing.assert_allclose(effects.compute_covariance("z"), covariance[2:, 2:], atol=1e-12)
    np.testing.assert_allclose(effects.compute_block_covariance("z")[1], covariance[4:6, 4:6])
    conditional = effects.compute_block_covariance("z", given="beta")
    np.testing.assert_allclose(conditional[1], np.linalg.inv(precision[4:6, 4:6]))


def test_mle_integrates_out_imputed_covariates():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y, x[:10] = 2 * x + rng.normal(size=40), np.nan
    model = jb.Model(
        prior={"slope": dist.Normal(0, 1)},
        likelihood={"x": dist.Normal(0, 1), "y": lambda slope, x: dist.Normal(slope * x, 1)},
        impute="x",
    )

    def compute_loss(slope):
        complete = stats.norm(slope * x[10:]).logpdf(y[10:]) + stats.norm.logpdf(x[10:])
        return -complete.sum() - stats.norm(0, np.hypot(1, slope)).logpdf(y[:10]).sum()

    fit, expected = jb.mle(model, {"x": x, "y": y}), optimize.minimize_scalar(compute_loss, (1, 3))
    assert fit.estimate["slope"] == pytest.approx(expected.x, rel=1e-6)
    assert fit.log_likelihood == pytest.approx(-expected.fun)


def test_laplace_error_is_reported_for_binary_pairs():
    rng = np.random.default_rng(0)
    y = rng.binomial(2, special.expit(2.5 * rng.normal(size=400)))
    model = jb.Model(
        prior={"scale": dist.HalfNormal(5), "z": dist.Normal(0, 1).expand(400)},
        likelihood={"y": lambda scale, z: dist.Binomial(2, logits=scale * z)},
    )
    grid = np.linspace(-8, 8, 801)

    def compute_discordance(scale):
        return stats.binom(2, special.expit(scale * grid)).pmf(1) @ stats.norm.pdf(grid) * 0.02

    expected = optimize.brentq(lambda x: compute_discordance(x) - np.mean(y == 1), 0.1, 9)
    assert jb.mle(model, {"y": y}, marginalize="z").estimate["scale"] == pytest.approx(
        expected, 0.01
    )
    with pytest.warns(jb.ConvergenceWarning, match="z by Laplace approximation is inaccurate"):
        fit = jb.mle(jb.marginalize_parameters(model, "z", 1), {"y": y})
    assert abs(fit.estimate["scale"] - expected) > fit.stderr()["scale"]


@pytest.mark.filterwarnings(
    "ignore:The Laplace approximation is poor"
)  # k is 0.77, from log(scale).
def test_laplace_of_noncentered_hierarchy_matches_numerical_posterior():
    rng = np.random.default_rng(0)
    y = rng.binomial(50, special.expit(-1.5 + 0.6 * rng.normal(size=15)))
    model = jb.Model(
        prior={
            "mu": dist.Normal(0, 10),
            "scale": dist.HalfNormal(2),
            "z": dist.Normal(0, 1).expand(15),
        },
        likelihood={"y": lambda mu, scale, z: dist.Binomial(50, logits=mu + scale * z)},
        derived={"first": lambda mu, scale, z: mu + scale * z[0]},
    )
    mu, log_scale, z = np.linspace(-3, 0, 61), np.linspace(-3, 1, 81), np.linspace(-6, 6, 81)
    logits = mu[:, None, None] + np.exp(log_scale)[:, None] * z
    masses = stats.binom(50, special.expit(logits)).pmf(y[:, None, None, None]) * stats.norm.pdf(z)
    prior = np.outer(stats.norm(0, 10).pdf(mu), stats.halfnorm(0, 2).pdf(np.exp(log_scale)))
    density = (0.15 * masses.sum(-1)).prod(0) * prior * np.exp(log_scale)
    weights = density[..., None] * masses[0] / masses[0].sum(-1, keepdims=True) / density.sum()
    first_mean = np.sum(weights * logits)
    first_sd = np.sum(weights * (logits - first_mean) ** 2) ** 0.5

    result = jb.laplace(model, {"y": y})
    summary, draws = result.summary(), result.sample(seed=0, resample=True)
    assert "z by adaptive Gauss-Hermite" in result.marginalization
    peak = np.exp(log_scale[density.max(0).argmax()])
    assert summary.loc["scale", "mode"] == pytest.approx(peak, rel=0.03)
    assert result.log_evidence == pytest.approx(np.log(density.sum() * 0.05**2), abs=0.15)
    assert summary.loc["first", "sd"] == pytest.approx(first_sd, rel=0.1)
    assert summary.loc["z[0]", "sd"] == pytest.approx(draws["z"][..., 0].std(), rel=0.15)
    assert draws["first"].mean() == pytest.approx(first_mean, abs=4 * first_sd / 1000**0.5)


def test_laplace_warns_before_reporting_a_poor_summary_or_evidence():
    result = jb.laplace(jb.Model({"x": dist.Cauchy(0, 1)}), {})
    for read in (result.summary, lambda: result.log_evidence):
        with pytest.warns(jb.ConvergenceWarning, match="poor"):
            read()


def test_sample_recovers_skewed_effects(tmp_path):
    y = np.array([0, 3, 1, 7, 2, 0, 12, 4])
    model = jb.Model(
        prior={"b": dist.Gamma(4, 4), "rate": lambda b: dist.Gamma(2, b).expand(8)},
        likelihood={"y": lambda rate: dist.Poisson(rate)},
    )
    marginal = jb.marginalize_parameters(model, "rate")
    draws = jb.sample(marginal, {"y": y}, seed=0)
    uniform = stats.gamma(2 + y).cdf(draws["rate"] * (1 + draws["b"][..., None]))
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.001
    assert "quadrature" in draws.attrs["marginalization"]
    draws.save(path := tmp_path / "draws.nc")
    assert jb.load(path, marginal).predict(seed=0)["y"].shape == (4, 1000, 8)


def test_mixture_without_labels_matches_gibbs_sampling():
    rng = np.random.default_rng(0)
    y = rng.normal(np.where(rng.random(60) < 0.35, -1.5, 1.5))
    model = jb.Model(
        prior={
            "weights": dist.Dirichlet(np.array([2.0, 2.0])),
            "means": dist.Normal(np.array([-2.0, 2.0]), 0.5),
            "label": lambda weights: dist.Categorical(weights).expand(60),
        },
        likelihood={"y": lambda means, label: dist.Normal(means[label], 1)},
    )
    summed = jb.sample(jb.marginalize_parameters(model, "label"), {"y": y}, seed=0)
    gibbs = jb.sample(model, {"y": y}, seed=1, method=jb.Gibbs())
    first, second = (x.summary(["weights", "means"], round_to="none") for x in (summed, gibbs))
    for moment in ("mean", "sd"):
        error = np.hypot(first[f"mcse_{moment}"], second[f"mcse_{moment}"])
        assert (abs(first[moment] - second[moment]) < 4 * error).all()
    probabilities = [x["label"].mean((0, 1)) for x in (summed, gibbs)]
    np.testing.assert_allclose(*probabilities, atol=4 * np.sqrt(2 * 0.25 / 2000))
    assert summed["label"].dtype == gibbs["label"].dtype


def test_restricted_likelihoods_require_the_same_fixed_effects():
    data = simulate_one_way()[1]
    flat = ONE_WAY.replace(prior={**ONE_WAY.prior, "mu": dist.Flat()})
    pooled = jb.Model(
        {"mu": dist.Flat(), "sigma": dist.HalfNormal(5)},
        {"y": lambda mu, sigma: dist.Normal(mu, sigma)},
    )
    full = jb.mle(jb.marginalize_parameters(flat, ["mu", "theta"]), data)
    null = jb.mle(jb.marginalize_parameters(pooled, "mu"), {"y": data["y"]})
    assert jb.likelihood_ratio_test(full, null).df == 1
    with pytest.raises(jb.InputError, match="same fixed effects"):
        jb.likelihood_ratio_test(full, jb.mle(pooled, {"y": data["y"]}))


def test_conditional_draws_of_dense_effects_are_skewed():
    matrix, counts = np.array([[1.0, 0], [0, 1], [1, 1], [1, 0]]), np.array([0, 1, 0, 0])
    model = jb.Model(
        {"unused": dist.Normal(0, 1), "u": dist.Normal(0, 2).expand(2)},
        {"counts": lambda u, matrix: dist.Poisson(log_rate=matrix @ u)},
    )
    data = {"matrix": matrix, "counts": counts}
    draws = jb.laplace(jb.marginalize_parameters(model, "u"), data).sample(seed=0, draws=4000)
    grid = np.stack(np.meshgrid(*[np.linspace(-10, 5, 100)] * 2), -1).reshape(-1, 2)
    log_likelihood = stats.poisson.logpmf(counts, np.exp(grid @ matrix.T)).sum(1)
    expected = special.softmax(log_likelihood - (grid**2).sum(1) / 8) @ grid
    actual = np.asarray(draws["u"])[0]
    np.testing.assert_array_less(abs(actual.mean(0) - expected), 4 * stats.sem(actual))
