import numpy as np
import pytest
from arviz_stats.base import array_stats as arviz

from jaxbayes.results import diagnostics
from tests.results.synthetic_draws import simulate_autoregression


def generate_cases():
    rng = np.random.default_rng(0)
    for chains, draws in [(4, 1000), (2, 101), (3, 8), (2, 4), (32, 20)]:
        for rho in (-0.7, 0, 0.6, 0.99):
            x = simulate_autoregression(rng, rho, (chains, draws))
            yield from (x, np.exp(3 * x), np.round(2 * x), x + np.arange(chains)[:, None])


def test_rhat_and_ess_equal_arviz():
    for x in generate_cases():
        bulk, folded = diagnostics.compute_bulk_and_folded_scores(x)
        expected = arviz.rhat(x, method="z_scale"), arviz.rhat(x, method="rank")
        if np.all(np.less(expected, 1e6)):
            assert diagnostics.compute_rhat(bulk) == pytest.approx(expected[0], rel=1e-4)
            assert max(map(diagnostics.compute_rhat, (bulk, folded))) == pytest.approx(
                expected[1], rel=1e-4
            )
        assert diagnostics.compute_ess(bulk) == pytest.approx(arviz.ess(x, method="bulk"), rel=1e-3)
        assert diagnostics.compute_ess(x) == pytest.approx(
            arviz.ess(x, method="identity"), rel=1e-9
        )


def test_tail_ess_equals_arviz():
    x = simulate_autoregression(np.random.default_rng(2), 0.7, (4, 500))
    expected = min(arviz.ess(x, method="tail", prob=prob) for prob in (0.89, 0.95))
    assert diagnostics.compute_tail_ess(x) == pytest.approx(expected, rel=1e-9)


def test_nested_rhat_equals_arviz():
    rng = np.random.default_rng(1)
    x = simulate_autoregression(rng, 0.5, (64, 10)) + 0.3 * rng.normal(size=16).repeat(4)[:, None]
    actual = max(
        diagnostics.compute_nested_rhat(z, 8) for z in diagnostics.compute_bulk_and_folded_scores(x)
    )
    assert actual == pytest.approx(arviz.rhat_nested(x, np.arange(64) // 4), rel=1e-5)
