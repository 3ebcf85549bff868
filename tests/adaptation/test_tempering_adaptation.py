"""The ladder and the mixture reference of parallel tempering, without sampling."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxbayes.adaptation.ladder import build_initial_ladder, match_replicas, update_ladder
from jaxbayes.adaptation.reference_mixture import build_mixture, pad_mixture, update_mixture
from jaxbayes.kernels.tempering import propose_integer


def test_ladder_equalizes_rejection_rates_and_selects_its_length():
    """Between normals of precision 1 + 10⁴ β, the barrier is proportional to the log precision."""
    ladder = build_initial_ladder(12)
    for _ in range(12):
        first, second = ladder.split_legs(ladder.inverse_temperatures)
        rates = 0.4 * np.diff(np.log1p(1e4 * first)), 0.4 * np.diff(second)[::-1]
        previous, ladder = ladder, update_ladder(ladder, np.concatenate(rates), 4, 48)
        assert len(match_replicas(previous, ladder)) == len(ladder.inverse_temperatures)
    assert [len(leg) for leg in rates] == [9, 2]
    np.testing.assert_allclose(rates[0], 0.4 * np.log1p(1e4) / 9, rtol=0.02)
    assert len(update_ladder(ladder, np.concatenate(rates), 4, 6).inverse_temperatures) == 6


@pytest.mark.parametrize("dimension", [1, 3, 20])
def test_padded_mixture_has_the_density_of_its_components(dimension):
    rng = np.random.default_rng(dimension)
    centers = rng.normal(size=(2, dimension))
    roots = np.eye(dimension) + 0.1 * rng.normal(size=(2, dimension, dimension))
    scales, x = rng.uniform(1, 5, dimension), rng.normal(size=(4, dimension))
    mixture, precisions = pad_mixture(build_mixture(np.array([1, 3]), centers, roots), 8, scales)
    expected = sum(
        weight * stats.multivariate_t(center, root @ root.T, df=dimension + 4).pdf(x)
        for weight, center, root in zip([0.25, 0.75], centers, roots, strict=True)
    )
    np.testing.assert_allclose(mixture.log_prob(x), np.log(expected))
    np.testing.assert_allclose(jax.jit(jax.vmap(mixture.log_prob))(x), np.log(expected))
    whitened = mixture.factors[0] / scales[:, None]
    np.testing.assert_allclose(whitened.T @ whitened, np.diag(precisions[0]), atol=1e-12)


def test_mixture_gains_a_component_for_a_new_mode():
    rng = np.random.default_rng(0)
    is_new = rng.random((4, 256, 1)) < 0.04
    z = rng.normal(size=(4, 256, 3))
    log_densities = np.log(np.where(is_new[..., 0], 0.04, 0.96)) - (z**2).sum(-1) / 2
    mixture = build_mixture(np.ones(1), np.zeros((1, 3)), [np.eye(3)])
    assert len(update_mixture(mixture, z, -(z**2).sum(-1) / 2, 8).centers) == 1
    fitted = update_mixture(mixture, z + 30 * is_new, log_densities, 8)
    np.testing.assert_allclose(fitted.centers, [[0] * 3, [30] * 3], atol=0.7)


def test_integer_proposal_is_symmetric_and_stays_in_range():
    grid = np.stack(np.meshgrid((np.arange(500) + 0.5) / 500, [0.25, 0.75])).reshape(2, 1, -1)
    proposals = np.asarray(jax.jit(propose_integer)(grid, np.arange(3, 8)[:, None], 3, 7))
    counts = np.array([np.bincount(row - 3, minlength=5) for row in proposals])
    np.testing.assert_array_equal(counts, counts.T)
    assert np.array_equal(counts > 0, ~np.eye(5, dtype=bool))
