"""`fit_variational` against closed forms and quadrature."""

import pickle

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.approximate.variational.families import DenseNormal, FactorNormal

DIMENSION = 12
NORMAL = jb.Model(
    {"x": dist.Flat(shape=DIMENSION)},
    {"y": lambda x, chol: dist.MultivariateNormal(x, chol=chol)},
)
"""The posterior is Normal(y, chol cholᵀ), and the evidence is 1."""
COUNTS = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})


def generate_normal(seed):
    """A covariance of rank 2 plus a diagonal, with scales from 1e-6 to 1e6, and a distant mean."""
    rng = np.random.default_rng(seed)
    scale, factors = 10 ** rng.uniform(-6, 6, DIMENSION), rng.normal(0, 2, (DIMENSION, 2))
    whitened = np.eye(DIMENSION) + factors @ factors.T
    chol = scale[:, None] * np.linalg.cholesky(whitened)
    return {"y": 1000 * scale * rng.normal(size=DIMENSION), "chol": chol}, scale, whitened


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("options", "tolerance"), [({"covariance": "dense"}, 1e-3), ({"rank": 2}, 0.03)]
)
def test_normal_target_is_recovered_on_any_scale(seed, options, tolerance):
    data, scale, whitened = generate_normal(seed)
    fit = jb.fit_variational(NORMAL, data, seed=seed, tolerance=1e-3, **options)
    sd = scale * whitened.diagonal() ** 0.5
    assert fit.status == "converged"
    assert_allclose((fit.mean["x"] - data["y"]) / sd, 0, atol=tolerance)
    assert_allclose(fit.sd["x"], sd, tolerance)
    assert fit.elbo == pytest.approx(0, abs=tolerance)


def test_diagonal_fit_has_conditional_variances_and_warns():
    data, scale, whitened = generate_normal(0)
    fit = jb.fit_variational(NORMAL, data, seed=0, covariance="diagonal")
    precision = np.linalg.inv(whitened)
    expected_elbo = (np.linalg.slogdet(precision)[1] - np.log(precision.diagonal()).sum()) / 2
    assert abs(fit.elbo - expected_elbo) < 4 * fit.elbo_error < 0.3
    with pytest.warns(jb.ConvergenceWarning, match="variational approximation is poor"):
        table = fit.summary()
    assert_allclose((table["mean"] - data["y"]) / scale, 0, atol=0.01)
    assert_allclose(table["sd"], scale / precision.diagonal() ** 0.5, 0.01)
    with pytest.warns(jb.ConvergenceWarning, match="Pareto k"):
        fit.sample(seed=0)


def test_gamma_posterior_has_closed_form_optimum():
    """For Gamma(a, b), the best normal for the log has variance 1/a and mean log(a/b) − 1/(2a)."""
    x, a, b = np.array([3, 1, 4, 1, 5]), 16, 6
    density = jb.build_log_density(COUNTS, {"x": x})
    fit = jb.fit_variational(density, seed=0, tolerance=1e-5)
    expected = stats.lognorm(a**-0.5, scale=a / b * np.exp(-0.5 / a))
    row = fit.summary(0.9).loc["rate"]
    assert_allclose(row[["mean", "sd"]], [expected.mean(), expected.std()], 0.01)
    assert_allclose(row[["5%", "95%"]], expected.interval(0.9), 0.03)
    elbo = a * np.log(a / b) - a + np.log(2 * np.pi / a) / 2 - special.gammaln(x + 1).sum()
    assert abs(fit.elbo - elbo) < 4 * fit.elbo_error < 0.02
    draws = fit.sample(seed=1, draws=2000, resample=True)
    assert stats.kstest(draws["rate"][0], stats.gamma(a, scale=1 / b).cdf).pvalue > 0.001
    assert draws.attrs["pareto_k"] < 0.7
    assert "ELBO" in repr(fit)
    copy = pickle.loads(cloudpickle.dumps(fit))
    assert_array_equal(copy.sample(seed=2)["rate"], fit.sample(seed=2)["rate"])
    assert jb.fit_variational(density, seed=0, tolerance=1e-5).elbo == fit.elbo


@pytest.mark.slow
def test_centered_hierarchy_approaches_exact_evidence():
    """A normal in the centered coordinates of the eight schools is 2 nats or more short of it."""
    y, error = np.array([[28, 8, -3, 7, -1, 1, 18, 12.0], [15, 10, 16, 11, 9, 11, 10, 18]])
    model = jb.Model(
        {
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfCauchy(5),
            "theta": lambda mu, tau: dist.Normal(mu, tau).expand(8),
        },
        {"y": lambda theta, error: dist.Normal(theta, error)},
    )
    quantiles = stats.halfcauchy(scale=5).ppf((np.arange(200) + 0.5) / 200)
    covariances = [25 + np.diag(error**2 + tau**2) for tau in quantiles]
    log_evidence = np.log(np.mean([stats.multivariate_normal(cov=c).pdf(y) for c in covariances]))
    fit = jb.fit_variational(model, {"y": y, "error": error}, seed=0, covariance="diagonal")
    assert log_evidence - 0.5 < fit.elbo < log_evidence


