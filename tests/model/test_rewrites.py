"""On generated models, every rewritten density equals the plain one in value and gradient.

The plain density here calls the model's functions directly, and adds the terms one by one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes._jaxpr.flat import trace_function
from jaxbayes._jaxpr.hoisting import hoist_invariants
from jaxbayes.model.reparameterized_density import ReparameterizedDensity
from jaxbayes.model.sufficient import attach_statistics
from jaxbayes.optimize import Objective

ROW_COUNT, GROUP_COUNT = 80, 16
MATRIX = np.array([[1.0, 0.6], [0.6, 2.0]])


@jax.custom_jvp
def cube(x):
    return x**3


cube.defjvp(lambda primals, tangents: (cube(*primals), 3 * primals[0] ** 2 * tangents[0]))


def add_in_buffer(u, x):
    buffer = jax.new_ref(jnp.zeros_like(x))
    buffer[...] = u
    first = buffer[...]
    buffer[:5] += first[5:10] * x[:5]
    return buffer[...] + 0.5 * first


def smooth_in_buffer(u, x):
    buffer = jax.new_ref(x)

    def step(k, _):
        buffer[k] = 0.3 * buffer[k - 1] + u[k]

    jax.lax.fori_loop(1, len(x), step, None)
    return buffer[...]


def solve_small_system(u, x):
    factor = jnp.linalg.cholesky(jnp.outer(u[:3], u[:3]) + jnp.eye(3))
    return u + x * jax.scipy.linalg.solve_triangular(factor, x[:3], lower=True).sum()


def accumulate(u, x):
    return jax.lax.scan(lambda carry, step: (0.5 * carry + step,) * 2, x[0], u)[1]


TRANSFORMS = [
    lambda u, x: u,
    add_in_buffer,
    lambda u, x: u + x,
    smooth_in_buffer,
    lambda u, x: 0.1 * cube(u) + jax.nn.softplus(u * x),
    solve_small_system,
    accumulate,
]
SCALE_PRIORS = [
    lambda a: dist.HalfNormal(a),
    lambda a: dist.Gamma(1 + a, 2 * a),
    lambda a: dist.Truncated(dist.StudentT(3 + a, 0.5, a), low=0),
    lambda a: dist.Uniform(0.1 * a, 3 * a),
    lambda a: dist.Beta(1 + a, 2e4 * a),
]
EFFECT_PRIORS = [
    lambda mu, tau: dist.Normal(mu, tau).expand(GROUP_COUNT),
    lambda mu, tau: dist.StudentT(2 + tau, mu, 2.5 * tau).expand(GROUP_COUNT),
    lambda: dist.Normal(0, 1).expand(GROUP_COUNT),
    lambda mu, tau: dist.MultivariateNormal(mu * jnp.ones(2), tau * MATRIX).expand(
        GROUP_COUNT // 2
    ),
    lambda tau: dist.HalfCauchy(tau).expand(GROUP_COUNT),
]
LIKELIHOODS = [
    lambda _mean, sigma: dist.Normal(_mean, sigma),
    lambda _mean, sigma: dist.Custom(lambda y: -jnp.log1p((y - _mean) ** 2) * (1 + sigma)),
    lambda _mean, sigma: dist.StudentT(4, _mean, sigma),
]


def generate_model(seed):
    """Consecutive seeds cycle through every ingredient, in different combinations."""
    rng = np.random.default_rng(seed)
    weights, transform = rng.normal(size=ROW_COUNT), TRANSFORMS[seed % len(TRANSFORMS)]
    scalars = [f"s{k}" for k in range(7 * (seed % 2))]
    prior = {
        "mu": dist.Normal(*rng.uniform(0.5, 2, 2)),
        "tau": SCALE_PRIORS[seed % 4](rng.uniform(0.5, 2)),
        "sigma": SCALE_PRIORS[(seed + 3) % 5](rng.uniform(0.5, 2)),
        "effect": EFFECT_PRIORS[seed % len(EFFECT_PRIORS)],
    } | dict.fromkeys(scalars, lambda mu, tau: dist.Laplace(mu, tau))

    def compute_mean(effect, mu, tau, g, x):
        return transform((tau * effect).ravel()[g] + mu * weights, x)

    likelihood = {"y": LIKELIHOODS[seed // 3 % len(LIKELIHOODS)]}
    likelihood |= {f"n_{k}": jb.bind(lambda s: dist.Binomial(9, logits=s), s=k) for k in scalars}
    data = {f"n_{k}": np.array(rng.integers(10)) for k in scalars}
    data |= {name: rng.normal(size=ROW_COUNT) for name in "xy"}
    data["g"] = rng.integers(GROUP_COUNT, size=ROW_COUNT)
    return jb.Model(prior, likelihood, {"_mean": compute_mean}), data


def compute_plain(model, data, slices, position):
    values, total = {name: jnp.asarray(x) for name, x in data.items()}, 0.0
    for name, entry in model.entries.items():
        result = entry(values)
        if name in model.derived:
            values[name] = result
            continue
        if name in model.prior:
            part = position[slices[name]].reshape(result.batch_shape + result.event_shape)
            values[name], log_jacobian = result.support.constrain(part)
            total += log_jacobian
        total += result.log_prob(values[name]).sum()
    return total


@pytest.mark.parametrize("seed", range(8))
def test_rewritten_densities_equal_the_plain_one(seed):
    model, data = generate_model(seed)
    target = jb.build_log_density(model, data)
    program, reduced = target.program, attach_statistics(target)
    reparameterized, arguments = ReparameterizedDensity.from_target(target)
    objective = Objective(target, "unconstrained")
    flat = trace_function(
        lambda fixed, x: jax.value_and_grad(program.compute_log_density)(x, fixed),
        reduced,
        reparameterized.origin,
    )

    @jit_for_single_use
    def evaluate(position, arguments, reduced):
        functions = {
            "plain": lambda x: compute_plain(model, data, program.get_slices(), x),
            "captured": target,
            "reparameterized": reparameterized.build_function(arguments),
            "objective": lambda x: objective.function.compute_value(x, objective.arguments),
        }
        results = {name: jax.value_and_grad(f)(position) for name, f in functions.items()}
        return results | {"hoisted": hoist_invariants(flat, reduced)(position)}

    rng = np.random.default_rng(seed)
    assert seed not in (0, 2) or reduced.statistics
    for position in rng.normal(0, 0.5, (3, target.dimension)):
        results = jax.device_get(evaluate(position, arguments, reduced))
        expected = np.hstack(results.pop("plain"))
        assert np.isfinite(expected).all()
        for name, actual in results.items():
            tolerance = 1e-11 * abs(expected).max()
            np.testing.assert_allclose(np.hstack(actual), expected, 1e-8, tolerance, err_msg=name)


INVALID_PRIORS = {
    "upper triangular chol": lambda tau: dist.MultivariateNormal(0, chol=tau * np.triu(MATRIX)),
    "asymmetric cov": lambda tau: dist.MultivariateNormal(0, tau * np.triu(MATRIX)),
    "indefinite cov": lambda tau: dist.MultivariateNormal(0, tau * (MATRIX - np.eye(2))),
    "asymmetric precision": lambda tau: dist.MultivariateNormal(0, precision=tau * np.tril(MATRIX)),
    "asymmetric t scale": lambda tau: dist.MultivariateStudentT(4, 0, tau * np.tril(MATRIX)),
    "asymmetric Wishart scale": lambda tau: dist.Wishart(4, tau * np.triu(MATRIX)),
    "negative scale": lambda tau: dist.Normal(0, -tau),
    "negative half-normal scale": lambda tau: dist.HalfNormal(-tau),
    "negative df": lambda tau: dist.StudentT(-tau, 0, tau),
}


@pytest.mark.parametrize("case", INVALID_PRIORS)
def test_invalid_parameter_gives_nan_under_any_centering(case):
    target = jb.build_log_density(jb.Model({"tau": dist.HalfNormal(1), "x": INVALID_PRIORS[case]}))
    density, arguments = ReparameterizedDensity.from_target(target)

    @jit_for_single_use
    def evaluate(position, arguments):
        return target(position), density.build_function(arguments)(position)

    for c in 0.0, 0.5, 1.0:
        centered = arguments._replace(centering=np.full_like(arguments.centering, c))
        assert np.isnan(evaluate(np.full(target.dimension, 0.3), centered)).all()


def test_effects_run_in_the_hoisted_density():
    seen = []

    def likelihood(mu):
        jax.debug.callback(lambda x: seen.append(float(x)), mu)
        return dist.Normal(mu, 1)

    target = jb.build_log_density(jb.Model({"mu": dist.Flat()}, {"y": likelihood}), {"y": 0.0})
    density, arguments = ReparameterizedDensity.from_target(target)
    jax.block_until_ready(jax.jit(density.build_function(arguments))(np.array([1.5])))
    jax.effects_barrier()
    assert seen == [1.5]


def test_number_of_traced_formulas_does_not_grow_with_alike_entries():
    def count_logarithms(count):
        model = jb.Model(
            {f"p{k}": dist.Beta(1 + k, 2) for k in range(count)},
            {f"y{k}": jb.bind(lambda p: dist.Binomial(10, p), p=f"p{k}") for k in range(count)},
        )
        density = jb.build_log_density(model, {f"y{k}": 3 for k in range(count)})
        flat = trace_function(lambda x, y: x(y), density, np.zeros(count))
        return sum(operation.name == "log" for operation in flat.operations)

    assert count_logarithms(10) == count_logarithms(30) > 0


@pytest.mark.parametrize("fit", [jb.mle, jb.laplace])
def test_optimization_names_an_asymmetric_covariance(fit):
    def likelihood(r):
        return dist.MultivariateNormal(0, jnp.array([[1, r], [0, 1.0]]))

    y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], 200)
    with pytest.raises(jb.InputError, match="In 'y', cov is"):
        fit(jb.Model({"r": dist.Uniform(-0.9, 0.9)}, {"y": likelihood}), {"y": y})


def test_stacked_entries_are_fitted_and_simulated_like_separate_ones():
    locations = np.arange(8.0)
    model = jb.Model(
        {f"mu{k}": dist.Normal(x, 1) for k, x in enumerate(locations)},
        {f"y{k}": jb.bind(lambda mu: dist.Normal(mu, 1), mu=f"mu{k}") for k in range(8)},
    )
    data = {f"y{k}": -x for k, x in enumerate(3 * locations)}
    mode = jb.posterior_mode(model, data).estimate
    np.testing.assert_allclose(list(mode.values()), -locations, atol=1e-7)
    draws = jb.prior_predictive(model, data, seed=0, draws=4000)
    y = np.stack([np.ravel(draws[name]) for name in data])
    error = np.sqrt(2 / y.shape[1])
    np.testing.assert_allclose(y.mean(1), locations, atol=4 * error)
    np.testing.assert_allclose(np.cov(y), 2 * np.eye(8), atol=4 * 2 * error)
