"""`run_chains` holds no state, and the run's counts and configuration reach every thread."""

import jax
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import kernels
from jaxbayes.mcmc import threads
from jaxbayes.mcmc.driver import run_chains
from jaxbayes.mcmc.parameterizations import build_unconstrained_density
from jaxbayes.mcmc.records import ChainKeys, PerChainKernel
from jaxbayes.random import generate_key_data
from tests.mcmc.models import COUNTS, DATA, POSTERIOR, sample

KEYS = ChainKeys(generate_key_data(0, shape=(3,)))
STATES = kernels.Point(np.zeros((3, 2)), np.full(3, -np.inf))


@pytest.fixture(scope="module")
def density():
    return build_unconstrained_density(jb.build_log_density(COUNTS, DATA))


def test_split_run_equals_whole_run(density):
    kernel = kernels.RandomWalk(0.5)
    final, whole = run_chains(kernel, density, STATES, KEYS, 30)
    middle, _ = run_chains(kernel, density, STATES, KEYS, 2, thin=5)
    resumed, second = run_chains(kernel, density, middle, KEYS.advance(10), 20)
    np.testing.assert_array_equal(second.draws.position, whole.draws.position[:, 10:])
    np.testing.assert_equal(resumed, final)
    assert not STATES.position.any()


def test_each_chain_uses_its_own_kernel(density):
    step_sizes = np.array([1e-3, 0.1, 1.0])
    kernel = jax.tree.map(lambda x: np.full(3, x), kernels.RandomWalk(jitter=0.0))
    kernel = PerChainKernel(kernel.replace(step_size=step_sizes))
    positions = run_chains(kernel, density, STATES, KEYS, 50)[1].draws.position
    np.testing.assert_allclose(
        np.linalg.norm(np.diff(positions, axis=1), axis=2).max(1), step_sizes
    )


@pytest.mark.filterwarnings("ignore::jaxbayes.ConvergenceWarning")
@pytest.mark.parametrize(
    ("method", "chain_count"),
    [(jb.HMC(), 2), (None, 32), (jb.Gibbs({"x": jb.NUTS()}), 2)],
    ids=["HMC", "lock-step", "Gibbs"],
)
def test_gradient_count_matches_instrumented_density(method, chain_count):
    evaluations = []

    def record_evaluation(x):
        evaluations.append(x)
        return -np.asarray(x)

    @jax.custom_vjp
    def log_density(x):
        return -(x**2) / 2

    log_density.defvjp(
        lambda x: (-(x**2) / 2, x),
        lambda x, weight: (weight * jax.pure_callback(record_evaluation, x, x),),
    )
    density = jb.Density(log_density, init=0.0)
    draws = jb.sample(density, seed=0, method=method, chains=chain_count, draws=20, warmup=40)
    assert draws.attrs["gradient_count"] == pytest.approx(len(evaluations), abs=chain_count)


def test_gradient_free_method_counts_no_gradients():
    assert sample(method=jb.Slice()).attrs["gradient_count"] == 0


def test_worker_thread_inherits_jax_configuration():
    def get_configuration():
        return jax.config.jax_enable_x64, jax.config.jax_default_device

    with jax.enable_x64(False), jax.default_device(jax.devices()[-1]):
        assert threads.submit_task(get_configuration).result() == (False, jax.devices()[-1])
    assert threads.submit_task(get_configuration).result() == get_configuration()


def test_sampling_under_thread_local_configuration(assert_moments):
    with jax.enable_x64(False), jax.numpy_rank_promotion("raise"):
        draws = sample(method=jb.HMC())
    assert draws["rate"].dtype == np.float32
    assert_moments(draws["rate"], POSTERIOR.mean(), POSTERIOR.std())
