"""Integrators are reversible and keep volume, and NUTS and HMC leave a density invariant."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxbayes import random
from jaxbayes.kernels import hmc
from jaxbayes.kernels.hmc import HMC
from jaxbayes.kernels.integrators import (
    GradientState,
    PhasePoint,
    compute_energy,
    compute_rotation,
    take_leapfrog_step,
    take_split_step,
)
from jaxbayes.kernels.metrics import DenseMetric, DiagonalMetric, LowRankMetric
from jaxbayes.kernels.nuts import NUTS
from jaxbayes.kernels.step_size import StepSizeTuning

CHAINS, TRANSITIONS = 30_000, 4
LEVEL = 1e-4
"""Of each test of a distribution. There are about fifty."""

FACTOR = np.array([[1.2, 0.3], [-0.5, 0.8]])
METRICS = {
    "diagonal": DiagonalMetric(np.array([1.3, 0.7])),
    "dense": DenseMetric(FACTOR, np.linalg.inv(FACTOR)),
    "low rank": LowRankMetric(np.array([1.3, 0.7]), np.array([[0.6, 0.8]]), np.array([1.5])),
}


def funnel(x):
    """Skewed too: exp(v) is Gamma(2, 1), and w given v is Normal(0, exp(v))."""
    v, w = x
    return v - jnp.exp(v) - (w * jnp.exp(-v)) ** 2 / 2


def compute_force(z):
    return jax.grad(funnel)(z), None


def flow(integrator):
    """Five steps, from and to a point of phase space."""

    def run(point):
        phase = PhasePoint(point[:2], point[2:], compute_force(point[:2])[0])
        phase = jax.lax.fori_loop(0, 5, lambda _, phase: integrator(phase)[0], phase)
        return jnp.concatenate([phase.z, phase.p])

    return run


def trajectory(kernel):
    def run(point):
        start, compute_force = kernel.whitened(
            funnel, GradientState.from_position(funnel, point[:2]), point[2:]
        )
        end, new_state = kernel.trajectory(compute_force, start, 0.2, 5)
        return jnp.concatenate([new_state.position, end.p])

    return run


FLOWS = {
    "leapfrog": flow(lambda phase: take_leapfrog_step(compute_force, phase, 0.2)),
    "split": flow(
        lambda phase: take_split_step(compute_force, phase, 0.2, 1.0, compute_rotation(0.2, 1.0))
    ),
    "half stiff": trajectory(
        HMC(1.0, 1.0, METRICS["dense"], centre=np.array([0.4, -0.1]), stiffness=0.5)
    ),
}


@pytest.mark.parametrize("name", FLOWS)
def test_reversibility_and_volume(name):
    run, flip = FLOWS[name], np.array([1, 1, -1, -1])
    points = np.random.default_rng(0).normal(size=(20, 4)) / 2 + [0.5, 0, 0, 0]
    both = jax.jit(jax.vmap(jax.jacfwd(lambda x: (run(x),) * 2, has_aux=True)))
    jacobians, ends = jax.device_get(both(points))
    assert abs(ends - points).max(1).min() > 0.05
    np.testing.assert_allclose(flip * np.asarray(both(flip * ends)[1]), points, atol=1e-10)
    np.testing.assert_allclose(np.linalg.det(jacobians), 1, atol=1e-10)


def test_split_integrator_is_exact_for_a_standard_normal():
    z, p = np.array([0.3, -1.0]), np.array([2.0, 0.5])
    end, _ = jax.jit(
        lambda: take_split_step(
            lambda z: (-z, 0), PhasePoint(z, p, -z), 2.5, 1, compute_rotation(2.5, 1.0)
        )
    )()
    np.testing.assert_allclose(end.z, z * np.cos(2.5) + p * np.sin(2.5))


def test_nonfinite_density_has_infinite_energy():
    assert np.isposinf(
        jax.jit(compute_energy)(np.array([np.nan, np.inf, -np.inf]), np.ones(2))
    ).all()


@functools.cache
def sample_exact_draws():
    rng = np.random.default_rng(1)
    scale = rng.gamma(2, size=CHAINS)
    return np.stack([np.log(scale), scale * rng.normal(size=CHAINS)], 1)


def run_chains(kernel, words, positions):
    def chain(start):
        def step(state, key):
            state, info = kernel.step(key, funnel, state)
            return state, (state.position, info)

        keys = jax.random.split(random.wrap_key_data(start[0]), TRANSITIONS)
        return jax.lax.scan(step, kernel.init(funnel, start[1]), keys)[1]

    return jax.lax.map(chain, (words, positions))


compiled_chains = jax.jit(run_chains)


def advance_chains(kernel, run=compiled_chains):
    """The paths of chains that start at exact draws, and their statistics."""
    paths, info = jax.device_get(
        run(kernel, random.generate_key_data(2, shape=(CHAINS,)), sample_exact_draws())
    )
    return np.concatenate([sample_exact_draws()[:, None], paths], 1), info


def compute_min_p_value(paths):
    """Of tests that the ends are exact draws, and that as many chains went each way."""

    def uniforms(x):
        scale = np.exp(x[:, 0])
        return special.gammainc(2, scale), special.ndtr(x[:, 1] / scale)

    def features(x):
        return np.stack([x[:, 0], x[:, 0] ** 2, abs(uniforms(x)[1] - 0.5)])

    fits = [stats.kstest(u, "uniform", method="asymp").pvalue for u in uniforms(paths[:, -1])]
    drifts = stats.ttest_1samp(features(paths[:, -1]) - features(paths[:, 0]), 0, axis=1).pvalue
    return min(*fits, *drifts)


def has_moved(paths):
    return (np.diff(paths, axis=1) != 0).any(-1)


@pytest.mark.parametrize("metric", METRICS)
def test_nuts_is_invariant(metric):
    paths, info = advance_chains(NUTS(0.45, METRICS[metric]))
    assert has_moved(paths).mean() > 0.6
    assert info["tree_depth"].max() >= 4
    assert info["diverging"].any()
    assert compute_min_p_value(paths) > LEVEL


def test_nuts_is_invariant_at_depth_limit():
    paths, info = advance_chains(NUTS(0.3, METRICS["diagonal"], depth_limit=2))
    assert info["n_steps"].max() == 3
    assert info["reached_max_treedepth"].mean() > 0.3
    assert compute_min_p_value(paths) > LEVEL


@pytest.mark.parametrize("stiffness", [0.0, 1.0])
@pytest.mark.parametrize("metric", METRICS)
def test_hmc_is_invariant(metric, stiffness):
    paths, _ = advance_chains(HMC(0.4, 1.5, METRICS[metric], centre=0.3, stiffness=stiffness))
    assert has_moved(paths).mean() > 0.6
    assert compute_min_p_value(paths) > LEVEL


def build_unstable_kernel(stiffness=0.0):
    """One step for the whole trajectory, so that most first tries fail badly."""
    return HMC(9.0, 1.8, METRICS["diagonal"], centre=0.3, stiffness=stiffness)


@pytest.mark.parametrize("stiffness", [0.0, 1.0])
def test_delayed_rejection_is_invariant(stiffness):
    paths, info = advance_chains(build_unstable_kernel(stiffness))
    assert (info["n_steps"] > 1)[has_moved(paths)].mean() > 0.3
    assert compute_min_p_value(paths) > LEVEL


def test_invariance_test_detects_missing_reverse_retry_probability(monkeypatch):
    calls, right = [], hmc._compute_retry_probability

    def only_to_decide(error):
        calls.append(error)
        return right(error) if len(calls) == 1 else 1.0

    monkeypatch.setattr(hmc, "_compute_retry_probability", only_to_decide)
    paths, _ = advance_chains(
        build_unstable_kernel(), jax.jit(lambda *arguments: run_chains(*arguments))
    )
    assert len(calls) == 3
    assert compute_min_p_value(paths) < LEVEL**2


def test_tuning_reaches_its_target_and_stops_without_gain():
    @jax.jit
    def run(kernel):
        keys = jax.random.split(random.key(3), 4000)
        first = kernel.init(funnel, jnp.ones(2))
        return jax.lax.scan(lambda state, key: kernel.step(key, funnel, state), first, keys)[1]

    info = jax.device_get(run(StepSizeTuning(HMC(5.0, 1.5), 0.7, 20.0)))
    assert info["acceptance_rate"].mean() == pytest.approx(0.7, abs=0.02)
    assert set(run(StepSizeTuning(HMC(5.0, 1.5), 0.7, 0.0))["step_size"].tolist()) == {5.0}


def test_unknown_kernel_field_raises_type_error():
    with pytest.raises(TypeError, match="stepsize"):
        NUTS(0.1).replace(stepsize=0.2)
