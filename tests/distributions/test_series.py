"""Markov and hidden Markov series, against enumeration, closed forms and statsmodels."""

import itertools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

KEY = jax.random.key(0)
DRAW_COUNT = 20_000
INITIAL = np.array([0.5, 0.3, 0.2])
TRANSITION = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])
LEFT_TO_RIGHT = np.array([[0.9, 0.1, 0.0], [0.0, 0.8, 0.2], [0.0, 0.0, 1.0]])
MEANS = np.array([-2.0, 0.0, 3.0])


def build_ar1(phi=0.8, sigma=0.5, step_count=6):
    initial = dist.Normal(0, sigma / jnp.sqrt(1 - phi**2))
    return dist.Markov(initial, lambda x: dist.Normal(phi * x, sigma), step_count=step_count)


def compute_ar1_covariance(phi=0.8, sigma=0.5, step_count=6):
    lags = abs(np.subtract.outer(*[np.arange(step_count)] * 2))
    return sigma**2 / (1 - phi**2) * phi**lags


def assert_draws_match_moments(distribution):
    draws = np.asarray(distribution.sample(KEY, DRAW_COUNT))
    mean, variance = distribution.mean(), distribution.variance()
    squares = (draws - mean) ** 2
    assert (abs(draws.mean(0) - mean) < 5 * np.sqrt(variance / DRAW_COUNT)).all()
    assert (abs(squares.mean(0) - variance) < 5 * squares.std(0) / DRAW_COUNT**0.5).all()


def test_autoregression_equals_multivariate_normal():
    series, joint = build_ar1(), dist.MultivariateNormal(0, compute_ar1_covariance())
    x = np.random.default_rng(0).normal(size=(2, 6))
    expected = stats.multivariate_normal(np.zeros(6), joint.cov).logpdf(x)
    np.testing.assert_allclose(series.log_prob(x), expected)
    np.testing.assert_allclose(series.compute_pointwise_log_prob(x).sum(-1), expected)
    for distribution in series, joint:
        prefix, rest = (
            distribution.marginalize_to_prefix(4),
            distribution.condition_on_prefix(x[:, :4]),
        )
        np.testing.assert_allclose(prefix.log_prob(x[:, :4]) + rest.log_prob(x[:, 4:]), expected)
        np.testing.assert_allclose(rest.mean(), x[:, 3:4] * [0.8, 0.64])
        np.testing.assert_allclose(rest.variance(), [[0.25, 0.41]] * 2)
    assert_draws_match_moments(series.condition_on_prefix(x[:, :4]))


def test_second_order_likelihood_and_forecast_match_statsmodels():
    y, phi = np.random.default_rng(1).normal(size=30), np.array([0.5, 0.3])
    reference = sm.tsa.ARIMA(y, order=(2, 0, 0), trend="n").filter([*phi, 0.49])
    autocovariance = 0.49 * sm.tsa.ArmaProcess([1, *-phi], [1]).acovf(2)
    initial = dist.MultivariateNormal(0, autocovariance[[[0, 1], [1, 0]]])
    series = dist.Markov(initial, lambda x: dist.Normal(x @ phi[::-1], 0.7), 35, order=2)
    terms = series.marginalize_to_prefix(30).compute_pointwise_log_prob(y)
    np.testing.assert_allclose(terms, reference.llf_obs)
    forecast, expected = series.condition_on_prefix(y), reference.get_forecast(5)
    np.testing.assert_allclose(forecast.mean(), expected.predicted_mean)
    np.testing.assert_allclose(forecast.variance(), expected.var_pred_mean)
    assert_draws_match_moments(series)


def test_vector_state_with_inputs_has_time_as_first_axis():
    matrix, shifts = np.array([[0.5, 0.3], [-0.2, 0.7]]), np.arange(4.0)
    series = dist.Markov(
        dist.Normal(0, 1).expand(2), lambda x, u: dist.Normal(matrix @ x + u, 2), inputs=(shifts,)
    )
    x = np.random.default_rng(2).normal(size=(4, 2))
    steps = stats.norm(x[:-1] @ matrix.T + shifts[1:, None], 2).logpdf(x[1:])
    expected = np.vstack([stats.norm.logpdf(x[0]), steps])
    np.testing.assert_allclose(series.compute_pointwise_log_prob(x), expected)
    assert_draws_match_moments(series)


