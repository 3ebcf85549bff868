"""Every result survives pickling, and works afterwards."""

import pickle
import sys
import threading
import types
from pathlib import Path

import cloudpickle
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density
from tests.results.models import COUNT_DATA, COUNTS, HIERARCHY, simulate_indicators

LAMBDA_COUNTS = COUNTS.replace(likelihood={"x": lambda rate: dist.Poisson(rate)})


def round_trip(value, module=pickle):
    return pickle.loads(module.dumps(value))


def build_draws(model):
    return jb.Draws.from_target(build_log_density(model, COUNT_DATA), {"rate": np.ones((1, 4))})


RESULTS = {
    "mle": (jb.mle, lambda fit: [fit.stderr("sandwich"), fit.interval(method="profile")["wait"]]),
    "mode": (jb.posterior_mode, lambda fit: [fit.stderr(), fit.log_likelihood]),
    "laplace": (jb.laplace, lambda x: [x.log_evidence, x.sample(seed=0)["wait"]]),
    "quadrature": (jb.quadrature, lambda x: [x.log_evidence, x.mean["wait"]]),
    "conjugate": (jb.conjugate, lambda x: [x.log_evidence, x.sample(seed=0, draws=5)["wait"]]),
    "bootstrap": (
        lambda *inputs: jb.bootstrap(*inputs, seed=0, replicates=50),
        lambda x: [x.interval(method="studentized"), x.fit.stderr("expected")],
    ),
    "sampling distribution": (
        lambda *inputs: jb.sampling_distribution(*inputs, at={"rate": 4}, seed=0, replicates=50),
        lambda x: [x.coverage(), repr(x)],
    ),
}


@pytest.mark.parametrize("name", RESULTS)
def test_result_works_after_round_trip(name):
    compute, use = RESULTS[name]
    for model, module in [(COUNTS, pickle), (LAMBDA_COUNTS, cloudpickle)]:
        result = compute(model, COUNT_DATA)
        expected = use(result)  # This fills the caches, which hold compiled functions.
        np.testing.assert_equal(use(round_trip(result, module)), expected)


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_draws_keep_a_model_with_lambdas(module):
    draws = build_draws(LAMBDA_COUNTS)
    restored = round_trip(round_trip(draws, module), module)
    assert_array_equal(restored.predict(seed=0)["x"], draws.predict(seed=0)["x"])


def test_draws_open_when_the_model_cannot(monkeypatch, tmp_path):
    lock, module = threading.Lock(), types.ModuleType("temporary_models")
    locked = COUNTS.replace(likelihood={"x": lambda rate: lock and dist.Poisson(rate)})
    exec("def compute_wait(rate): return 1 / rate", vars(module))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        imported = COUNTS.replace(derived={"wait": module.compute_wait})
        payloads = [pickle.dumps(build_draws(model)) for model in (locked, imported)]
    for draws in map(pickle.loads, payloads):
        assert_array_equal(draws["rate"], 1)
        with pytest.raises(jb.Error, match="did not survive pickling"):
            draws.predict(seed=0)
        draws.save(tmp_path / "draws.nc")
        assert jb.load(tmp_path / "draws.nc", COUNTS).predict(seed=0)["x"].shape == (1, 4, 8)


def test_pickle_of_version_0_2_0_opens(tmp_path):
    path = Path(__file__).with_name("hierarchy_0.2.0.pickle")
    draws, saved = pickle.loads(path.read_bytes()), jb.load(path.with_suffix(".nc"))
    pd.testing.assert_frame_equal(draws.summary(), saved.summary())
    draws.save(tmp_path / "draws.nc")
    assert jb.load(tmp_path / "draws.nc", HIERARCHY).target.data["scale"] == 2


@pytest.mark.filterwarnings("ignore::jaxbayes.ConvergenceWarning")
def test_prior_comparison_works_after_round_trip():
    priors = {"default": {}, "firm": {"rate": dist.Gamma(20, 10)}}
    density = build_log_density(COUNTS, COUNT_DATA)
    comparison = round_trip(jb.compare_priors(density, priors=priors, seed=0, chains=1, draws=500))
    assert_allclose(comparison.table("rate")["mean"].astype(float), [34 / 9, 52 / 18], atol=0.2)
    assert len(comparison.plot("rate").lines) == 4
    plt.close("all")


def test_structural_model_and_fit_keep_their_types():
    frame = simulate_indicators()
    for builder in (jb.SEM("f =~ x1 + a*x2 + x3; b := 2*a"), jb.FactorAnalysis(2)):
        fit, model = builder.fit(frame), builder.model(frame)
        pd.testing.assert_frame_equal(round_trip(fit).summary("sandwich"), fit.summary("sandwich"))
        pd.testing.assert_frame_equal(round_trip(fit).scores(), fit.scores())
        assert type(round_trip(model)) is type(model)
