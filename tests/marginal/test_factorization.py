"""The sparse factorization and the dependency analysis, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.marginal.cholesky import factorize_sparse
from jaxbayes.marginal.elimination import plan_elimination
from jaxbayes.marginal.graph import build_adjacency
from jaxbayes.marginal.hessian import compute_hessian


def generate_pattern(kind, rng):
    """The effects of each term."""
    index = np.arange(299)
    match kind:
        case "band":
            return np.stack([index, index + 1], 1)
        case "nested":
            return np.stack([index[:240], 240 + index[:240] // 5, 290 + index[:240] // 40], 1)
        case "crossed":
            return np.stack([rng.integers(0, 270, 4000), rng.integers(270, 300, 4000)], 1)
    return np.stack([index[:280], index[:280] + 1, index[:280] + 20], 1)


def plan_pattern(pattern, size):
    adjacency = build_adjacency(pattern.astype(np.int32), size)
    lower = sparse.tril(adjacency).tocoo()
    rows, columns = (np.concatenate([np.arange(size), x]) for x in lower.coords)
    return plan_elimination(adjacency, rows, columns, np.zeros(size, int)), rows, columns


@pytest.mark.parametrize("kind", ["band", "nested", "crossed", "lattice"])
def test_factorization_matches_dense_algebra(kind):
    rng, size = np.random.default_rng(0), 300
    pattern, matrix = generate_pattern(kind, rng), np.eye(size)
    for effects in pattern:
        row = rng.normal(size=len(effects))
        matrix[np.ix_(effects, effects)] += np.outer(row, row)
    plan, rows, columns = plan_pattern(pattern, size)

    @jax.jit
    def run(plan, entries):
        factor, identity = factorize_sparse(plan, entries), jnp.eye(size)
        return (
            factor.compute_log_determinant(plan),
            factor.differentiate_log_determinant(plan),
            factor.solve(plan, identity),
            factor.scale_noise(plan, identity),
        )

    log_determinant, slopes, inverse, root = map(np.asarray, run(plan, matrix[rows, columns]))
    expected = np.linalg.inv(matrix)
    assert log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(inverse, expected, atol=1e-12)
    np.testing.assert_allclose(root @ root.T, expected, atol=1e-12)
    doubled = np.where(rows == columns, 1, 2) * expected[rows, columns]
    np.testing.assert_allclose(slopes, doubled, atol=1e-12)


def test_only_crossed_factors_have_a_dense_core():
    index = np.arange(20_000)
    band = plan_pattern(np.stack([index[:-1], index[1:]], 1), 20_000)[0]
    nested = plan_pattern(np.stack([index, 20_000 + index // 10], 1), 22_000)[0]
    crossed = plan_pattern(np.stack([index // 10, 2000 + index % 47], 1), 2047)[0]
    assert len(band.core) == len(nested.core) == 0
    assert band.updates.size < 4 * 6 * 20_000
    assert crossed.core.tolist() == list(range(2000, 2047))


# Each maps effects of shape (20, 2) and 40 indices below 20 to 40 values. True if it is sparse.
PREDICTORS = {
    "product": (lambda z, g: (jnp.tanh(z @ np.array([[1, 2.0], [0, 1]]))[g] ** 2).sum(-1), True),
    "slices": (lambda z, g: z[g, 0] * z[::-1].T[1][g] + jnp.roll(z, 1, 0).ravel(), True),
    "joined": (lambda z, g: jnp.concatenate([z[:, 0], jnp.pad(z[1:, 1], (1, 0))]) * z[g, 1], True),
    "branch": (lambda z, g: jnp.where(z[g, 0] > 0, z[g, 1], z[19 - g, 1] ** 2), True),
    "segments": (lambda z, g: jax.ops.segment_sum(z, g[:20], 20)[g].prod(-1), True),
    "batched": (lambda z, g: jax.vmap(lambda row, k: row[k] * row[0])(z[g], g % 2), True),
    "updated": (lambda z, g: z.at[3].set(z[5]).cumsum(1).ravel(), True),
    "centered": (lambda z, g: (z - z.mean())[g, 0], False),
    "sorted": (lambda z, g: jnp.sort(z.ravel()), False),
    "lookup": (lambda z, g: z[(5 * abs(z[g, 0])).astype(int) % 20, 1], False),
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_sparse_hessian_matches_autodiff(name):
    (predict, is_sparse), rng = PREDICTORS[name], np.random.default_rng(0)
    model = jb.Model(
        prior={"z": dist.Normal(0, 1).expand((20, 2))},
        likelihood={"y": lambda z, g: dist.Normal(predict(z, g), 1)},
    )
    joint = jb.build_log_density(model, {"y": rng.normal(size=40), "g": rng.integers(0, 20, 40)})
    marginal, point = jb.marginalize_parameters(joint, "z", node_count=1), rng.normal(size=40)

    @jax.jit
    def run(point):
        rule, context = marginal.entries.bind_context({}, marginal.arguments)
        hessian = compute_hessian(marginal.integrand, rule.structure, context, point)
        return hessian, -jax.hessian(joint)(point)

    (hessian, expected), structure = run(point), marginal.rule.structure
    assert is_sparse == (not structure.dense_names)
    actual = np.zeros((40, 40))
    actual[structure.rows, structure.columns] = hessian.entries
    actual = actual if is_sparse else hessian.border
    np.testing.assert_allclose(np.tril(actual), np.tril(expected), atol=1e-10)
