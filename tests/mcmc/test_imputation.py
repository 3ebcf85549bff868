"""Missing values as parameters, against the closed forms of normal and discrete models."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist

NAN = np.nan
LINE = jb.Model(
    prior={"a": dist.Normal(0, 1)},
    likelihood={"x": dist.Normal(1, 2), "y": lambda a, x: dist.Normal(a + x, 1)},
    impute=["x", "y"],
)
FRAME = pd.DataFrame({"x": pd.array([0.5, None, 2, 1], "Float64"), "y": [1.0, 4.0, NAN, 0.0]})


def exact():
    """The mean and sd of a, x[1] and y[2], by conditioning their joint normal distribution."""
    design = np.array([[1, 0, 0], [0, 0.5, 0], [1, 0, 0], [1, 1, 0], [1, 0, -1], [1, 0, 0]])
    cov = np.linalg.inv(design.T @ design)
    return cov @ design.T @ [0, 0.5, 0.5, 4, -2, -1], np.diag(cov) ** 0.5


@pytest.mark.parametrize("method", [None, jb.Gibbs()])
def test_missing_covariate_and_response(method, assert_moments):
    draws = jb.sample(LINE, FRAME, seed=0, method=method)
    assert_moments(np.dstack([draws["a"], draws["x_missing"], draws["y_missing"]]), *exact())
    assert draws.coords["x_position"].tolist() == [1]


def test_imputed_values_keep_their_row_indices(tmp_path, assert_moments):
    draws = jb.conjugate(LINE, FRAME).sample(seed=0)
    assert draws.summary().index.tolist() == ["a", "x_missing[1]", "y_missing[2]"]
    draws.save(tmp_path / "draws.nc")
    (a, x, _), _ = exact()
    assert_moments(jb.load(tmp_path / "draws.nc", LINE).predict(seed=0)["y"][..., 1], a + x)
    assert_moments(
        draws.predict({"x": [0.0, NAN, 0.0, 3.0]}, seed=0)["y"], a + np.array([0, 1, 0, 3])
    )


def test_only_declared_missing_values_are_imputed():
    assert list(jb.conjugate(LINE, FRAME.dropna()).posterior) == ["a"]
    with pytest.raises(jb.InputError, match=r"y\[2\] is missing.*impute='y'"):
        jb.conjugate(LINE.replace(impute="x"), FRAME)
    with pytest.raises(jb.InputError, match="give it a distribution"):
        LINE.replace(impute="z")


def test_missing_category_that_serves_as_an_index(assert_moments):
    model = jb.Model(
        prior={},
        likelihood={"g": dist.Categorical([0.5, 0.3, 0.2]), "y": lambda g, m: dist.Normal(m[g], 1)},
        impute="g",
    )
    data = {"g": [NAN, 2, NAN], "y": np.array([0.2, 0.0, 1.9]), "m": np.array([0.0, 1.0, 2.0])}
    assert jb.Gibbs().plan(model, data)["g_missing"].update == "enumeration, in parallel"
    log_p = np.log([0.5, 0.3, 0.2]) + stats.norm.logpdf(data["y"][::2, None], data["m"])
    assert_moments(
        jb.sample(model, data, seed=0)["g_missing"], special.softmax(log_p, 1) @ [0, 1, 2]
    )


def test_missing_values_in_autoregression_and_matrix_rows():
    model = jb.Model(
        prior={},
        likelihood={
            "y": lambda y: dist.Normal(0.5 * jnp.append(0, y[:-1]), 1),
            "X": dist.MultivariateNormal(np.zeros(2), [[1, 0.6], [0.6, 1]]),
        },
        impute=["y", "X"],
    )
    posterior = jb.conjugate(
        model, {"y": [1, NAN, 3, 0], "X": [[1, NAN], [0, 0], [NAN, 2]]}
    ).posterior
    assert_allclose(posterior["y_missing"].parameters["loc"], [0.5 * (1 + 3) / 1.25])
    assert_allclose(posterior["X_missing"].mean(), [0.6, 1.2])
    assert_allclose(posterior["X_missing"].variance(), [0.64, 0.64])