@pytest.mark.slow
def test_fit_starts_at_heaviest_mode_and_warns_of_others():
    prior = dist.Mixture([0.2, 0.8], dist.Normal(jnp.array([0.0, 40.0]), 1))
    model = jb.Model({"x": prior})
    with pytest.warns(jb.ConvergenceWarning, match="several modes.*80% near x = 40"):
        fit = jb.fit_variational(model, {}, seed=0)
    assert fit.elbo == pytest.approx(np.log(0.8), abs=1e-3)
    local = jb.fit_variational(model, {}, seed=0, init={"x": 1.0})
    assert local.elbo == pytest.approx(np.log(0.2), abs=1e-3)


@pytest.mark.slow
def test_concentrated_angle_is_approximated_and_diffuse_angle_raises():
    model = jb.Model({"angle": lambda concentration: dist.VonMises(2.0, concentration)})
    fit = jb.fit_variational(model, {"concentration": 50.0}, seed=0, init={"angle": 1.5})
    assert fit.elbo == pytest.approx(0, abs=0.01)
    assert fit.mean["angle"] == pytest.approx(2, abs=0.01)
    with pytest.raises(jb.Error, match="angle angle is too diffuse"):
        jb.fit_variational(model, {"concentration": 0.5}, seed=0, init={"angle": 1.5})


@pytest.mark.slow
def test_marginalized_effects_are_drawn_and_inaccurate_integral_warns():
    """Laplace's integral is biased for effects of large variance with two binary rows each."""
    rng = np.random.default_rng(0)
    y = rng.binomial(1, special.expit(rng.normal(0, 3, 400)), (2, 400))
    prior = {"tau": dist.HalfNormal(5), "u": lambda tau: dist.Normal(0, tau).expand(400)}
    model = jb.Model(prior, {"y": lambda u: dist.Bernoulli(logits=u)})
    marginal = jb.marginalize_parameters(model, ["u"], node_count=1)
    fit = jb.fit_variational(marginal, {"y": y}, seed=0, init={"tau": 2})
    with pytest.warns(jb.ConvergenceWarning, match="integral over .* is inaccurate"):
        draws = fit.sample(seed=0, draws=10)
    assert draws["u"].shape == (1, 10, 400)


def test_exhausted_gradient_budget_warns_and_is_recorded_in_draws():
    with pytest.warns(jb.ConvergenceWarning, match="did not converge"):
        fit = jb.fit_variational(NORMAL, generate_normal(0)[0], seed=0, max_gradients=100)
    assert fit.status == "not converged"
    with pytest.warns(jb.ConvergenceWarning, match="did not converge"):
        fit.sample(seed=0)


def test_progress_bar_counts_gradients(capsys):
    fit = jb.fit_variational(COUNTS, {"x": [3, 1, 4, 1, 5]}, seed=0, progress=True)
    assert f"{fit.gradient_count}gradient" in capsys.readouterr().err


def test_invalid_models_and_options_raise():
    improper = jb.Model({"a": dist.Normal(0, 1), "b": dist.Flat()})
    with pytest.raises(jb.NotIdentifiedError, match="variance of b"):
        jb.fit_variational(improper, {}, seed=0, init={"a": 0})
    with pytest.raises(jb.InputError, match="'count' is discrete"):
        jb.fit_variational(jb.Model({"count": dist.Poisson(3)}), {}, seed=0)
    data = {"x": [3, 1, 4, 1, 5]}
    for options, message in [
        ({"covariance": "full"}, "covariance must be"),
        ({"covariance": "dense", "rank": 2}, "rank= requires"),
        ({"rank": 0}, "rank must be"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"init": {"rate": -1}}, "'rate'.*support"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            jb.fit_variational(COUNTS, data, seed=0, **options)


@pytest.mark.parametrize("rank", [0, 2, None])
def test_step_gradient_matches_finite_differences(rank):
    rng = np.random.default_rng(0)
    mean, scale = rng.normal(size=4), rng.lognormal(size=4)
    if rank is None:
        base = DenseNormal(mean, np.triu(rng.normal(size=(4, 4))))
    else:
        base = FactorNormal(mean, scale, rng.normal(size=(rank, 4)))
    noise, (step, direction) = base.draw_noise(rng, 8), rng.normal(0, 0.3, (2, *base.step_shape))

    def compute_objective(step):
        normal = base.apply_step(step)
        return np.sin(normal.transform_noise(noise)).sum(1).mean() + normal.log_determinant

    moved = base.apply_step(step)
    sums = moved.sum_gradients(noise, np.cos(moved.transform_noise(noise)))
    actual = np.vdot(base.compute_step_gradient(moved, sums / len(noise)), direction)
    upper, lower = (compute_objective(step + h * direction) for h in (1e-6, -1e-6))
    assert actual == pytest.approx((upper - lower) / 2e-6, abs=1e-7)
