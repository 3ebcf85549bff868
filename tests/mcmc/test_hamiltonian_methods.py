"""The default method, NUTS and HMC on posteriors that are known exactly, or that do not exist."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from benchmarks.accuracy import TOLERANCE, worst_error
from jaxbayes import distributions as dist
from jaxbayes import supports

METHODS = [None, jb.NUTS(), jb.HMC()]
REGRESSION = jb.Model(
    prior={"beta": dist.Flat(supports.real, (3,)), "sigma": dist.Flat(supports.positive)},
    likelihood={"y": lambda X, beta, sigma: dist.Normal(X @ beta, sigma)},
)


def _line(x, data):
    """One compiled density for several shapes, picked by the data."""
    shapes = [
        -2 * jnp.log1p(x**2 / 3),
        jax.nn.log_sigmoid(x),
        jnp.logaddexp(-((x - 6) ** 2) / 2, -((x + 6) ** 2) / 2),
        jnp.where(x > 0, -x, -jnp.inf),
    ]
    return jnp.stack(shapes)[data["shape"]]


LINE = jb.Density(_line, init=0.0)
STUDENT, IMPROPER, TWO_MODES, WALL = ({"shape": np.array(k)} for k in range(4))


def regression(columns, offset=0.0):
    """Data, and the moments of the multivariate t posterior of the coefficients."""
    rng = np.random.default_rng(1)
    X = np.column_stack([np.ones(100), *columns(rng.normal(size=(2, 100)))])
    norms = np.linalg.norm(X, axis=0)
    q, r = np.linalg.qr(X / norms)
    y = offset + q @ [5.0, 20.0, -10.0] + rng.normal(size=100)
    variance = np.sum((y - q @ (q.T @ y)) ** 2) / (100 - 3 - 3)
    sd = np.sqrt(variance * np.sum(np.linalg.inv(r) ** 2, axis=1)) / norms
    truth = {"mean": np.linalg.solve(r, q.T @ y) / norms, "sd": sd, "mcse_mean": 0, "mcse_sd": 0}
    return {"X": X, "y": y}, {"beta": truth}


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize(
    "case",
    [
        regression(lambda z: [1e6 * z[0], 1e-6 * z[1]]),
        regression(lambda z: [1e9 + 1e4 * z[0], z[1]]),
        regression(lambda z: [z[0], z[0] + 1e-3 * z[1]]),
        regression(lambda z: z, offset=1e6),
    ],
    ids=["scaled", "timestamps", "collinear", "far away"],
)
def test_ill_conditioned_regressions_match_exact_moments(case, method):
    data, truth = case
    assert worst_error(jb.sample(REGRESSION, data, seed=0, method=method), truth) < TOLERANCE


@pytest.mark.parametrize("metric", ["diagonal", "low-rank"])
def test_other_metrics(metric):
    scale = np.geomspace(0.1, 10, 12)
    cov = np.outer(scale, scale) * (0.5 + 0.5 * np.eye(12))
    model = jb.Model({"x": dist.MultivariateNormal(scale, cov)})
    draws = jb.sample(model, seed=0, method=jb.NUTS(metric=metric))
    assert metric in draws.attrs["method"]
    truth = {"mean": scale, "sd": scale, "mcse_mean": 0, "mcse_sd": 0}
    assert worst_error(draws, {"x": truth}) < TOLERANCE


def test_nearly_normal_posterior_takes_few_gradients():
    data, _ = regression(lambda z: z)
    draws = jb.sample(REGRESSION, data, seed=0, method=jb.HMC())
    assert draws.stats["n_steps"].mean() < 2


def test_noncentered_model_is_recentered():
    """With a flat prior on τ², and effects all but known, τ² is inverse gamma."""
    effects = np.random.default_rng(2).normal(0, 3, 40)
    model = jb.Model(
        prior={
            "tau": dist.Custom(jnp.log, support=supports.positive),
            "z": dist.Normal(0, 1).expand(40),
        },
        likelihood={"y": lambda tau, z: dist.Normal(tau * z, 1e-3)},
        derived={"variance": lambda tau: tau**2},
    )
    draws = jb.sample(model, {"y": effects}, seed=0, method=jb.HMC())
    exact = stats.invgamma(40 / 2 - 1, scale=effects @ effects / 2)
    truth = {"mean": exact.mean(), "sd": exact.std(), "mcse_mean": 0, "mcse_sd": 0}
    assert worst_error(draws, {"variance": truth}) < TOLERANCE
    assert draws.stats["n_steps"].mean() < 10


def test_loop_invariants_are_recomputed_for_new_data():
    """With a flat prior on the log rate, the rate is gamma."""
    likelihood = {"y": lambda a, X: dist.Poisson(log_rate=X @ a + jnp.log(X[:, 0] + 1))}
    derived = {"rate": lambda a: jnp.exp(a[0])}
    model = jb.Model({"a": dist.Flat(supports.real, (1,))}, likelihood, derived)
    for rate in (0.5, 3.0):
        y = np.random.default_rng(3).poisson(2 * rate, 20_000)
        draws = jb.sample(model, {"X": np.ones((len(y), 1)), "y": y}, seed=0)
        exact = stats.gamma(y.sum(), scale=1 / (2 * len(y)))
        truth = {"mean": exact.mean(), "sd": exact.std(), "mcse_mean": 0, "mcse_sd": 0}
        assert worst_error(draws, {"rate": truth}) < TOLERANCE


def test_heavy_tail_mass_is_unbiased():
    runs = [jb.sample(LINE, STUDENT, seed=seed, draws=5000) for seed in range(12)]
    assert all(draws.attrs["method"].startswith("NUTS") for draws in runs)
    masses = [np.mean(abs(draws["x"]) > 8) for draws in runs]
    assert stats.sem(masses) < 4e-4
    assert abs(np.mean(masses) - 2 * stats.t(3).sf(8)) < 4 * stats.sem(masses)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_improper_posterior_is_reported(method):
    with pytest.warns(jb.ConvergenceWarning, match="x"):
        jb.sample(LINE, IMPROPER, seed=0, method=method, draws=200)


def test_two_modes_are_reported_by_a_method_that_cannot_temper():
    for seed in range(5):
        with pytest.warns(jb.ConvergenceWarning, match="several modes"):
            jb.sample(LINE, TWO_MODES, seed=seed, method=jb.HMC())


def test_divergences_reduce_step_size_and_warn():
    with pytest.warns(jb.ConvergenceWarning, match="diverged"):
        draws = jb.sample(LINE, WALL, seed=0, method=jb.NUTS(), draws=200)
    assert draws.stats["acceptance_rate"].mean() > 0.93
    assert draws["x"].min() > 0


@pytest.mark.parametrize("warmup", [0, 3, 17, 60, 333, 1000])
@pytest.mark.parametrize("chains", [1, 4])
def test_warmup_budget_is_exact(warmup, chains):
    with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
        draws = jb.sample(LINE, STUDENT, seed=0, warmup=warmup, chains=chains, draws=10)
    assert draws.attrs["warmup"] == warmup
    assert np.isfinite(draws["x"]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jb.NUTS(target_accept=80), "between 0 and 1"),
        (lambda: jb.NUTS(metric="diag"), "Did you mean 'diagonal'"),
        (lambda: jb.NUTS(max_depth=40), "at most 20"),
        (lambda: jb.HMC(length=0), "positive"),
        (lambda: jb.sample(jb.Model({"k": dist.Poisson(2)}), seed=0, method=jb.HMC()), "Gibbs"),
    ],
)
def test_invalid_options_raise_input_error(make, message):
    with pytest.raises(jb.InputError, match=message):
        make()
