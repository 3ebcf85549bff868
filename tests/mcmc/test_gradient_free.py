"""Metropolis, independence and slice sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import kernels

COUNTS = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})
X = {"x": [3, 1, 4, 1]}
IMPROPER = jb.Density(lambda x: jax.nn.log_sigmoid(x), init=0.0)
TWO_MODES = jb.Density(lambda x: jnp.logaddexp(-((x - 6) ** 2) / 2, -((x + 6) ** 2) / 2), init=0.0)
RIDGE = jb.Density(
    lambda x: -(((x[0] - 1e4) / 1e3) ** 2 + (1e3 * x[1]) ** 2 + (x[2] - x[0]) ** 2) / 2, np.zeros(3)
)


@pytest.mark.parametrize(
    ("method", "thin"), [(jb.Metropolis(), 5), (jb.Slice(), 1), (jb.Independence(), 1)]
)
def test_warmup_adapts_to_ill_conditioned_posterior(method, thin, assert_moments):
    draws = jb.sample(RIDGE, seed=0, method=method, thin=thin)
    assert_moments(draws["x"], [1e4, 0, 1e4], [1e3, 1e-3, 1e3])
    assert_moments(draws["x"][..., 2] - draws["x"][..., 0], 0, 1)


def test_no_gradient_is_taken(assert_moments):
    @jax.custom_jvp
    def opaque(x):
        return x

    @opaque.defjvp
    def raise_on_differentiation(primals, tangents):
        raise NotImplementedError

    model = COUNTS.replace(likelihood={"x": lambda rate: dist.Poisson(opaque(rate))})
    draws = jb.sample(model, X, seed=0, method=jb.Metropolis(), warmup=777)
    assert_moments(draws["rate"], 11 / 5, 11**0.5 / 5)
    assert draws.attrs["warmup"] == 777
    assert 0.15 < draws.stats["acceptance_rate"].mean() < 0.45


def test_chains_are_initialized_around_fit():
    data, still = {"x": [50, 49, 52, 49]}, jb.Metropolis(lambda key, now: now, symmetric=True)
    with pytest.warns(jb.ConvergenceWarning, match="never moved"):
        starts = jb.sample(COUNTS, data, seed=0, method=still, init=jb.mle(COUNTS, data))["rate"][
            :, 0
        ]
    assert 30 < starts.min() < 50 < starts.max() < 80


def test_proposal_moves_integers_and_sees_a_density_as_its_pytree(assert_moments):
    def step(key, current):
        return {"k": current["k"] + jnp.round(3 * jax.random.normal(key))}

    method = jb.Metropolis(step, symmetric=True)
    assert_moments(
        jb.sample(jb.Model({"k": dist.Poisson(3)}), seed=0, method=method)["k"], 3, 3**0.5
    )
    gamma = jb.Density(lambda x: -x + 0 * jnp.sqrt(x), init=1.0, supports=jb.supports.positive)
    method = jb.Metropolis(lambda key, x: x + 2 * jax.random.normal(key), symmetric=True)
    assert_moments(jb.sample(gamma, seed=0, method=method, thin=5)["x"], 1, 1)


def test_discrete_parameters_use_gibbs(assert_moments):
    model = jb.Model({"k": dist.Bernoulli(0.3), "x": lambda k: dist.Normal(k, 1)})
    draws = jb.sample(model, seed=0, method=jb.Slice())
    assert draws.attrs["method"] == "Gibbs (x: slice; k: enumeration)"
    assert_moments(draws["x"], 0.3, 1.21**0.5)


@pytest.mark.parametrize("method", [jb.Metropolis(), jb.Slice(), jb.Gibbs()])
def test_improper_posterior_is_reported(method):
    with pytest.warns(jb.ConvergenceWarning):
        jb.sample(IMPROPER, seed=0, method=method)


def test_improper_posterior_has_no_mode_to_fit():
    with pytest.raises(jb.Error):
        jb.sample(IMPROPER, seed=0, method=jb.Independence())


@pytest.mark.parametrize("method", [jb.Metropolis(), jb.Slice(), jb.Independence()])
def test_two_modes_are_reported_or_both_visited(method, recwarn):
    draws = jb.sample(TWO_MODES, seed=0, method=method)
    assert recwarn.list or abs(draws["x"].mean()) < 1.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jb.Metropolis(lambda key, x: x), "exactly one of"),
        (lambda: jb.Metropolis(log_proposal=lambda to, given: 0), "missing"),
        (lambda: jb.Metropolis(lambda key, x: 1.0, symmetric=True), "must return a dict"),
        (lambda: jb.Metropolis(lambda key, x: {"rat": 1.0}, symmetric=True), "Did you mean 'rate'"),
        (lambda: jb.Metropolis(lambda key, x: {"rate": jnp.ones(2)}, symmetric=True), "shape"),
        (lambda: jb.Independence(dist.Uniform(0, 3)), "must cover the support"),
        (lambda: jb.Independence(dist.Poisson(2)), "must cover the support"),
        (lambda: jb.Independence({"other": dist.Normal()}), "for each of rate"),
    ],
)
def test_invalid_proposals(make, message):
    with pytest.raises(jb.InputError, match=message):
        jb.sample(COUNTS, X, seed=0, method=make())


def test_kernel_runs_as_a_method(assert_moments):
    draws = jb.sample(COUNTS, X, seed=0, method=kernels.RandomWalk(step_size=0.7))
    assert_moments(draws["rate"], 11 / 5, 11**0.5 / 5)


@pytest.mark.parametrize("is_block", [False, True])
def test_user_kernel_gets_custom_derivatives(is_block):
    """Without its rule, this density has the gradient 0, and long trajectories are rejected."""

    @jax.custom_jvp
    def log_density(x):
        return -(jax.lax.stop_gradient(x) ** 2) / 2

    log_density.defjvp(lambda x, dx: (log_density(*x), -x[0] * dx[0]))
    kernel, density = kernels.HMC(0.1, 1.5), jb.Density(lambda x: log_density(x), init=0.0)
    draws = jb.sample(density, seed=0, method=jb.Gibbs({"x": kernel}) if is_block else kernel)
    assert draws.stats["acceptance_rate"].mean() > 0.99


def test_accept_step_uses_the_density_after_another_block_has_moved():
    sweep = kernels.Gibbs(
        (
            kernels.Draw(lambda key, values: {"m": values["m"] + 10}),
            kernels.Within(kernels.Metropolis(lambda key, x: x - 0.125, None), "x"),
        )
    )

    def log_density(values):
        return -((values["x"] - values["m"]) ** 2) / 2

    def step(key):
        return sweep.step(key, log_density, sweep.init(log_density, {"x": 2.0, "m": 0.0}))

    _, info = jax.jit(step)(jax.random.key(0))
    assert info["acceptance_rate"] == pytest.approx(np.exp(-(8.125**2) / 2 + 32))


def test_slice_with_few_steps_and_shrinks_is_still_exact(assert_moments):
    kernel = kernels.Slice(step_size=0.6, max_steps=3, max_shrinks=2)

    def log_density(x):
        return jnp.where(x[..., 0] > 0, -x[..., 0], -jnp.inf)

    def run(x, key):
        def step(state, key):
            return kernel.step(key, log_density, state)[0], None

        return jax.lax.scan(step, kernel.init(log_density, x), jax.random.split(key, 20))[
            0
        ].position

    start = np.random.default_rng(0).exponential(size=(20_000, 1))
    end = np.asarray(jax.jit(run)(start, jb.random.key(0)))
    assert np.mean(end != start) > 0.99
    assert_moments(end.reshape(4, -1), 1, 1)


def test_proposal_may_use_any_of_jax_random(assert_moments):
    def propose(key, current):
        up, down = jax.random.poisson(key, 3.0, (2,))
        return {"k": current["k"] + up - down}

    model = jb.Model({"k": dist.Poisson(4.0)})
    draws = jb.sample(model, seed=0, method=jb.Metropolis(propose, symmetric=True), thin=3)
    assert_moments(draws["k"], 4, 2)


def test_proposal_written_in_numpy_is_named():
    method = jb.Metropolis(lambda key, current: {"rate": np.exp(current["rate"])}, symmetric=True)
    with pytest.raises(jb.InputError, match=r"propose\(key, current\) failed.*jax\.numpy"):
        jb.sample(COUNTS, X, seed=0, method=method)
