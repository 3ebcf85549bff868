"""`sample(batch=)` against the exact posterior of each data set."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.mcmc import batch as batch_module

SIZE = 7
SCALES = np.geomspace(1e-2, 1e2, SIZE)
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Two blocks, of which the second is padded."""
    monkeypatch.setattr(batch_module, "CPU_BLOCK_SIZE", 4)
    monkeypatch.setattr(batch_module, "ACCELERATOR_BLOCK_SIZE", 4)


def test_each_data_set_has_its_own_adaptation(assert_moments, count_compilations):
    """The noise ranges over four orders of magnitude, and with it the best centering."""
    model = jb.Model(
        {"mu": dist.Normal(0, 1), "theta": lambda mu: dist.Normal(mu, 1).expand(2)},
        {"y": lambda theta, sigma: dist.Normal(theta, sigma)},
    )
    data = {"y": RNG.normal(size=(SIZE, 2)), "sigma": SCALES.copy()}
    data["y"][2, 1] = np.nan
    with pytest.warns(jb.ConvergenceWarning, match="2"):
        draws = jb.sample(model, data, batch=["y", "sigma"], seed=0)
    assert draws["theta"].shape == (4, 1000, SIZE, 2) and draws.stats["lp"].shape == (4, 1000, SIZE)
    assert np.flatnonzero(draws.status != "converged").tolist() == [2]
    assert np.isnan(draws["theta"][:, :, 2]).all()
    for index in set(range(SIZE)) - {2}:
        noise_precision = SCALES[index] ** -2
        cov = np.linalg.inv(np.linalg.inv(1 + np.eye(2)) + noise_precision * np.eye(2))
        mean = noise_precision * cov @ data["y"][index]
        assert_moments(draws["theta"][:, :, index], mean, np.diag(cov) ** 0.5)
    assert draws.stats["n_steps"].mean(axis=(0, 1)).max() < 1.5
    assert draws.attrs["gradient_count"] > draws.stats["n_steps"].sum()

    other = {"y": RNG.normal(size=(SIZE, 2)), "sigma": SCALES[::-1]}
    options = {"batch": ["y", "sigma"], "seed": 1, "draws": 500}
    assert count_compilations(lambda: jb.sample(model, other, **options)) == 0


def test_improper_posterior_is_reported_by_index(accelerator_path, assert_moments):
    """This takes the code path of a GPU. An `inverse_sd` of 0 leaves the density flat."""
    density = jb.Density(lambda x, data: -((data["inverse_sd"] * x) ** 2) / 2, init=0.0)
    data = {"inverse_sd": np.array([1.0, 0.0, 10.0])}
    with pytest.warns(jb.ConvergenceWarning):
        draws = jb.sample(density, data, batch="inverse_sd", seed=0, method=jb.Metropolis(), thin=3)
    assert (draws.status == "converged").tolist() == [True, False, True]
    assert_moments(draws["x"][:, :, ::2], 0, [1, 0.1])


@pytest.mark.parametrize("method", [jb.Gibbs(), jb.Slice()], ids=repr)
def test_gradient_free_methods_and_failed_initialization(method, assert_moments):
    """A zero exposure with a positive count is valid data, but has no finite log density."""
    model = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate, t: dist.Poisson(rate * t)})
    data = {"x": 1 + RNG.poisson(SCALES), "t": np.where(np.arange(SIZE) == 5, 0, SCALES)}
    with pytest.warns(jb.ConvergenceWarning):
        draws = jb.sample(model, data, batch=["x", "t"], seed=0, method=method, warmup=50)
    assert np.flatnonzero(draws.status != "converged").tolist() == [5]
    assert "No initial position" in draws.message[5] and draws.attrs["warmup"] == 50
    shape, rate = np.delete(2 + data["x"], 5), np.delete(1 + data["t"], 5)
    assert_moments(np.delete(draws["rate"], 5, axis=2), shape / rate, shape**0.5 / rate)


def test_discrete_parameters_and_masked_rows(assert_moments):
    model = jb.Model(
        {"k": dist.Bernoulli(0.5)},
        {"y": lambda k, mask: dist.Masked(dist.Normal(k * jnp.ones(SIZE), 1), mask)},
    )
    mask, y = np.tri(SIZE, dtype=bool), RNG.normal(0.5, 1, (SIZE, SIZE))
    data = {"y": np.where(mask, y, np.nan), "mask": mask}
    draws = jb.sample(model, data, batch=["y", "mask"], seed=0)
    assert_moments(draws["k"], 1 / (1 + np.exp(((0.5 - y) * mask).sum(1))))


@pytest.mark.parametrize(
    "options", [{"target_ess": 100}, {"checkpoint": "unused"}, {"method": jb.LockStep()}], ids=repr
)
def test_unsupported_options_raise_input_error(options):
    model = jb.Model({"mu": dist.Normal(0, 1)}, {"y": lambda mu: dist.Normal(mu, 1)})
    with pytest.raises(jb.InputError, match="cannot be combined with batch="):
        jb.sample(model, {"y": SCALES}, batch="y", seed=0, **options)


BOUNDED = jb.Model({"t": lambda low: dist.Uniform(low, 10)}, {"y": lambda t: dist.Normal(t, 0.2)})


@pytest.mark.parametrize(
    ("method", "low", "failed_index"),
    [(jb.Metropolis(), [5.0, -10, 0], 0), (jb.Independence(dist.Uniform(0, 10)), [0, 1, -1.0], 2)],
)
def test_init_and_proposal_are_checked_against_the_support_of_each_data_set(
    method, low, failed_index
):
    with pytest.warns(jb.ConvergenceWarning):
        draws = jb.sample(
            BOUNDED, {"low": low, "y": 3.0}, batch="low", seed=0, init={"t": 3.0}, method=method
        )
    assert np.flatnonzero(draws.status == "not initialized").tolist() == [failed_index]
    means = np.delete(draws["t"].mean((0, 1)), failed_index)
    np.testing.assert_allclose(means, 3, atol=0.05)
