"""The ten posteriors and two large ones, each with reference moments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks import posteriors, wide
from benchmarks.accuracy import REPORTED
from jaxbayes import distributions as dist

NAMES = [*posteriors.MODELS, "logistic", "hierarchy"]
NEWTON_STEP_COUNT = 12


class Problem(NamedTuple):
    name: str
    data: dict[str, Any]
    reported: list[str]
    """The variables over which the minimum ESS is taken."""
    keep: list[str] | None = None
    """The variables that every sampler stores. By default, all."""


def load_problem(name, row_count, group_count):
    """`row_count` sizes the logistic regression, and `group_count` the hierarchy."""
    rng = np.random.default_rng(0)
    if name == "logistic":
        return Problem(name, posteriors.logistic_data(rng, row_count, 100), ["beta"])
    if name == "hierarchy":
        # 100,000 draws of 10,000 effects take 8 GB, so only the hyperparameters are stored.
        hyperparameters = ["mu", "tau", "beta"]
        data = wide.simulate_groups(rng, group_count)
        return Problem(name, data, hyperparameters, keep=hyperparameters)
    return Problem(name, posteriors.load(name)[0], REPORTED[name])


def build_model(problem):
    if problem.name == "logistic":
        flat = dist.Flat(jb.supports.real, problem.data["X"].shape[1:])
        return posteriors.MODELS["wells"].replace(prior={"beta": flat})
    if problem.name == "hierarchy":
        effects = dist.Normal(0, 1).expand(int(problem.data["group"].max()) + 1)
        return wide.MODELS["groups"].replace(prior={"z": effects})
    return posteriors.MODELS[problem.name]


def compute_reference(problem, draw_count):
    """The published moments, or else those of `draw_count` importance samples."""
    if problem.name == "logistic":
        initial = np.zeros(problem.data["X"].shape[1])
        return {"beta": estimate_moments(_compute_logistic_density, initial, problem, draw_count)}
    if problem.name == "hierarchy":
        initial = np.array([0.5, 0.5, 0.3])
        moments = estimate_moments(_compute_marginal_density, initial, problem, draw_count)
        return {
            name: {key: value[index] for key, value in moments.items()}
            for index, name in enumerate(problem.reported)
        }
    return posteriors.load(problem.name)[1]


def _compute_logistic_density(beta, X, y):
    return jnp.sum(y * (X @ beta) - jax.nn.softplus(X @ beta))


def _compute_marginal_density(hyperparameters, group, x, y):
    """The hierarchy's log density, with each effect integrated out by the trapezoidal rule."""
    (mu, tau, beta), nodes = hyperparameters, np.linspace(-7, 7, 71)
    totals, exposures = (
        jax.ops.segment_sum(values, group, len(group) // wide.ROWS_PER_GROUP)[:, None]
        for values in (y, jnp.exp(beta * x))
    )
    log_rates = mu + tau * nodes
    terms = totals * log_rates - exposures * jnp.exp(log_rates) - nodes**2 / 2
    log_prior = -((mu / 5) ** 2 + tau**2 + (beta / 2) ** 2) / 2
    return log_prior + beta * jnp.sum(x * y) + jnp.sum(jax.nn.logsumexp(terms, axis=1))


def estimate_moments(log_density, initial, problem, draw_count):
    """Moments with no Markov chain: importance sampling from the Laplace approximation."""

    @jax.jit
    def run_newton_step(position, data):
        gradient = jax.grad(log_density)(position, **data)
        return gradient, -jax.hessian(log_density)(position, **data)

    @jax.jit
    def compute_log_densities(positions, data):
        return jax.lax.map(lambda x: log_density(x, **data), positions, batch_size=100)

    mean, data = initial, jax.device_put(problem.data)
    for _ in range(NEWTON_STEP_COUNT):
        gradient, precision = jax.device_get(run_newton_step(mean, data))
        mean = mean + np.linalg.solve(precision, gradient)
    factor = np.linalg.cholesky(np.linalg.inv(precision))
    for seed in range(2):  # The second pass is centered on the mean that the first estimates.
        z = np.random.default_rng(seed).normal(size=(draw_count, len(mean)))
        positions = mean + z @ factor.T
        log_weights = np.asarray(compute_log_densities(positions, data)) + (z**2).sum(axis=1) / 2
        weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))
        mean = weights @ positions
    squares = (positions - mean) ** 2
    sd = np.sqrt(weights @ squares)
    mcse_sd = np.sqrt(weights**2 @ (squares - sd**2) ** 2) / (2 * sd)
    return {"mean": mean, "sd": sd, "mcse_mean": np.sqrt(weights**2 @ squares), "mcse_sd": mcse_sd}
