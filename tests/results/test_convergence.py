import subprocess
import sys

import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.errors import issue_recorded_warning
from jaxbayes.model import build_log_density
from jaxbayes.results.convergence import diagnose_draws, find_problems
from tests.results.synthetic_draws import build_draws, simulate_autoregression


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def describe_problems(**arguments):
    return " ".join(find_problems(build_draws(**arguments)))


@pytest.mark.parametrize("rho", [-0.6, 0, 0.6])
@pytest.mark.parametrize("shape", [(4, 1000, 2000), (1, 1000, 500), (256, 50, 300), (37, 201, 50)])
def test_converged_runs_have_no_problems(rng, rho, shape):
    assert describe_problems(x=simulate_autoregression(rng, rho, shape)) == ""


def test_degenerate_elements_of_converged_runs_have_no_problems(rng):
    x = simulate_autoregression(rng, 0.3, (4, 1000))
    rare = np.zeros((4, 1000), int)
    rare[2, 100:130] = 1
    derived = {
        "fixed": np.full((4, 1000, 3), 2.5),
        "rounded": 1 + np.finfo(float).eps * (simulate_autoregression(rng, 0.999, (4, 1000)) > 0),
        "flag": x > 0,
        "heavy": np.tan(np.pi * (rng.random((4, 1000)) - 0.5)),
        "infinite": np.where(x > 1, np.inf, x),
        "empty": np.zeros((4, 1000, 0)),
    }
    assert (
        describe_problems(x=x, time=1e9 + 1e-3 * x, k=rare, certain=0 * rare, derived=derived) == ""
    )


def test_correlation_diagonal_is_not_stuck(rng):
    r = np.tanh(rng.normal(size=(4, 1000, 1, 1)))
    target = build_log_density(jb.Model({"R": dist.LKJ(2, 1)}))
    assert find_problems(jb.Draws.from_target(target, {"R": np.where(np.eye(2), 1, r)})) == []


ONE_CHAIN = (np.arange(4) == 2)[:, None]
FAULTS = {
    "shifted": lambda x: x + 0.7 * ONE_CHAIN,
    "wider": lambda x: x * (1 + ONE_CHAIN),
    "drifting": lambda x: x + np.linspace(0, 1.5, 1000),
    "heavy-tailed and drifting": lambda x: x / x[::-1] + np.linspace(0, 3, 1000),
    "hidden by an outlier": lambda x: np.where(x == x.max(), 1e12, x + ONE_CHAIN),
    "improper": lambda x: np.exp(np.cumsum(x, axis=1)),
    "two modes": lambda x: x + np.where(ONE_CHAIN, 6, -6),
    "two values": lambda x: 1.0 * (x + 2 * ONE_CHAIN > 1),
    "far from zero": lambda x: 1e9 + 1e-3 * (x + ONE_CHAIN),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_unconverged_element_is_named(rng, fault):
    x = simulate_autoregression(rng, 0.3, (4, 1000, 20, 10))
    x[:, :, 7, 3] = FAULTS[fault](x[:, :, 7, 3])
    actual = describe_problems(good=rng.normal(size=(4, 1000)), x=x)
    assert "R-hat is high for x[7, 3] (" in actual
    assert "good" not in actual


def test_low_ess_is_reported(rng):
    for _ in range(20):
        assert "(ESS) is under 400 for x (" in describe_problems(
            x=simulate_autoregression(rng, 0.91, (4, 1000))
        )
    assert "ESS" in describe_problems(x=rng.normal(size=(4, 30)))
    assert "too few" in describe_problems(x=rng.normal(size=(4, 1)))


def test_max_tree_depth_changes_only_the_remedy(rng):
    stats = {"reached_max_treedepth": np.ones((4, 1000), bool)}
    assert describe_problems(x=rng.normal(size=(4, 1000)), stats=stats) == ""
    assert "tree depth" in describe_problems(
        x=simulate_autoregression(rng, 0.98, (4, 1000)), stats=stats
    )


def test_stuck_chains_are_named(rng):
    x = rng.normal(size=(4, 1000))
    assert "a never moved in chain 2:" in describe_problems(a=np.where(ONE_CHAIN, 0.1, x), b=x)
    assert "a never moved in chains 0, 1, 2, 3:" in describe_problems(a=0 * x, b=x)
    assert "k never moved" in describe_problems(k=np.ones((4, 1000), int))


def test_short_constant_chain_is_not_stuck(rng):
    x = rng.normal(size=(2048, 8))
    for t in range(1, 8):
        x[:, t] = np.where(rng.random(2048) < 0.6, x[:, t], x[:, t - 1])
    assert (x == x[:, :1]).all(axis=1).any()
    assert describe_problems(x=x) == ""


def test_nested_rhat_detects_dependence_on_initialization(rng):
    x = simulate_autoregression(rng, 0.5, (1024, 20))
    assert describe_problems(x=x) == ""
    assert "R-hat" in describe_problems(x=x + 0.3 * rng.normal(size=16).repeat(64)[:, None])
    assert "R-hat" in describe_problems(x=x + rng.choice([-6, 6], (1024, 1)))
    assert "R-hat" in describe_problems(x=np.cumsum(x, axis=1))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_draws_are_reported(rng, value):
    x = rng.normal(size=(4, 1000, 3))
    x[1, 17, 2] = value
    assert "x are not finite" in describe_problems(x=x)


def test_draws_bounded_only_by_overflow_are_reported(rng):
    assert "nearly overflow" in describe_problems(x=1e154 * rng.uniform(-1, 1, (4, 1000)))


def test_float32_resolution_is_reported(rng):
    x = rng.normal(size=(4, 1000))
    assert describe_problems(x=np.float32(1e3 + x)) == ""
    assert "cannot resolve x." in describe_problems(x=np.float32(1e4 + 1e-3 * x))
    assert "cannot resolve k." in describe_problems(k=np.int32(1e8 + 1e4 * x))


def test_many_chains_allow_rare_divergences(rng):
    x, u = rng.normal(size=(256, 200)), rng.random((256, 200))
    assert describe_problems(x=x, stats={"diverging": u == u.min()}) == ""
    assert "diverged" in describe_problems(x=x, stats={"diverging": u < 1e-3})


def test_single_warning_names_divergent_parameters(rng):
    arrays = {name: rng.normal(size=(4, 1000)) for name in ("a", "b", "c", "tau", "z")}
    diverging = arrays["tau"] < -2.5
    pattern = rf"(?s)Something else.*{diverging.sum()} of 4000 transitions diverged.* at tau,"
    draws = build_draws(stats={"diverging": diverging}, **arrays)
    with pytest.warns(jb.ConvergenceWarning, match=pattern) as caught:
        issue_recorded_warning(diagnose_draws(draws, ["Something else."]).attrs)
    assert [warning.filename for warning in caught] == [__file__]


def test_convergence_check_imports_only_numpy_and_jax():
    code = (
        "import sys, jaxbayes.results.convergence;"
        "print({'arviz_stats', 'xarray', 'pandas', 'scipy.stats'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
