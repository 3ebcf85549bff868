"""The proof of unimodality accepts standard models, and rejects models that have several modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.optimize.concavity import is_unimodal

PRIOR = {"b": dist.Normal(0, 1).expand(2), "s": dist.HalfNormal(1)}
DATA = {"X": np.arange(6.0).reshape(3, 2), "y": np.ones(3)}
LIKELIHOODS = {
    "logit": (lambda X, b: dist.Bernoulli(logits=X @ b), True, True),
    "sigmoid": (lambda X, b: dist.Bernoulli(jax.nn.sigmoid(X @ b)), True, True),
    "exposure": (lambda X, b: dist.Poisson(X[:, 1] * jnp.exp(X @ b)), True, True),
    "known scale": (lambda X, b, s: dist.Laplace(X @ b + s, 2), True, True),
    "free scale": (lambda X, b, s: dist.Normal(X @ b, s), True, False),
    "variance": (lambda X, b, s: dist.Normal(X @ b, jnp.sqrt(s)), True, False),
    "gamma": (lambda b, s: dist.Gamma(s, b[0] + 9), True, True),
    "scale in location": (lambda X, b, s: dist.Normal(X @ b + s, s), False, False),
    "varying scale": (lambda X, b: dist.Normal(b[0], jnp.exp(X[:, 0] * b[1])), False, False),
    "product": (lambda b, s: dist.Normal(b[0] * s, 1), False, False),
    "square": (lambda b: dist.Normal(b[0] ** 2, 1), False, False),
    "absolute value": (lambda b: dist.Normal(abs(b[0]), 1), False, False),
    "branch": (lambda b: dist.Normal(jnp.where(b[0] > 0, b[0], b[1]), 1), False, False),
    "two exponentials": (lambda X, b: dist.Poisson(jnp.exp(X * b).sum(1)), False, False),
    "heavy tails": (lambda b: dist.Cauchy(b[0], 1), False, False),
    "mixture": (lambda b: dist.Mixture([0.5, 0.5], dist.Normal(b, 1)), False, False),
    "truncated": (lambda b: dist.Truncated(dist.Laplace(b[0], 1), low=0), False, False),
    "closure": (lambda b: dist.Custom(lambda y: jnp.sin(y * b[0])), False, False),
    "support": (lambda s: dist.Uniform(0, s + 1), False, False),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_proof_for_likelihood_and_posterior(name):
    likelihood, *expected = LIKELIHOODS[name]
    target = jb.build_log_density(jb.Model(PRIOR, {"y": likelihood}), DATA)
    assert [is_unimodal(target, kind) for kind in ("likelihood", "unconstrained")] == expected


def test_fixed_parameters_count_as_constants():
    target = jb.build_log_density(jb.Model(PRIOR, {"y": LIKELIHOODS["product"][0]}), DATA)
    assert is_unimodal(target, "unconstrained", ["s"])


def test_heavy_tailed_prior_is_not_proved():
    model = jb.Model({"m": dist.StudentT(3)}, {"y": lambda m: dist.Normal(m, 1)})
    target = jb.build_log_density(model, {"y": 9.0})
    assert is_unimodal(target, "likelihood") and not is_unimodal(target, "unconstrained")


def test_common_mean_with_two_scales_is_not_proved():
    """The likelihood of the Behrens-Fisher problem can have two maxima."""
    prior = {"m": dist.Flat(), "s": dist.Flat(supports.positive), "t": dist.Flat(supports.positive)}
    likelihood = {"y": lambda m, s: dist.Normal(m, s), "z": lambda m, t: dist.Normal(m, t)}
    target = jb.build_log_density(jb.Model(prior, likelihood), {"y": [0.0, 1], "z": [9.0, 10]})
    assert not is_unimodal(target, "likelihood")