def test_discrete_states_index_arrays():
    chain = dist.Markov(
        dist.Categorical(INITIAL), lambda k: dist.Categorical(jnp.asarray(TRANSITION)[k]), 3
    )
    np.testing.assert_allclose(chain.log_prob([0, 2, 1]), np.log(0.5 * 0.05 * 0.1))
    assert chain.log_prob([0, 3, 1]) == chain.log_prob([0.5, 1, 1]) == -np.inf
    last = np.bincount(chain.sample(KEY, DRAW_COUNT)[:, 2]) / DRAW_COUNT
    np.testing.assert_allclose(last, INITIAL @ TRANSITION @ TRANSITION, atol=2.5 / DRAW_COUNT**0.5)
    with pytest.raises(jb.Error, match="not linear"):
        chain.mean()


def test_markov_traces_closed_over_parameters_and_pickles():
    x = np.linspace(-1, 1, 6)

    def compute_expected(phi):
        return dist.MultivariateNormal(0, compute_ar1_covariance(phi)).log_prob(x)

    gradient = jax.jit(jax.grad(lambda phi: build_ar1(phi).log_prob(x)))(0.3)
    np.testing.assert_allclose(gradient, jax.grad(compute_expected)(0.3))
    restored = cloudpickle.loads(cloudpickle.dumps(build_ar1(0.3).expand(2)))
    np.testing.assert_allclose(restored.log_prob(x), [compute_expected(0.3)] * 2)


def test_markov_likelihood_has_one_observation_for_each_step():
    y = np.asarray(build_ar1(step_count=60).sample(KEY))
    model = jb.Model(
        {"phi": dist.Flat(), "sigma": dist.Flat(supports.positive)},
        {
            "y": lambda phi, sigma: dist.Markov(
                dist.Flat(), lambda x: dist.Normal(phi * x, sigma), 60
            )
        },
    )
    fit, expected = jb.mle(model, {"y": y}), sm.tsa.AutoReg(y, 1, trend="n").fit()
    assert fit.observations == 59
    np.testing.assert_allclose([fit.estimate["phi"], fit.bic], [*expected.params, expected.bic])
    robust = sm.OLS(y[1:], y[:-1]).fit(cov_type="HC0")
    np.testing.assert_allclose(fit.stderr("sandwich")["phi"], robust.bse[0], 1e-6)


def test_bic_raises_for_one_joint_observation(tmp_path):
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.MultivariateNormal(mu, np.eye(5))})
    fit = jb.mle(model, {"y": np.arange(5.0)})
    assert "BIC" not in str(fit)
    fit.save(tmp_path / "fit.npz")
    for result in fit, jb.load(tmp_path / "fit.npz"):
        with pytest.raises(jb.Error, match="ambiguous"):
            _ = result.bic


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda x: dist.Normal(x, 1),), "needs step_count"),
        ((lambda x: x, 3), "must return a distribution"),
        ((lambda x, u: dist.Normal(x, 1), 3, (np.ones(2),)), "one row for each of the 3 steps"),
        ((lambda x: dist.Normal(x, np.ones(2)), 3), "Expand initial"),
        ((lambda x: dist.Poisson(x), 3), "one kind of support"),
        ((lambda x: dist.Masked(dist.Normal(x, 1), True), 3), "cannot be Masked"),
    ],
)
def test_invalid_markov_arguments_raise(arguments, message):
    with pytest.raises(jb.InputError, match=message):
        dist.Markov(dist.Normal(0, 1), *arguments)


def enumerate_paths(initial, transitions, log_emissions):
    """The log likelihood and the smoothed state probabilities, as differentiable sums."""
    step_count, state_count = log_emissions.shape
    paths = np.array(list(itertools.product(range(state_count), repeat=step_count)))
    steps = np.arange(step_count)
    transitions = jnp.broadcast_to(transitions, (step_count, state_count, state_count))
    weights = initial[paths[:, 0]] * transitions[steps[1:], paths[:, :-1], paths[:, 1:]].prod(1)
    logs = log_emissions[steps, paths].sum(1) + jnp.log(weights)
    return jax.nn.logsumexp(logs), jnp.tensordot(jax.nn.softmax(logs), np.eye(3)[paths], 1)


@pytest.mark.parametrize(
    ("initial", "transition", "y"),
    [
        (INITIAL, TRANSITION, [0.3, -2.0, 4.0, 1.0, 0.0]),
        (INITIAL, np.random.default_rng(0).dirichlet([1, 1, 1], (5, 3)), [0.3, -2, 4, 1, 0]),
        # The outlier favors an unreachable state by a factor that underflows.
        (np.array([1.0, 0, 0]), LEFT_TO_RIGHT, [0.3, 900.0, -900.0, 1.0, 0.0]),
    ],
)
def test_hidden_markov_matches_enumeration(initial, transition, y, run):
    y = np.array(y, float)

    def evaluate(y):
        hmm = dist.HiddenMarkov(initial, transition, dist.Normal(MEANS, 1).expand((5, 3)))
        rest = hmm.condition_on_prefix(y[:3]).log_prob(y[3:])
        totals = [hmm.log_prob(y), hmm.compute_pointwise_log_prob(y).sum()]
        return [
            *totals,
            hmm.marginalize_to_prefix(3).log_prob(y[:3]) + rest,
        ], hmm.compute_state_probs(y)

    totals, probs = run(evaluate, y)
    expected = enumerate_paths(initial, transition, stats.norm(MEANS).logpdf(y[:, None]))
    np.testing.assert_allclose(totals, [expected[0]] * 3, 1e-12)
    np.testing.assert_allclose(probs, expected[1], atol=1e-9)


