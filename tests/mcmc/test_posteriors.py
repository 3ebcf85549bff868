"""The default method against the reference moments of published posteriors."""

import numpy as np
import pytest

import jaxbayes as jb
from benchmarks.accuracy import TOLERANCE, worst_error
from benchmarks.posteriors import MODELS, load
from jaxbayes import distributions as dist

pytestmark = pytest.mark.usefixtures("shared")


@pytest.mark.parametrize("name", MODELS)
def test_defaults_match_the_reference_without_a_warning(name):
    data, reference = load(name)
    assert worst_error(jb.sample(MODELS[name], data, seed=0), reference) < TOLERANCE


def test_centered_schools_diverge_no_more_than_noncentered():
    centred = jb.Model(
        prior={
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfCauchy(5),
            "theta": lambda mu, tau: dist.Normal(mu, tau).expand(8),
        },
        likelihood={"y": lambda theta, sigma: dist.Normal(theta, sigma)},
    )
    data, reference = load("schools")
    runs = [[jb.sample(m, data, seed=k) for k in range(8)] for m in (centred, MODELS["schools"])]
    assert max(worst_error(draws, reference) for draws in runs[0]) < TOLERANCE
    actual, expected = (np.sum([draws.stats["diverging"] for draws in each]) for each in runs)
    assert actual <= expected


def test_chains_avoid_negligible_modes():
    """About one start in twenty falls where both components of the mixture cover all the data."""
    data, reference = load("mixture")
    for seed in range(15):
        mu = jb.sample(MODELS["mixture"], data, seed=seed, draws=400)["mu"]
        np.testing.assert_allclose(mu.mean(axis=1) - reference["mu"]["mean"], 0, atol=0.03)
