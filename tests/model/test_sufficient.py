"""A likelihood from sufficient statistics equals the plain sum, in value and in gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density
from jaxbayes.model.sufficient import attach_statistics

ROWS, GROUPS = 400, 12
SHAPES = {"a": (GROUPS,), "b": (GROUPS,), "c": (3,), "beta": (4,), "m": (GROUPS, 2)}
PRIOR = {name: dist.Flat(shape=shape) for name, shape in SHAPES.items()}
PRIOR["sigma"] = dist.HalfNormal(1)


def designs():
    """Data of one shape, from tame to degenerate."""
    rng = np.random.default_rng(0)
    tame = {"X": rng.normal(size=(ROWS, 4)), "x": rng.normal(size=ROWS), "y": rng.normal(size=ROWS)}
    tame |= {
        name: rng.integers(n, size=ROWS) for name, n in {"g": GROUPS, "h": GROUPS, "k": 3}.items()
    }
    yield tame
    yield tame | {"g": np.where(np.arange(ROWS) == 0, 11, tame["g"] % 5)}  # Empty and lone groups.
    yield tame | {"X": tame["X"][:, [0, 0, 1, 1]] * [1, 2, 0, 1], "x": 1.0 * tame["g"]}
    yield tame | {"X": tame["X"] * [1e-6, 1, 1e6, 1], "x": 1e9 + tame["x"], "y": 1e9 + tame["y"]}


def compare(mean, datasets, scale=lambda sigma: sigma):
    """For each data set, whether it was reduced. If so, nothing may have changed."""
    likelihood = {"y": lambda _mean, _scale: dist.Normal(_mean, _scale)}
    model = jb.Model(PRIOR, likelihood, {"_mean": mean, "_scale": scale})
    rng, outcomes, compiled = np.random.default_rng(1), [], None
    for data in datasets:
        target = build_log_density(model, data)
        arguments = attach_statistics(target)
        statistics = arguments.statistics
        outcomes.append(bool(statistics))
        if not statistics:
            continue

        def both(values, arguments, program=target.program):
            @jax.value_and_grad
            def total(at, arguments):
                return program.trace_constrained(at, arguments).compute_log_likelihood()

            return total(values, arguments.replace(statistics=None)), total(values, arguments)

        compiled = compiled or jax.jit(both, compiler_options={"xla_backend_optimization_level": 0})
        values = {name: rng.normal(size=shape) for name, shape in SHAPES.items()} | {"sigma": 0.7}
        plain, reduced = jax.device_get(compiled(values, arguments))
        for x, y in zip(jax.tree.leaves(plain), jax.tree.leaves(reduced), strict=True):
            np.testing.assert_allclose(y, x, rtol=1e-9, atol=1e-12 * abs(x).max())
    return outcomes


AFFINE = {
    "one mean": lambda c: c[0],
    "regression with an offset": lambda c, beta, X, x: c[0] + X @ beta + x,
    "nonlinear coefficients": lambda c, x: jnp.exp(c[0]) * c[1] - x / 3 * c[0] ** 2,
    "intercepts": lambda a, beta, g, X: a[g] + X @ beta,
    "slopes": lambda a, b, g, x: a[g] + b[g] * x,
    "a matrix of effects": lambda m, g, X: jnp.sum(m[g] * X[:, :2], 1),
    "crossed with a small factor": lambda a, c, g, k: a[g] + c[k],
    "switched by the data": lambda a, c, g, k, x: jnp.where(k > 0, a[g], c[0] * x),
    "autoregression": lambda c, y: c[0] + c[1] * jnp.roll(y, 1),
    "data alone": lambda x: 2 * x,
}


@pytest.mark.parametrize("case", AFFINE)
def test_affine_means_are_reduced_exactly(case):
    assert all(compare(AFFINE[case], designs()))


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, g, h: a[g] - a[h],
        lambda a, b, g, h: a[g] + b[h],
        lambda a, g, h: a[g] + jnp.where(jnp.arange(ROWS) < 5, 1e-6 * a[h], 0),
        lambda a, g, h: a[g] + jnp.cumsum(a[g] - a[h]),
    ],
)
def test_rows_that_draw_on_several_groups_are_left_alone(mean):
    tame = next(designs())
    assert compare(mean, [tame, tame | {"h": tame["g"]}]) == [False, True]


@pytest.mark.parametrize(
    "mean",
    [
        lambda c, x: jnp.maximum(c[0] * x, -1e6),
        lambda c, x: jnp.where(x > c[1] + 100, 0, c[0] * x),
        lambda c, x: (c[0] * x) * (1 + 1e-12 * c[1] * x),
        lambda c, x: x / (1e9 + c[0] * x),
        lambda c, x: (c[0] * x).astype(int),
        lambda c, x: jax.lax.stop_gradient(c[0] * x),
        lambda a, c, x: a[jnp.clip(c[0] * x, 0, 1).astype(int)],
        lambda c, x: c[0] * jnp.log(x),  # NaN in the design.
    ],
)
def test_means_that_only_look_affine_are_left_alone(mean):
    assert compare(mean, [next(designs())]) == [False]


def test_a_scale_for_each_row_is_left_alone():
    assert compare(AFFINE["one mean"], [next(designs())], lambda x: 1 + x**2) == [False]


def test_observations_with_two_axes():
    rng = np.random.default_rng(2)
    data = {"y": rng.normal(size=(GROUPS, 30)), "t": np.arange(30.0)}
    assert compare(lambda a, b, t: a[:, None] + b[:, None] * t, [data]) == [True]
    assert compare(lambda a: a, [{"y": data["y"].T}]) == [True]


def test_fewer_rows_than_columns():
    data = {"y": np.ones(64), "X": np.random.default_rng(3).normal(size=(64, 4, 18))}

    def mean(a, c, beta, X):
        return jnp.einsum("nij,ij->n", X, jnp.outer(beta, jnp.concatenate([a, c, c])))

    assert compare(mean, [data]) == [False]


def test_a_close_fit_to_timestamps_keeps_its_digits():
    rng = np.random.default_rng(4)
    x = 1e9 + rng.integers(1000, size=ROWS)
    y = x + rng.integers(-4, 5, size=ROWS) / 4
    model = jb.Model(PRIOR, {"y": lambda c, x, sigma: dist.Normal(c[0] + c[1] * x, sigma)})
    target = build_log_density(model, {"x": x, "y": y})
    program, arguments = target.program, attach_statistics(target)
    values = {name: np.zeros(shape) for name, shape in SHAPES.items()}
    values |= {"c": np.array([0.0, 1.0, 0.0]), "sigma": 1.0}
    actual = jax.jit(lambda at: program.trace_constrained(at, arguments).compute_log_likelihood())(
        values
    )
    assert arguments.statistics
    assert actual == pytest.approx(-np.sum((y - x) ** 2 + np.log(2 * np.pi)) / 2, abs=1e-4)