@pytest.mark.parametrize("offset", [0.0, -300.0])
def test_hidden_markov_hessian_matches_enumeration(offset, run):
    """The offset makes one transition so improbable that the log-space recursion runs."""
    y = np.array([0.3, -2.0, 4.0, 1.0])

    def build_parts(theta):
        logits = (np.log(TRANSITION) * theta[0]).at[0, 2].add(offset)
        emissions = dist.Normal(MEANS * theta[1], theta[2]).expand((4, 3))
        return jax.nn.softmax(INITIAL * theta[3]), jax.nn.softmax(logits), emissions

    def compute_expected(theta):
        initial, transition, emissions = build_parts(theta)
        return enumerate_paths(initial, transition, emissions.log_prob(y[:, None]))[0]

    actual = run(jax.hessian(lambda x: dist.HiddenMarkov(*build_parts(x)).log_prob(y)), np.ones(4))
    np.testing.assert_allclose(actual, run(jax.hessian(compute_expected), np.ones(4)), 1e-9, 1e-12)


def test_hidden_markov_matches_statsmodels():
    transition = np.array([[0.9, 0.1], [0.2, 0.8]])

    def build_likelihood(stay, mu, sigma):
        matrix = jnp.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
        stationary = (1 - stay[::-1]) / (2 - stay.sum())
        return dist.HiddenMarkov(stationary, matrix, dist.Normal(mu, sigma).expand((200, 2)))

    y = np.asarray(build_likelihood(np.diag(transition), np.array([0.0, 3.0]), 1.0).sample(KEY))
    prior = {
        "stay": dist.Flat(supports.unit_interval, 2),
        "mu": dist.Flat(supports.ordered, 2),
        "sigma": dist.Flat(supports.positive),
    }
    fit = jb.mle(jb.Model(prior, {"y": build_likelihood}), {"y": y})
    stay, mu, sigma = fit.estimate.values()
    expected = sm.tsa.MarkovRegression(y, 2).smooth(
        [stay[0], 1 - stay[1], *mu, sigma**2], cov_type="approx"
    )
    hmm = build_likelihood(stay, mu, sigma)
    np.testing.assert_allclose([fit.log_likelihood, fit.bic], [expected.llf, expected.bic], 1e-10)
    np.testing.assert_allclose(hmm.compute_pointwise_log_prob(y), expected.llf_obs, 1e-9)
    np.testing.assert_allclose(
        hmm.compute_state_probs(y), expected.smoothed_marginal_probabilities, atol=1e-10
    )
    np.testing.assert_allclose([*fit.stderr()["stay"], *fit.stderr()["mu"]], expected.bse[:4], 1e-5)


def test_hidden_markov_draws_match_moments_in_a_batch():
    emissions = [dist.Poisson(np.arange(1.0, 7.0)), dist.Geometric(0.5), dist.Binomial(9, 0.5)]
    hmm = dist.HiddenMarkov(INITIAL, TRANSITION, emissions)
    np.testing.assert_allclose(hmm.mean()[1], INITIAL @ TRANSITION @ [2, 1, 4.5])
    forecast = hmm.condition_on_prefix([[0, 1, 12], [4, 5, 4]])
    assert (forecast.batch_shape, forecast.event_shape) == ((2,), (3,))
    assert_draws_match_moments(forecast)


def test_masked_emissions_skip_missing_steps():
    y = np.array([0.3, np.nan, 4.0, 1.0])
    emissions = dist.Masked(dist.Normal(MEANS, 1), ~np.isnan(y)[:, None])
    hmm = dist.HiddenMarkov(INITIAL, TRANSITION, emissions)
    table = np.nan_to_num(stats.norm(MEANS).logpdf(y[:, None]))
    np.testing.assert_allclose(hmm.log_prob(y), enumerate_paths(INITIAL, TRANSITION, table)[0])
    np.testing.assert_array_equal(hmm.get_frequencies(), [1, 0, 1, 1])
    assert hmm.compute_pointwise_log_prob(y)[1] == 0
