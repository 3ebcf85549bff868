"""The posterior of models with ordinal items."""

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.structural.bayes.normal_approximations import (
    compute_lower_tail,
    compute_tail_quantile,
)
from jaxbayes.structural.bayes.probit_model import compute_log_weights
from jaxbayes.structural.ram.ordinal import resolve_derived_rows
from tests.structural.lavaan_cases import ITEMS, MIXED, ORDINAL, SCALAR, simulate_frame


def test_normal_approximations_match_scipy():
    x = np.linspace(0, 36, 500)
    assert np.array(jax.jit(compute_lower_tail)(x)) == approx(special.ndtr(-x), rel=1e-10, abs=0)
    assert np.array(jax.jit(compute_tail_quantile)(special.ndtr(-x))) == approx(x, abs=1e-10)


def test_mean_weight_is_the_likelihood_and_has_the_right_gradient():
    """One measured variable, two intervals, and one missing value."""
    count, covariance = 20_000, 0.5 + 0.5 * np.eye(4)
    limits = np.array([[0, -0.5, 1.0, 0], [0, 0.7, 0, 0]])
    is_infinite = np.array([[1, 0, 0, 1], [1, 0, 1, 1]], bool)
    fixed = [limits, is_infinite, np.array([0.3, 0, 0, 0]), np.arange(4) == 0]
    fixed = [np.repeat(x[..., None], count, -1) for x in fixed]
    auxiliary = np.random.default_rng(0).normal(size=(4, count))

    @jax.jit
    def evaluate(step):
        root = np.linalg.cholesky(covariance) * (1 + step)
        inputs = auxiliary + step, fixed[0] + step, *fixed[1:]
        return compute_log_weights(-step * np.ones((4, count)), root, *inputs)

    log_weights, derivatives = jax.jvp(evaluate, (0.0,), (1.0,))
    conditional = stats.multivariate_normal([0.15] * 2, covariance[1:3, 1:3] - 0.25)
    expected = stats.norm.pdf(0.3) * conditional.cdf([0.7, 40], lower_limit=[-0.5, 1.0])
    weights = np.exp(log_weights)
    assert weights.mean() == approx(expected, abs=4 * weights.std() / count**0.5)
    differences = (evaluate(1e-5) - evaluate(-1e-5)) / 2e-5
    assert np.abs(derivatives - differences).max() < 1e-5


@pytest.mark.parametrize(
    ("syntax", "options", "priors", "is_truncated"),
    [
        (ITEMS + "; u1 ~~ u4", ORDINAL, None, False),
        ("f =~ u2 + u3 + u4", {"ordered": True} | SCALAR, None, False),
        (ITEMS, ORDINAL | SCALAR, None, True),  # A binary item has a fixed scale in both groups.
        (ITEMS, ORDINAL | SCALAR | {"parameterization": "theta"}, None, False),
        (ITEMS, ORDINAL | {"std_lv": True}, {"f ~~ g": dist.Uniform(0, 1)}, True),
        (MIXED + "; g ~ f + z1", {"ordered": ["u1", "u2", "u4"]}, None, False),
        ("f =~ u1 + a*u2 + u3; g =~ u4 + a*u5 + u6", ORDINAL, None, True),
    ],
)
def test_assembled_rows_satisfy_the_table(syntax, options, priors, is_truncated):
    parameters = jb.SEM(syntax, **options)._build_parameters(simulate_frame(["u2"]), priors)
    point = parameters.sample_initial_values(np.random.default_rng(0), 0.3)
    raw = np.concatenate([np.ravel(x) for x in point.values()])
    table, values = parameters.table, parameters.assemble(raw, parameters.constants)
    fixed = table.get_fixed_values([sample.moments for sample in parameters.samples])
    expected = resolve_derived_rows(table, fixed + table.row_jacobian @ values[table.first_rows])
    assert values == approx(expected)
    assert all((np.diff(values[x]) > 0).all() for y in table.ordinal_indices for x in y.thresholds)
    assert bool(parameters.unconstrained_blocks) == is_truncated


def simulate_mixed_frame():
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    responses = (0.3 * z + 0.65 * rng.normal(size=300)) + 0.7 * rng.normal(size=(4, 300))
    items = {"u1": np.digitize(responses[2], [0.2]), "u2": np.digitize(responses[3], [-0.5, 0.5])}
    return pd.DataFrame({"z": z, "x1": responses[0], "x2": 3 * responses[1] + 10, **items})


def assert_close_to_fit(draws, fit):
    """In a sample of some hundreds, the two estimates and their errors nearly agree."""
    for name in draws:
        error = fit.stderr()[name]
        assert np.median(draws[name]) == approx(fit.estimate[name], abs=0.8 * error), name
        assert draws[name].std() == approx(error, rel=0.35), name


def test_mixed_posterior_agrees_with_wlsmv(tmp_path):
    frame = simulate_mixed_frame().assign(u2=lambda d: d.u2.mask(d.index < 30))
    sem = jb.SEM("f =~ x1 + x2 + u1 + u2; f ~ z", ordered=["u1", "u2"], missing="pairwise")
    draws = sem.sample(frame, seed=0)
    assert_close_to_fit(draws, sem.fit(frame))
    draws.save(path := tmp_path / "draws.nc")
    assert np.array_equal(jb.load(path)["u2 | t2"], draws["u2|t2"])
    with pytest.raises(jb.InputError, match="not available with ordinal items"):
        draws.predictive_p_value(seed=0)


def test_exploratory_posterior_agrees_with_wlsmv():
    analysis = jb.FactorAnalysis(1, variables=["u1", "u2", "x1", "x2"], ordered=["u1", "u2"])
    frame = simulate_mixed_frame()
    assert_close_to_fit(analysis.sample(frame, seed=0), analysis.fit(frame))
