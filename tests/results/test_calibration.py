"""`jb.run_calibration`, and the test of uniformity in its result."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.mcmc import calibration

MODEL = jb.Model(
    {"mu": dist.Normal(0, 1)},
    {"y": lambda mu: dist.Normal(mu, 1)},
    derived={"residual": lambda mu, y: jnp.sum((y - mu) ** 2), "is_positive": lambda mu: mu > 0},
    prepare=lambda data: {"y": data["raw"]},
)
DATA = {"raw": np.zeros(3)}
OPTIONS = {"seed": 0, "replicates": 256, "method": jb.Slice(), "chains": 2, "draws": 100}


def test_correct_model_passes_and_misspecified_prior_fails():
    result = jb.run_calibration(MODEL, DATA, **OPTIONS)
    assert result.is_calibrated and list(result.ranks) == ["mu", "residual", "is_positive"]
    assert result.ranks["mu"].shape == (256,) and np.ptp(result.ranks["mu"]) > 0.9 * result.max_rank
    simulator = MODEL.replace(prior={"mu": dist.Normal(2, 1)})
    result = jb.run_calibration(jb.build_log_density(MODEL, DATA), simulator=simulator, **OPTIONS)
    assert result.p_value["mu"] < 1e-6 and "NOT calibrated" in repr(result)
    # The truth exceeds the posterior mean by 2/4 on average, and the posterior sd is 1/2.
    assert result.summary().loc["mu", "mean_rank"] == pytest.approx(
        stats.norm.cdf(2**-0.5), abs=0.06
    )


def test_sampler_that_ignores_the_data_is_detected_by_a_residual(monkeypatch):
    def sample_prior(batch, options):
        mu = np.random.default_rng(1).normal(size=(2, 100, batch.size))
        residual = ((batch.data["y"] - mu[..., None]) ** 2).sum(-1)
        return {"mu": mu, "residual": residual}, {}, {}, {3: "no initial position"}, {}

    monkeypatch.setattr(calibration, "sample_batch", sample_prior)
    with pytest.warns(jb.ConvergenceWarning, match="1 of 256 replicates.*replicate 3"):
        result = jb.run_calibration(MODEL, DATA, **OPTIONS)
    assert len(result.ranks["mu"]) == 255
    assert result.p_value["mu"] > 0.001 and result.p_value["residual"] < 1e-6


@pytest.mark.parametrize("max_rank", [9, 24, 99])
def test_p_values_of_uniform_ranks_are_uniform(max_rank):
    ranks = np.random.default_rng(0).integers(max_rank + 1, size=(200, 500))
    result = jb.Calibration({"x": ranks}, max_rank, [f"$x[{k}]$" for k in range(500)])
    assert stats.kstest(result.p_value["x"], "uniform").pvalue > 0.001
    assert result.summary()["tail_rate"].mean() == pytest.approx(0.2, abs=0.005)
    if max_rank == 9:
        assert result.p_value["x"][0] == pytest.approx(
            stats.chisquare(np.bincount(ranks[:, 0])).pvalue
        )
        assert len(result.plot().axes) == 12
        assert result.plot("$x[3]$").axes[0].get_title().startswith("$x[3]$")
        plt.close("all")


def test_invalid_arguments_raise():
    with pytest.raises(jb.Error, match="improper"):
        jb.run_calibration(MODEL.replace(prior={"mu": dist.Flat()}), DATA, seed=0)
    with pytest.raises(jb.InputError, match="at least 50"):
        jb.run_calibration(MODEL, DATA, seed=0, replicates=10)


def test_weighted_observations_are_refused():
    model = MODEL.replace(likelihood={"y": lambda mu: dist.Weighted(dist.Normal(mu, 1), 3.0)})
    with pytest.raises(jb.InputError, match="y stands for several observations"):
        jb.run_calibration(model, DATA, seed=0)


def test_values_that_are_tied_up_to_rounding_or_nan_have_uniform_ranks():
    model = jb.Model(
        {"mu": dist.Normal(0, 1)},
        {"y": lambda mu: dist.Normal(mu, 1)},
        derived={"mean": lambda y: y.mean(), "root": lambda mu: mu**0.5},
    )
    result = jb.run_calibration(
        model, {"y": np.zeros(50)}, seed=0, replicates=128, method=jb.Gibbs()
    )
    assert min(map(np.min, result.p_value.values())) > 0.001
