"""Initial positions, and the errors for a density that has none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.mcmc.initial_region import get_initial_region
from jaxbayes.mcmc.initialization import find_initial_positions
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.model import build_log_density

STANDARD = dist.Normal(0, 1)
X = np.linspace(100, 101, 20)
DATA = {"x": X, "y": 3 + 0.5 * X + 0.01 * np.sin(np.arange(20))}
LINE = jb.Model(
    prior={"a": dist.Flat(), "b": dist.Flat(), "sigma": dist.HalfNormal(1)},
    likelihood={"y": lambda a, b, x, sigma: dist.Normal(a + b * x, sigma)},
)


@pytest.fixture
def no_superchains(monkeypatch):
    """Many chains would otherwise share a few points."""
    monkeypatch.setattr("jaxbayes.mcmc.initialization.get_superchain_size", lambda _: 1)


def initialize_chains(model, data=None, init=None, count=4, needs_gradient=False):
    target = build_log_density(model, data)

    def is_valid(position, discrete):
        def log_density(x):
            return target.program.compute_log_density(x, target.arguments, discrete)

        gradient = jax.grad(log_density)(position) if needs_gradient else 0.0
        return jnp.isfinite(log_density(position) + jnp.sum(gradient) + jnp.sum(position))

    request = WarmupRequest(target, count, init, None, np.random.default_rng(0))
    return find_initial_positions(
        request, get_initial_region(target, init, count), jax.jit(jax.vmap(is_valid))
    )


def test_every_coordinate_has_chains_on_both_sides():
    position, _ = initialize_chains(LINE, DATA)
    assert np.array_equal(np.sort(np.floor(position), 0).T, [[-2, -1, 0, 1]] * 3)


def test_init_values_are_constrained_and_others_are_random():
    position, _ = initialize_chains(LINE, DATA, [{"sigma": 2.0}, {"sigma": 3.0}], count=2)
    np.testing.assert_allclose(position[:, 2], np.log([2, 3]))
    assert position[0, 0] * position[1, 0] < 0
    for init, message in [
        ([{"a": 0}], "1 dicts, but there are 2 chains"),
        ([{"a": 0}, {"b": 0}], "the same parameters"),
        ({"sigm": 1}, "Did you mean 'sigma'"),
        ({"sigma": -1}, "'sigma' is on the edge of its support, or outside it"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            initialize_chains(LINE, DATA, init, count=2)


def test_initial_positions_follow_fit_covariance(no_superchains):
    fit = jb.mle(LINE, DATA)
    wider = LINE.replace(prior={"extra": dist.Normal(0, 3)})
    position, _ = initialize_chains(wider, DATA, fit, count=4000)
    z = np.linalg.solve(fit.maximum.root, (position[:, :3] - fit.maximum.position).T)
    # A uniform on (−2, 2) has variance 4/3.
    np.testing.assert_allclose(np.cov([*z, position[:, 3]]), np.eye(4) * 4 / 3, atol=0.1)
    np.testing.assert_allclose(z.mean(1), 0, atol=0.01)

    position, _ = initialize_chains(LINE, DATA, jb.mle(LINE, DATA, fixed={"b": 0.5}))
    assert 0.1 < np.ptp(position[:, 1]) < 0.4
    np.testing.assert_allclose(position[:, 0], 3, atol=0.01)
    with pytest.raises(jb.InputError, match="a fit of none of the parameters"):
        initialize_chains(jb.Model({"other": STANDARD}), None, fit)


def test_boundary_estimate_is_not_used_as_initial_value():
    model = jb.Model({"rate": dist.Gamma(2, 1)}, {"k": lambda rate: dist.Poisson(rate)})
    fit = jb.mle(model, {"k": [0, 0, 0]})
    assert fit.status == "boundary"
    assert abs(initialize_chains(model, {"k": [0, 0, 0]}, fit)[0] - np.log(2)).max() <= 2


def test_density_starts_around_its_init():
    init = [{"w": 50.0}, {"w": np.exp(20)}]
    density = jb.Density(lambda p: -p[0]["w"] - p[1]["w"], init, {"1.w": supports.positive})
    assert abs(initialize_chains(density)[0] - [50, 20]).max() <= 2
    np.testing.assert_allclose(initialize_chains(density, None, init)[0], [[50, 20]] * 4)


def test_discrete_initial_values_are_dispersed_and_valid():
    model = jb.Model(
        {
            "j": dist.DiscreteUniform(5, 1000),
            "k": dist.DiscreteUniform(5, 1000),
            "n": dist.Custom(lambda n: -1.0 * n, dist.Poisson(1).support),
        }
    )
    _, values = initialize_chains(model)
    assert len({*values["j"], *values["k"]}) == 8
    assert min(values["j"].min() - 5, values["n"].min()) >= 0


def test_distant_support_is_found():
    model = jb.Model({"top": dist.HalfCauchy(1)}, {"y": lambda top: dist.Uniform(0, top)})
    assert np.exp(initialize_chains(model, {"y": [1e6]})[0]).min() > 1e6


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (lambda a, s, x: dist.Normal(a * jnp.log(x), s), r"log density of y\[1\] is nan"),
        (lambda a, s, x: dist.Normal(a + jnp.sqrt(s * 0), 1), "density of y in s is not finite"),
    ],
)
def test_term_that_is_not_finite_is_named(distribution, message):
    model = jb.Model({"a": STANDARD, "s": STANDARD}, {"y": distribution})
    with pytest.raises(jb.InputError, match=f"No starting point.*{message}"):
        initialize_chains(model, {"y": [1, 2], "x": [1, -1]}, needs_gradient=True)


def test_missing_data_in_a_density_are_named():
    density = jb.Density(lambda mu, data: -jnp.sum((data["y"] - mu) ** 2), 0.0)
    with pytest.raises(jb.InputError, match=r"log_prob is nan, and in the data y\[1\] is missing"):
        initialize_chains(density, {"y": [1, np.nan]})


def test_chains_start_in_the_bulk_of_a_constant_prior(no_superchains):
    priors = {
        "normal": (dist.Normal(100, 0.1), 100, 0.2),
        "vague": (dist.StudentT(3, -5, 1e3), -5, 2),
        "log normal": (dist.LogNormal(-3, 0.5), -3, 1),
        "gamma": (dist.Gamma(100, 1000), np.log(0.1), 0.2),
        "inverse gamma": (dist.InverseGamma(4, 400), np.log(100), 1),
        "narrow": (dist.HalfNormal(1e-3), np.log(1e-3), 2),
        "wide": (dist.HalfCauchy(25), 0, 2),
        "exponential": (dist.Exponential(50), -np.log(50), 2),
        "chi squared": (dist.ChiSquared(3), 0, 2),
        "child": (lambda normal: dist.Normal(normal, 1), 0, 2),
    }
    distributions, centres, radii = zip(*priors.values(), strict=True)
    ordered = {"cuts": dist.Ordered(dist.Normal(50, 5).expand(2))}
    position, _ = initialize_chains(
        jb.Model(dict(zip(priors, distributions, strict=True)) | ordered), count=1000
    )
    np.testing.assert_allclose(position.mean(0), [*centres, 50, 0], atol=0.01)
    np.testing.assert_allclose(np.ptp(position, 0) / 2, [*radii, 2, 2], rtol=0.01)
