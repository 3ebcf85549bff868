import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from benchmarks.accuracy import TOLERANCE, worst_error
from benchmarks.posteriors import MODELS, load
from jaxbayes.adaptation import SNAPERAdapter
from jaxbayes.kernels.lockstep import LockStepHMC
from jaxbayes.mcmc import driver, threads
from jaxbayes.random import key
from tests.mcmc.models import POSTERIOR, assert_identical, sample

MANY = {"chains": 40, "draws": 200}


def test_lockstep_is_default_and_matches_moments(assert_moments):
    draws = sample(**MANY)
    assert draws.attrs["method"].startswith("lock-step") and draws.shape == (40, 200)
    assert (draws.stats["n_steps"] == draws.stats["n_steps"][0]).all()
    assert len(np.unique(draws["total"][:, -1])) == 40
    assert not any(name.startswith("_") for name in draws.stats)
    assert_moments(draws["rate"], POSTERIOR.mean(), POSTERIOR.std())


def test_draws_do_not_depend_on_threads_or_chunks(monkeypatch):
    reference_run = sample(**MANY)
    monkeypatch.setattr(threads, "get_core_count", lambda: 1)
    monkeypatch.setattr(driver, "compute_chunk_length", lambda _: 7)
    assert_identical(sample(**MANY), reference_run)


@pytest.mark.filterwarnings("ignore::jaxbayes.errors.ConvergenceWarning")
@pytest.mark.parametrize("warmup", [0, 5, 37, 300])
def test_warmup_budget_is_exact(warmup):
    assert sample(**MANY, warmup=warmup).attrs["warmup"] == warmup


def test_hierarchy_matches_its_reference(shared):
    data, reference = load("radon")
    draws = jb.sample(MODELS["radon"], data, seed=0, chains=64, draws=100)
    assert worst_error(draws, reference) < TOLERANCE


def compute_hard_density(x, shape):
    """By `shape`: StudentT(3), equal modes at ±6, or an improper density."""
    modes = jnp.logaddexp(-((x - 6) ** 2) / 2, -((x + 6) ** 2) / 2)
    return shape @ jnp.stack([-2 * jnp.log1p(x**2 / 3), modes, jax.nn.log_sigmoid(x)])


HARD = jb.Density(compute_hard_density, init=0.0)


def test_heavy_tails_are_reached(assert_moments):
    draws = jb.sample(HARD, [1.0, 0, 0], seed=0, chains=256, draws=500)
    assert_moments(abs(draws["x"]) > 8, 0.004077)
    assert (abs(draws["x"]) > 8).mean() > 0.003


def test_two_modes_are_weighed(assert_moments):
    draws = jb.sample(HARD, [0, 1.0, 0], seed=0, chains=256, draws=20, warmup=120)
    assert_moments(draws["x"], 0, 37**0.5)


def test_improper_density_warns():
    with pytest.warns(jb.ConvergenceWarning, match="R-hat is high for x"):
        jb.sample(HARD, [0, 0, 1.0], seed=0, chains=256, draws=20, warmup=120)


def test_snaper_finds_principal_component_and_length():
    """For a normal, SNAPER's optimum solves tan t = 2t: 1.166 standard deviations."""
    scale, adapter = np.array([1.0, 8.0, 1.0]), SNAPERAdapter(0.75)

    def log_density(x):
        return -jnp.sum((x / scale) ** 2) / 2

    @jax.jit
    def run(kernel, key):
        def transition(carry, number):
            tuner, kernel, before = carry
            keys = jax.random.split(jax.random.fold_in(key, number), 512)
            step = jax.vmap(lambda k, s: kernel.scheduled(number).step(k, log_density, s))
            after, info = step(keys, before)
            return (*adapter.update_state(tuner, kernel, before, after, info), after), info[
                "acceptance_rate"
            ]

        start = jax.vmap(lambda x: kernel.init(log_density, x))(
            scale * jax.random.normal(key, (512, 3))
        )
        return jax.lax.scan(transition, (adapter.init_state(), kernel, start), jnp.arange(300))

    kernel = LockStepHMC(0.1, 2.0, jitter=0.1, direction=np.full(3, 3**-0.5))
    (_, kernel, states), acceptance = run(kernel, key(0))
    assert abs(kernel.direction[1]) > 0.99
    assert kernel.length == pytest.approx(1.166 * 8, rel=0.15)
    assert 0.75 < np.mean(acceptance[-50:]) < 0.95
    np.testing.assert_allclose(np.std(states.position, axis=0), scale, rtol=4.5 / 32)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("name", ["wells", "radon", "irt"])
def test_on_a_gpu(shared, name):
    data, reference = load(name)
    draws = jb.sample(MODELS[name], data, seed=0)
    assert draws.shape[0] >= 1024 and worst_error(draws, reference) < TOLERANCE
    assert_identical(jb.sample(MODELS[name], data, seed=0), draws)
