import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxbayes import distributions as dist
from jaxbayes import supports, variates
from jaxbayes.variates import Status, standard

KEY = jax.random.key(0)
SHAPES = np.array([1.0, 2.5, 4000.0])


def gamma(shape):
    return lambda x: (shape - 1) * jnp.log(x) - x


def by_inversion(key, shape):
    return variates.invert(gamma(shape), supports.positive).sample(key, (20_000,))


def by_envelope(key, shape):
    envelope = variates.fit_envelope(gamma(shape), supports.positive)
    return envelope.sample(key, gamma(shape), (20_000,))


def one_at_a_time(key, shape):
    def draw(key):
        return variates.adaptive_draw(key, gamma(shape), start=0.5, low=0.0)[0]

    return jax.lax.map(draw, jax.random.split(key, 20_000))


@pytest.mark.parametrize("draw", [by_inversion, by_envelope, one_at_a_time])
def test_each_density_of_a_batch_gets_its_own_draws(draw):
    shapes = np.append(SHAPES, np.nan)
    draws = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(KEY, 4), shapes))
    for row, shape in zip(draws, SHAPES, strict=False):
        assert stats.kstest(row, stats.gamma(shape).cdf).pvalue > 1e-4
    assert np.isnan(draws[-1]).all()


def test_one_adaptive_draw_finds_any_mode_and_reports_failure():
    def draw(key, loc, scale, bend, tilt):
        def log_prob(x):
            z = (x - loc) / scale
            return -bend * z * z / 2 + tilt * z

        return variates.adaptive_draw(key, log_prob, start=0.0)

    draws = jax.jit(jax.vmap(draw, (0, None, None, None, None)))
    keys = jax.random.split(KEY, 5000)
    for loc, scale in [(0.0, 1.0), (1e6, 1e-3), (-3.0, 1e8), (0.0, 1e-9)]:
        x, status = draws(keys, loc, scale, 1.0, 0.0)
        assert not status.any() and stats.kstest(x, stats.norm(loc, scale).cdf).pvalue > 1e-4
    assert (draws(keys, 0.0, 1.0, -1.0, 0.0)[1] == Status.NOT_LOG_CONCAVE).all()
    assert (draws(keys, 0.0, 1.0, 0.0, 1.0)[1] == Status.IMPROPER).all()


def test_one_rejection_draw_counts_its_proposals_and_reports_a_broken_envelope():
    def draw(key, log_bound):
        return variates.rejection_draw(key, lambda x: jnp.log(x), dist.Uniform(), log_bound)

    draws, keys = jax.jit(jax.vmap(draw, (0, None))), jax.random.split(KEY, 20_000)
    x, proposals, status = draws(keys, 0.0)
    assert not status.any() and stats.kstest(x, stats.beta(2, 1).cdf).pvalue > 1e-4
    assert proposals.mean() == pytest.approx(2, abs=4 * np.sqrt(2 / 20_000))
    x, _, status = draws(keys, -0.1)
    assert (status == Status.BROKEN_ENVELOPE).any() and (np.isnan(x) == (status != 0)).all()


def test_an_alias_table_holds_exactly_its_weights():
    rng = np.random.default_rng(0)
    weights = np.concatenate(
        [
            rng.integers(0, 3, (200, 16)),
            rng.gamma(0.1, size=(200, 16)),
            np.ones((1, 16)),
            np.eye(16),
        ]
    )
    table = jax.device_get(jax.jit(jax.vmap(variates.Alias.of))(weights))
    for row, keeps, aliases in zip(weights, table.keeps.clip(0, 1), table.aliases, strict=True):
        implied = (keeps + np.bincount(aliases, 1 - keeps, 16)) / 16
        np.testing.assert_allclose(implied, row / row.sum(), atol=1e-14)
        assert (implied[row == 0] == 0).all()


@pytest.mark.parametrize(
    "make", [jax.random.key, jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")]
)
def test_consecutive_seeds_of_any_kind_of_key_are_independent(make):
    draws = jax.jit(jax.vmap(lambda seed: standard.normal(make(seed), (2,))))(np.arange(20_000))
    assert stats.kstest(draws.ravel(), stats.norm.cdf).pvalue > 1e-4
    pairs = [
        (draws[1:, 0], draws[:-1, 0]),
        (draws[:, 0], draws[:, 1]),
        (draws[1:, 0], draws[:-1, 1]),
    ]
    assert all(abs(np.corrcoef(a, b)[0, 1]) < 4 / np.sqrt(20_000) for a, b in pairs)
