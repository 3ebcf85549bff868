"""Each window adapter against a closed form, and its NumPy result against `jit` and `vmap`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxbayes import adaptation, kernels
from jaxbayes.adaptation.tails import classify_tails

DIMENSION = 6


def sample_normal_window(seed, shape=(4, 100)):
    """Return a square root of the covariance, and draws with their gradients."""
    rng = np.random.default_rng(seed)
    root = np.linalg.qr(rng.normal(size=(DIMENSION, DIMENSION)))[0] * [30, 0.05, 1, 1, 1, 1]
    z = rng.normal(size=(*shape, DIMENSION))
    return root, 5 + z @ root.T, -z @ np.linalg.inv(root)


def assert_transforms_agree(function, *batched_arguments):
    """`jit(vmap(function))` equals a NumPy loop, which must create no JAX array."""
    rows = [function(*row) for row in zip(*batched_arguments, strict=True)]
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rows))
    expected = jax.tree.map(lambda *leaves: np.array(leaves), *rows)
    actual = jax.jit(jax.vmap(function))(*batched_arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-6), actual, expected)


def test_dense_mass_matrix_is_exact_for_normal():
    root, positions, gradients = sample_normal_window(0)
    adapter = adaptation.MassMatrixAdapter()
    state = adapter.update_state(adapter.init_state(DIMENSION), positions, gradients)
    whitened = state.metric.whiten(root.T)
    assert_allclose(whitened.T @ whitened, np.eye(DIMENSION), atol=1e-3)
    assert_allclose(state.center, 5, atol=1e-2)
    assert state.is_nearly_normal


@pytest.mark.parametrize("rank", [0, 2, None])
def test_metric_operations_are_consistent(rank):
    _, positions, gradients = sample_normal_window(1)
    adapter, identity = adaptation.MassMatrixAdapter(rank), np.eye(DIMENSION)
    metric = adapter.update_state(adapter.init_state(DIMENSION), positions, gradients).metric
    assert_allclose(metric.colour(metric.whiten(positions)), positions, atol=1e-9)
    assert_allclose(metric.pull(identity), metric.colour(identity).T, atol=1e-12)


def test_low_rank_mass_matrix_finds_outlying_directions():
    rng = np.random.default_rng(2)
    root = np.linalg.qr(rng.normal(size=(200, 200)))[0] * np.r_[4, 0.25, np.ones(198)]
    z, adapter = rng.normal(size=(4, 1200, 200)), adaptation.MassMatrixAdapter(4)
    state = adapter.update_state(adapter.init_state(200), z @ root.T, -z @ np.linalg.inv(root))
    assert np.linalg.cond(state.metric.whiten(root.T)) < 1.5


def test_curvature_probes_complete_short_window():
    root, positions, gradients = sample_normal_window(3, (1, 4))
    adapter, precision = adaptation.MassMatrixAdapter(), np.linalg.inv(root @ root.T)
    initial = adapter.init_state(DIMENSION)
    probed = adapter.update_state(initial, positions, gradients, lambda x: (5 - x) @ precision)
    unprobed = adapter.update_state(initial, positions, gradients)
    assert np.linalg.cond(probed.metric.whiten(root.T)) < 1.1
    assert np.linalg.cond(unprobed.metric.whiten(root.T)) > 2


def test_mass_matrix_survives_chains_that_never_moved():
    adapter, constant = adaptation.MassMatrixAdapter(), np.ones((4, 10, DIMENSION))
    with np.errstate(all="ignore"):
        state = adapter.update_state(adapter.init_state(DIMENSION), constant, constant)
    assert_allclose(state.metric.factor @ state.metric.inverse, np.eye(DIMENSION), atol=1e-12)


@pytest.mark.parametrize("rank", [0, 2, None])
def test_hamiltonian_adapters_agree_under_jit_and_vmap(rank):
    def update(positions, gradients):
        mass, trajectory = adaptation.MassMatrixAdapter(rank), adaptation.TrajectoryLengthAdapter()
        state = mass.update_state(
            mass.init_state(DIMENSION), positions, gradients + positions**2 / 50
        )
        lengths = trajectory.update_state(trajectory.init_state(), state)
        tails = classify_tails(state, positions[0, 0], lambda x: -(x**2).sum(1))
        return state.metric.colour(np.eye(DIMENSION)), state.max_whitened_sd, lengths, tails

    windows = [sample_normal_window(seed)[1:] for seed in range(2)]
    assert_transforms_agree(update, *map(np.array, zip(*windows, strict=True)))


def test_covariance_adapter_converges_to_sample_covariance():
    root, positions, _ = sample_normal_window(4, (4, 4000))
    adapter = adaptation.CovarianceAdapter()
    states = [adapter.init_state(DIMENSION)]
    for _ in range(4):
        states.append(adapter.update_state(states[-1], positions))
    assert not states[1].has_converged and states[-1].has_converged
    whitened = states[-1].metric.whiten(root.T)
    assert_allclose(whitened @ whitened.T, np.eye(DIMENSION), atol=5 / 12_000**0.5)
    assert_transforms_agree(lambda x: adapter.update_state(states[0], x), positions[:2, None, :100])


def test_centering_follows_information_in_data():
    log_scale, z = np.random.default_rng(2).normal(size=(2, 2000, 1))
    # The first element follows its prior, and the data determine the second.
    x = np.hstack([np.exp(log_scale) * z, 1 + 0.01 * z])
    gradient = np.hstack([-z / np.exp(log_scale), -100 * z])

    def update(x, gradient):
        centered = adaptation.CenteringState(np.ones(2))
        return adaptation.CenteringAdapter().update_state(centered, x, gradient, 0.0, log_scale)

    assert update(x, gradient).centering.tolist() == [0, 1]
    assert_transforms_agree(update, x[None], gradient[None])


def test_step_size_is_median_of_late_geometric_means():
    adapter = adaptation.StepSizeAdapter(target_accept=0.9)
    step_sizes = np.array([[9, 9, 1, 4], [9, 9, 0.1, 0.1], [9, 9, 50, 50]])

    def update(step_sizes, diverging):
        state = adapter.update_state(adapter.init_state(), step_sizes)
        info = {"step_size": step_sizes, "diverging": diverging}
        state = adapter.raise_target_on_divergence(state, info)
        kernel = adapter.wrap_kernel(state, kernels.NUTS(1.0))
        return kernel.kernel.step_size, kernel.target

    assert_allclose(update(step_sizes, step_sizes == 9), [2, 0.9])
    assert_allclose(update(step_sizes, step_sizes == 1), [1.4, 0.95])
    assert_transforms_agree(update, np.stack([step_sizes] * 2), step_sizes == [[[9]], [[1]]])


@pytest.mark.parametrize("df", [np.inf, 5])
def test_trajectory_is_exact_only_for_normal(df):
    rng, adapter = np.random.default_rng(5), adaptation.TrajectoryLengthAdapter()
    x = rng.normal(size=(4, 500, 3)) if df == np.inf else rng.standard_t(df, (4, 500, 3))
    mass_adapter, initial = adaptation.MassMatrixAdapter(), adapter.init_state()
    mass = mass_adapter.init_state(3)
    assert adapter.update_state(initial, mass) == initial
    mass = mass_adapter.update_state(mass, x, -x * (1 + 1 / df) / (1 + x**2 / df))
    state = adapter.update_state(initial, mass)
    assert state.is_exact == (df == np.inf)
    assert state.length == pytest.approx(np.pi / 2 * mass.typical_whitened_sd, rel=0.06)


@pytest.mark.parametrize(
    ("log_density", "expected"),
    [
        (lambda x: -(x**2) / 2, (False, True)),
        (lambda x: -abs(x), (False, True)),
        (lambda x: -2 * np.log1p(x**2 / 3), (True, False)),
    ],
    ids=["normal", "Laplace", "Student t"],
)
def test_tails_are_classified(log_density, expected):
    mass = adaptation.MassMatrixAdapter().init_state(2)._replace(max_whitened_sd=np.float64(1))
    assert classify_tails(mass, np.zeros(2), lambda x: log_density(x).sum(1)) == expected
