"""The coordinates in which HMC moves a Markov series, zero-sum effects and angles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model.reparameterized_density import ReparameterizedDensity

SHIFTS = np.array([0.0, 0.5, -1.0, 2.0])
PRIORS = {
    "linear": lambda s: dist.Markov(
        dist.Normal(1, s), lambda x, u: dist.StudentT(4, u * x + s, s + u**2), inputs=(SHIFTS,)
    ).expand(2),
    "flat start": lambda s: dist.Markov(dist.Flat(), lambda x: dist.Normal(x, s), 4),
    "nonlinear": lambda s: dist.Markov(dist.Flat(), lambda x: dist.Normal(jnp.sin(x), s + x**2), 4),
    "positive": lambda s: dist.Markov(
        dist.HalfNormal(s), lambda x: dist.LogNormal(jnp.log(x), s), 4
    ),
    "second order": lambda s: dist.Markov(
        dist.Normal(0, s).expand(2), lambda x: dist.Normal(2 * x[1] - x[0], s), 4, order=2
    ),
    "vector": lambda s: dist.Markov(
        dist.Normal(0, 1).expand(2), lambda x: dist.MultivariateNormal(x[::-1], s + np.eye(2)), 3
    ),
    "zero sum": lambda s: dist.ZeroSumNormal(s, 4).expand(2),
    "graph": lambda s: dist.ICAR([[0, 1], [1, 2], [3, 4]], s, 5),
}


@pytest.mark.parametrize("name", PRIORS)
def test_coordinates_have_the_jacobian_of_their_map(name):
    target = jb.build_log_density(jb.Model({"s": dist.HalfNormal(1), "u": PRIORS[name]}), {})
    density, default = ReparameterizedDensity.from_target(target)
    rng = np.random.default_rng(0)
    position, centering = rng.normal(size=target.dimension), default.centering
    assert len(centering) == target.dimension - 1
    sites = None if default.sites is None else rng.uniform(size=default.sites.shape)
    adapted = default._replace(centering=rng.choice([0, 0.5, 1], len(centering)), sites=sites)

    def convert(position, arguments):
        return target.program.unconstrain(
            density.compute_recorded(position, arguments), target.arguments
        )

    def evaluate(position, arguments):
        plain = convert(position, arguments)
        log_jacobian = jnp.linalg.slogdet(jax.jacfwd(convert)(position, arguments))[1]
        return plain, density.build_function(arguments)(position), target(plain) + log_jacobian

    evaluate = jax.jit(evaluate, compiler_options={"xla_backend_optimization_level": 0})
    np.testing.assert_allclose(*evaluate(position, adapted)[1:], 1e-10)
    np.testing.assert_allclose(evaluate(position, default._replace(sites=sites))[0], position)


def assert_mean(draws, expected):
    error = array_stats.mcse(draws, chain_axis=0, draw_axis=1, method="mean")
    assert (abs(draws.mean((0, 1)) - expected) < 4.5 * error).all()


def test_local_level_posterior_matches_quadrature():
    count, rng = 60, np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 0.3, count).cumsum(), 1)
    prior = {
        "sigma": dist.HalfNormal(1),
        "level": lambda sigma: dist.Markov(
            dist.Normal(0, 2), lambda x: dist.Normal(x, sigma), count
        ),
    }
    draws = jb.sample(jb.Model(prior, {"y": lambda level: dist.Normal(level, 1)}), {"y": y}, seed=0)

    grid = np.arange(0.005, 2, 0.01)
    covariance = 4 + grid[:, None, None] ** 2 * np.minimum.outer(*[np.arange(count)] * 2)
    solved = np.linalg.solve(covariance + np.eye(count), y)
    weights = np.exp(-(grid**2 + solved @ y + np.linalg.slogdet(covariance + np.eye(count))[1]) / 2)
    assert_mean(draws["sigma"], np.average(grid, weights=weights))
    assert_mean(draws["level"], np.average(y - solved, 0, weights))
    # Exact sites leave a standard normal series, which takes few steps for any sigma.
    assert draws.stats["n_steps"].mean() < 10


def test_von_mises_parameter_crosses_pi():
    model = jb.Model({"mu": dist.VonMises(0, 0.1)}, {"y": lambda mu, k: dist.VonMises(mu, k)})
    y = np.array([3.0, -3.0, 2.9, -2.95, 3.1])
    for concentration in 20.0, 0.1:
        data = {"y": y, "k": np.array(concentration)}
        resultant = 0.1 + concentration * np.exp(1j * y).sum()
        expected = dist.VonMises(np.angle(resultant), abs(resultant))
        draws = jb.sample(model, data, seed=0)
        mu, evidence = draws["mu"], draws.log_evidence(seed=0)
        normalizers = 5 * np.log(2 * np.pi * np.i0(concentration)) + np.log(np.i0(0.1))
        assert (
            abs(evidence.value - np.log(np.i0(abs(resultant))) + normalizers) < 5 * evidence.stderr
        )
        assert abs(mu).max() <= np.pi
        assert_mean(np.sin(mu - expected.loc), 0)
        assert_mean(1 - np.cos(mu - expected.loc), expected.variance())
    fit = jb.mle(model, data, init={"mu": -3.0})
    np.testing.assert_allclose(fit.estimate["mu"], np.angle(np.exp(1j * y).sum()))


def test_discrete_series_posterior_matches_forward_backward():
    matrix, y = jnp.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.1, -0.5, 1.2, 2.5, 0.9, 2.0])
    chain = dist.Markov(dist.Categorical([0.5, 0.5]), lambda k: dist.Categorical(matrix[k]), 6)
    model = jb.Model({"z": chain}, {"y": lambda z: dist.Normal(2.0 * z, 1)})
    hmm = dist.HiddenMarkov([0.5, 0.5], matrix, dist.Normal([0, 2], 1).expand((6, 2)))
    assert_mean(1.0 * jb.sample(model, {"y": y}, seed=0)["z"], hmm.compute_state_probs(y)[:, 1])
