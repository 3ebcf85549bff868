"""The labels, diagnostics and files of the draws of a batch."""

import pickle

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model.batch import build_batch
from jaxbayes.results.batch_draws import build_batch_draws
from tests.results.synthetic_draws import simulate_autoregression

MODEL = jb.Model(
    {"mu": dist.Normal(0, 1), "unused": dist.Normal(0, 1).expand(3)},
    {"y": lambda mu, site: dist.Normal(mu[site], 1)},
    dims={"mu": "site", "y": "row"},
    groups="site",
)


def build_draws(y, modify=lambda variables, diverging: None):
    batch, rng = (
        build_batch(MODEL, {"y": y, "site": ["n", "s"]}, None, "y"),
        np.random.default_rng(0),
    )
    variables = {"mu": rng.normal(size=(4, 400, len(y), 2))}
    variables["unused"] = rng.normal(size=(4, 400, len(y), 3))
    modify(variables, diverging := np.zeros((4, 400, len(y)), bool))
    return build_batch_draws(batch, variables, {"diverging": diverging}, {"seed": 0}, batch.errors)


def test_each_fault_is_assigned_to_its_data_set():
    def add_faults(variables, diverging):
        diverging[1, 7, 3] = True
        variables["mu"][2, :, 100, 1] += 1
        variables["unused"][:, :, 270, 2] = simulate_autoregression(
            np.random.default_rng(1), 0.9, (4, 400)
        )
        variables["unused"][0, 5, 271, 0] = np.inf
        variables["mu"][3, :, 299, 0] = 0.1

    with pytest.warns(jb.ConvergenceWarning, match="data sets 3, 100, 270, 271, 299") as records:
        draws = build_draws(np.zeros((300, 2)), add_faults)
    assert len(records) == 1 and draws.counts == {"converged": 295, "not converged": 5}
    expected = {
        3: "diverged",
        100: "R-hat is high for mu[s]",
        270: "ESS",
        271: "finite",
        299: "stuck",
    }
    for index, words in expected.items():
        assert words in draws.message[index]


def test_data_sets_keep_their_labels_and_data(tmp_path):
    y = np.array([[np.nan, 0], [1, 2], [3, 4]])
    with pytest.warns(jb.ConvergenceWarning, match="invalid data: data set 0"):
        draws = build_draws(y)
    tree = draws.to_arviz()
    assert tree["posterior"]["mu"].dims == ("chain", "draw", "batch", "site")
    assert tree["sample_stats"]["diverging"].dims == ("chain", "draw", "batch")
    assert tree["observed_data"]["y"].dims == ("batch", "row")
    assert "mu[2, s]" in az.summary(tree).index
    with pytest.raises(jb.Error, match=r"draws\[k\]"):
        draws.predict(seed=0)
    with pytest.raises(jb.InputError, match="Data set 0 has no draws"):
        draws[0]

    draws.save(path := tmp_path / "draws.nc")
    with pytest.warns(jb.ConvergenceWarning, match="invalid data: data set 0"):
        assert_array_equal(jb.load(path).status, ["invalid data", "converged", "converged"])
        loaded = jb.load(path, MODEL)
    for each in (draws, loaded, pickle.loads(pickle.dumps(draws))):
        actual = each[-1].to_arviz(log_likelihood=True)["log_likelihood"]["y"]
        assert actual.dims == ("chain", "draw", "row")
        assert_allclose(actual, stats.norm.logpdf(y[2], draws["mu"][:, :, 2]))
    with pytest.raises(jb.InputError, match="does not match"):
        jb.load(path, MODEL.replace(prior={"mu": dist.Normal(0, 2)}))
