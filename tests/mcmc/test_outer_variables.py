"""Programs are shared between models, so user-written updates must follow their outer variables."""

import types

import jax
import jax.numpy as jnp
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import kernels

SETTINGS = types.SimpleNamespace(loc=0.0)


class DrawFromPrior(kernels.Kernel):
    def init(self, log_density, position):
        return kernels.Point.at(log_density, position)

    def step(self, key, log_density, state):
        return self.init(log_density, dist.Normal(SETTINGS.loc, 1).sample(key, 1)), {}


METHODS = {
    "kernel": DrawFromPrior(),
    "kernel in a sweep": jb.Gibbs({"x": DrawFromPrior()}),
    "conditional": jb.Gibbs({"x": lambda: dist.Normal(SETTINGS.loc, 1)}),
    "proposal": jb.Metropolis(
        lambda key, _: {"x": SETTINGS.loc + jax.random.normal(key)},
        lambda to, _: -jnp.square(to["x"] - SETTINGS.loc) / 2,
    ),
}


@pytest.mark.parametrize("case", METHODS)
def test_update_uses_the_present_value_of_an_outer_variable(case, assert_moments):
    for SETTINGS.loc in (0.0, 30.0):
        model = jb.Model({"x": dist.Normal(SETTINGS.loc, 1)})
        assert_moments(jb.sample(model, seed=0, method=METHODS[case])["x"], SETTINGS.loc, 1)


def test_independence_proposal_must_cover_the_present_bounds():
    method = jb.Independence(dist.Uniform(-2, 2))
    jb.sample(jb.Model({"x": dist.Uniform(-2, 2)}), seed=0, method=method)
    with pytest.raises(jb.InputError, match="must cover the support"):
        jb.sample(jb.Model({"x": dist.Uniform(-2, 3)}), seed=0, method=method)


def test_asymmetric_covariance_is_named():
    model = jb.Model(
        {
            "r": dist.Uniform(0.5, 0.9),
            "x": lambda r: dist.MultivariateNormal(0, jnp.array([[1, r], [0, 1]])),
        }
    )
    with pytest.raises(jb.InputError, match=r"(?s)In 'x', cov is .* must be .*positive"):
        jb.sample(model, seed=0)
