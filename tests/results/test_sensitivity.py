import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density

MEAN = jb.Model({"mu": lambda s: dist.Normal(0, s)}, {"y": lambda mu, t: dist.Normal(mu, t)})
NOISE = np.random.default_rng(0).normal(size=(4, 500))


def build_posterior(s, t, y):
    variance = 1 / (s**-2 + t**-2)
    mu = variance * y / t**2 + variance**0.5 * NOISE
    return jb.Draws.from_target(build_log_density(MEAN, {"s": s, "t": t, "y": y}), {"mu": mu})


@pytest.mark.parametrize(
    "s, t, y, diagnosis",
    [(100.0, 1.0, 3.0, "✓"), (1.0, 1.0, 6.0, "conflict"), (1.0, 100.0, 3.0, "strong prior")],
)
def test_diagnoses(s, t, y, diagnosis, caplog):
    assert diagnosis in build_posterior(s, t, y).prior_sensitivity().loc["mu", "diagnosis"]
    assert not caplog.records


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_sensitivity_equals_arviz_on_exported_groups():
    draws = build_posterior(1.0, 1.0, 6.0)
    tree = draws.to_arviz(log_likelihood=True, log_prior=True)
    assert_allclose(tree["log_prior"]["mu"], stats.norm.logpdf(draws["mu"]))
    columns = ["prior", "likelihood"]
    assert_allclose(draws.prior_sensitivity()[columns], az.psense_summary(tree)[columns], atol=1e-3)


def test_only_hyperpriors_are_scaled_by_default():
    model = jb.Model(
        {"mu": dist.Flat(), "theta": lambda mu: dist.Normal(mu, 1)},
        {"y": lambda theta: dist.Normal(theta, 1)},
    )
    mu = NOISE + np.random.default_rng(1).normal(size=NOISE.shape)
    draws = jb.Draws.from_target(build_log_density(model, {"y": 0.0}), {"mu": mu, "theta": NOISE})
    assert (draws.prior_sensitivity()["prior"] == 0).all()
    assert draws.prior_sensitivity("theta").loc["mu", "prior"] > 0.03
    with pytest.raises(jb.InputError, match="Did you mean 'theta'"):
        draws.prior_sensitivity(["teta"])
