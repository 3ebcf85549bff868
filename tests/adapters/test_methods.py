"""Every method on converted models, against the closed forms of a normal regression."""

import pickle

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import pymc as pm
import pytest
from numpyro import distributions as nd
from scipy import stats

import jaxbayes as jb
from benchmarks.galleries import data, numpyro_models, pymc_models

X, Y = data.x[:12], data.y[:12]
VARIANCE = 1 / (X @ X + 1 / 4)
MEAN = VARIANCE * X @ Y
LOG_EVIDENCE = stats.multivariate_normal(np.zeros(12), 4 * np.outer(X, X) + np.eye(12)).logpdf(Y)


def regress(row_count, x, y=None):
    slope = numpyro.sample("slope", nd.Normal(0, 2))
    with numpyro.plate("row", row_count):
        numpyro.sample("obs", nd.Normal(numpyro.deterministic("mean", slope * x), 1), obs=y)


@pytest.fixture(scope="module", params=["numpyro", "pymc"])
def problem(request):
    if request.param == "numpyro":
        return jb.convert_numpyro_model(regress), {"row_count": 12, "x": X, "y": Y}
    with pm.Model(coords={"row": list("abcdefghijkl")}) as model:
        mean = pm.Normal("slope", 0, 2) * pm.Data("x", X, dims="row")
        mean = pm.Deterministic("mean", mean, dims="row")
        pm.Normal("obs", mean, 1, observed=pm.Data("y", Y, dims="row"), dims="row")
    return jb.convert_pymc_model(model), {}


@pytest.fixture(scope="module")
def draws(problem):
    return jb.sample(*problem, seed=0)


def test_draws_and_pointwise_log_likelihood(draws, assert_moments):
    assert_moments(draws["slope"], MEAN, VARIANCE**0.5)
    tree = draws.to_arviz(log_likelihood=True)
    expected = stats.norm(draws["slope"][..., None] * X).logpdf(Y)
    np.testing.assert_allclose(tree.log_likelihood["obs"], expected)
    assert tree.observed_data["obs"].dims == ("row",)
    assert az.loo(tree).n_data_points == 12


def test_approximations_and_evidence(problem):
    assert jb.laplace(*problem).log_evidence == pytest.approx(LOG_EVIDENCE)
    assert jb.posterior_mode(*problem).estimate["slope"] == pytest.approx(MEAN)
    assert jb.fit_variational(*problem, seed=0).elbo == pytest.approx(LOG_EVIDENCE, abs=0.05)


@pytest.mark.parametrize("outcome", [{}, {"y": None}, {"y": np.zeros(2)}])
def test_new_rows_are_predicted(draws, outcome, assert_moments):
    x = np.array([3.0, -1.0])
    predictions = draws.predict({"x": x, **outcome}, seed=0)
    assert_moments(predictions["obs"], MEAN * x, np.sqrt(1 + VARIANCE * x**2))


def test_prior_predictive(problem, assert_moments):
    assert_moments(jb.prior_predictive(*problem, seed=0)["obs"], 0, np.sqrt(1 + 4 * X**2))


def test_batch_is_indexed_by_argument_name(problem):
    model, arguments = problem
    fit = jb.posterior_mode(model, arguments | {"y": np.stack([Y, -Y, 2 * Y])}, batch=["y"])
    np.testing.assert_allclose(fit.estimate["slope"], MEAN * np.array([1, -1, 2]))


def test_draws_are_saved_pickled_and_checkpointed(problem, draws, tmp_path):
    draws.save(tmp_path / "draws.nc")
    expected = draws.predict({"x": np.ones(3)}, seed=0)["obs"]
    for restored in (jb.load(tmp_path / "draws.nc", problem[0]), pickle.loads(pickle.dumps(draws))):
        np.testing.assert_allclose(restored.predict({"x": np.ones(3)}, seed=0)["obs"], expected)
    for _ in range(2):
        resumed = jb.sample(*problem, seed=0, checkpoint=tmp_path / "checkpoint")
        np.testing.assert_array_equal(resumed["slope"], draws["slope"])


def test_prediction_warns_that_it_ignores_a_factor():
    def model(y):
        mu = numpyro.sample("mu", nd.Normal())
        numpyro.factor("penalty", -(mu**2))
        numpyro.sample("y", nd.Normal(mu), obs=y)

    with pytest.warns(UserWarning, match="'penalty'"):
        prior = jb.prior_predictive(jb.convert_numpyro_model(model), {"y": jnp.ones(2)}, seed=0)
    assert set(prior) == {"mu", "y"}


def test_new_rows_are_predicted_beside_a_factor():
    def model(x, y):
        slope = numpyro.sample("slope", nd.Normal())
        numpyro.factor("penalty", -(slope**2))
        numpyro.sample("log_y", nd.Normal(slope * x), obs=jnp.log(y))

    fit = jb.posterior_mode(jb.convert_numpyro_model(model), {"x": X, "y": np.exp(Y)})
    with pytest.warns(UserWarning, match="'penalty'"):
        prediction = fit.predict({"x": np.array([2.0])})
    assert prediction.estimate["log_y"] == pytest.approx([2 * X @ Y / (X @ X + 3)])


def test_effects_are_marginalized_and_predicted_by_group():
    model, arguments = numpyro_models.MODELS["varying_intercepts"]
    marginal = jb.marginalize_parameters(jb.convert_numpyro_model(model), "intercept")
    assert jb.build_log_density(marginal, arguments).dimension == 4
    fit = jb.mle(marginal, arguments)
    rows = {"x": np.zeros(2), "group": np.array([5, 2])}
    actual = fit.predict(rows, append=True).estimate["y"]
    np.testing.assert_allclose(actual, fit.random_effects["intercept"][[5, 2]])


def test_series_from_scan_is_drawn_from_its_prior(assert_moments):
    def model():
        def advance(previous, _):
            return numpyro.sample("level", nd.Normal(previous, 1)), None

        numpyro_models.scan(advance, 0.0, jnp.arange(4))

    prior = jb.prior_predictive(jb.convert_numpyro_model(model), {}, seed=0)
    assert_moments(prior["level"], 0, np.sqrt([1, 2, 3, 4]))


def test_pymc_family_without_a_counterpart_is_simulated(assert_moments):
    with pm.Model() as model:
        pm.Gumbel("y", pm.Normal("mu") * pm.Data("x", np.ones(3)), 2, observed=np.zeros(3))
    prior = jb.prior_predictive(
        jb.convert_pymc_model(model), {"x": np.arange(2.0), "y": np.zeros(2)}, seed=0
    )
    assert_moments(prior["y"], 2 * np.euler_gamma, np.sqrt(np.arange(2) + 4 * np.pi**2 / 6))


def test_discrete_parameter_is_sampled(assert_moments):
    from scipy.special import gammaln, softmax

    totals, index = np.r_[0, np.cumsum(data.events)][:-1], np.arange(len(data.events))
    parts = (totals, index), (data.events.sum() - totals, len(index) - index)
    weights = softmax(sum(gammaln(2 + s) - (2 + s) * np.log(1 + n) for s, n in parts))
    draws = jb.sample(jb.convert_pymc_model(pymc_models.build_model("change_point")), {}, seed=0)
    assert_moments(draws["switch"], weights @ index)
