import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxbayes as jb
from jaxbayes import distributions as dist

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(60), RNG.normal(size=60)])
Y = RNG.poisson(np.exp(X @ [0.5, 0.7]))
NEW_X = np.array([[1.0, -1], [1, 0], [1, 3]])
COUNTS = jb.Model(
    {"beta": dist.Flat(shape=2)},
    {"y": lambda _eta: dist.Poisson(jnp.exp(_eta))},
    derived={"_eta": lambda beta, X: X @ beta},
)


@pytest.fixture(scope="module")
def fit():
    return jb.mle(COUNTS, {"X": X, "y": Y})


def test_means_and_errors_match_the_poisson_regression_formulas(fit):
    beta = fit.estimate["beta"]
    rates, means = np.exp(X @ beta), np.exp(NEW_X @ beta)
    covariance = np.linalg.inv(X.T * rates @ X)
    sandwich = covariance @ (X.T * (Y - rates) ** 2 @ X) @ covariance
    prediction = fit.predict({"X": NEW_X}, include_derived="_eta")
    assert_allclose(prediction.estimate["y"], means)
    for kind, matrix in [("sandwich", sandwich), (None, covariance)]:
        stderr = np.sqrt(np.diag(NEW_X @ matrix @ NEW_X.T))
        assert_allclose(prediction.stderr(kind)["_eta"], stderr, 1e-6)
        assert_allclose(prediction.stderr(kind)["y"], means * stderr, 1e-6)
    assert_allclose(prediction.interval(0.9)["y"].high, means * (1 + 1.6448536 * stderr), 1e-6)
    assert prediction.summary().index.tolist()[:3] == ["y[0]", "y[1]", "y[2]"]
    assert_allclose(fit.predict().estimate["y"], rates)


def test_loaded_fit_predicts_only_with_its_model(fit, tmp_path):
    fit.save(path := tmp_path / "fit")
    expected = fit.predict({"X": NEW_X}).stderr()["y"]
    assert_allclose(jb.load(path, COUNTS).predict({"X": NEW_X}).stderr()["y"], expected)
    with pytest.raises(jb.Error, match="needs the model"):
        jb.load(path).predict()


def test_new_group_has_no_fixed_effect():
    model = jb.Model(
        {"a": dist.Normal(5, 1)}, {"y": lambda a, g: dist.Normal(a[g], 1)}, {}, {"a": "g"}, "g"
    )
    frame, new_frame = pd.DataFrame({"g": ["u", "v"], "y": [1, 3]}), pd.DataFrame({"g": ["v", "w"]})
    with pytest.raises(jb.InputError, match="'a' has no estimate for the new"):
        jb.mle(model, frame).predict(new_frame, new_groups=True)
    prediction = jb.posterior_mode(model, frame).predict(new_frame, new_groups=True)
    assert_allclose(prediction.estimate["y"], [4, 5], 1e-6)


def test_random_intercepts_match_the_best_linear_unbiased_predictor():
    model = jb.Model(
        {"mu": dist.Flat(), "z": dist.Normal(0, 1)},
        {"y": lambda mu, z, g: dist.Normal(mu + 2 * z[g], 1)},
        dims={"z": "g"},
        groups="g",
    )
    fit = jb.mle(model, {"g": list("aabbcc"), "y": [0.0, 1, 3, 5, 9, 6]}, marginalize=["z"])
    prediction = fit.predict({"g": ["c", "new"]}, new_groups=True)
    reliability, mean_variance = 4 / 4.5, 4.5 / 3
    assert_allclose(prediction.estimate["y"], [4 + reliability * 3.5, 4], 1e-6)
    known_variance = reliability / 2 + (1 - reliability) ** 2 * mean_variance
    assert_allclose(prediction.stderr()["y"] ** 2, [known_variance, mean_variance], 1e-6)


def test_masked_row_has_a_mean_only_if_its_value_is_missing():
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu, k: dist.Masked(dist.Normal(mu, 1), k)})
    prediction = jb.mle(model, {"y": [3, 0, np.nan], "k": [1, 0, 0]}).predict()
    assert_allclose(prediction.estimate["y"], [3, np.nan, 3], 1e-6)
    assert_allclose(prediction.stderr()["y"], [1, np.nan, 1], 1e-6)
