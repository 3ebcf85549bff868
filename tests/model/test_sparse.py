"""A scipy.sparse matrix gives the results of its dense form, and stays sparse."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, stats

import jaxbayes as jb
from jaxbayes import distributions as dist

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 4)) * (RNG.random((80, 4)) < 0.4)
BETA = np.array([1.0, -2.0, 0.5, 0.0])
Y = RNG.normal(X @ BETA)
DATA = {"X": sparse.csr_array(X), "y": Y}
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(4))
MEAN = COVARIANCE @ X.T @ Y


def build_model(compute_mean=lambda X, beta: X @ beta):
    return jb.Model(
        {"beta": dist.Normal(0, 1).expand(4)},
        {"y": lambda X, beta: dist.Normal(compute_mean(X, beta), 1)},
        dims={"X": ("row", "term"), "beta": "term"},
    )


def split_into_duplicates(dense):
    matrix = sparse.coo_array(dense / 2)
    return sparse.coo_array((np.tile(matrix.data, 2), np.tile(matrix.coords, 2)), dense.shape)


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csc_matrix,
        sparse.lil_array,
        sparse.dok_array,
        sparse.bsr_array,
        split_into_duplicates,
    ],
)
def test_every_format_gives_the_dense_density_and_gradient(convert):
    density = jb.build_log_density(build_model(), {"X": convert(X), "y": Y})
    value, gradient = jax.value_and_grad(density)(BETA)
    expected = stats.norm.logpdf(Y, X @ BETA).sum() + stats.norm.logpdf(BETA).sum()
    assert value == pytest.approx(expected)
    np.testing.assert_allclose(gradient, X.T @ (Y - X @ BETA) - BETA)


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda X, beta: beta @ X.T,
        lambda X, beta: X.dot(beta) * X.shape[0] / len(X),
        lambda X, beta: (X @ jnp.diag(beta)).sum(1),
        lambda X, beta: (np.eye(4) @ X.T).T @ beta,
        lambda X, beta: X.toarray() @ beta,
    ],
)
def test_each_form_of_product_equals_the_dense_one(compute_mean):
    value = jb.log_likelihood(build_model(compute_mean), DATA, at={"beta": BETA})
    assert value == pytest.approx(stats.norm.logpdf(Y, X @ BETA).sum())


def test_density_takes_a_sparse_matrix():
    model = jb.Density(lambda b, data: -jnp.sum((data["X"] @ b - data["y"]) ** 2), np.zeros(4))
    density = jb.build_log_density(model, DATA)
    assert density(BETA) == pytest.approx(-np.sum((X @ BETA - Y) ** 2))


def test_no_intermediate_value_is_dense():
    size = 2000
    model = jb.Model(
        {"beta": dist.Normal(0, 1).expand(size)}, {"y": lambda X, beta: dist.Normal(X @ beta, 1)}
    )
    density = jb.build_log_density(model, {"X": sparse.eye_array(size), "y": np.ones(size)})
    compiled = jax.jit(jax.grad(lambda x, f: f(x))).lower(np.zeros(size), density).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 200 * size


def test_fits_match_their_closed_forms():
    fit = jb.mle(build_model(), DATA)
    np.testing.assert_allclose(fit.estimate["beta"], np.linalg.lstsq(X, Y)[0], atol=1e-7)
    expected = np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    np.testing.assert_allclose(fit.stderr()["beta"], expected, rtol=1e-6)
    np.testing.assert_allclose(jb.conjugate(build_model(), DATA).posterior["beta"].mean(), MEAN)


def test_draws_are_right_and_predict_after_saving_and_pickling(tmp_path):
    model = build_model()
    draws = jb.sample(model, DATA, seed=0, checkpoint=tmp_path / "run")
    error = np.sqrt(np.diag(COVARIANCE) / 1000)
    assert np.all(abs(draws["beta"].mean((0, 1)) - MEAN) < 4 * error)
    draws.save(tmp_path / "draws.nc")
    copies = [jb.load(tmp_path / name, model) for name in ("draws.nc", "run")]
    expected = draws.predict({"X": X[:5]}, seed=0)["y"]
    for copy in [*copies, pickle.loads(cloudpickle.dumps(draws))]:
        np.testing.assert_allclose(copy.predict({"X": DATA["X"][:5]}, seed=0)["y"], expected)


@pytest.mark.parametrize(
    ("matrix", "compute_mean", "message"),
    [
        (np.where(np.eye(80, 4, -3), np.nan, X), None, r"X\[3, 0\] is missing"),
        (X[:, :3], None, r"'y' failed.*\(80, 3\)"),
        (X, lambda X, beta: jnp.dot(X, beta), "'y' failed.*SparseMatrix"),
    ],
)
def test_invalid_matrix_or_operation_is_named(matrix, compute_mean, message):
    model = build_model(compute_mean) if compute_mean else build_model()
    with pytest.raises(jb.InputError, match=message):
        jb.build_log_density(model, {"X": sparse.csr_array(matrix), "y": Y})
