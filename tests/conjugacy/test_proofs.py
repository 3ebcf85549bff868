"""A proved conditional must be proportional to the joint density, and a false one not be proved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.conjugacy import (
    NotConjugateError,
    find_independent_blocks,
    get_factor_graph,
    prove_conjugacy,
)
from jaxbayes.model import build_log_density

RNG = np.random.default_rng(1)
DATA = {
    "real": RNG.normal(size=6),
    "size": RNG.uniform(0.5, 2, 6),
    "count": np.array([0, 2, 1, 0, 2, 2]),
    "pairs": RNG.normal(size=(6, 2)),
    "g": np.array([0, 2, 2, 0, 1, 2]),
    "h": np.array([1, 0, 2, 2, 1, 0]),
    "t": RNG.uniform(0.5, 2, 6),
    "X": RNG.normal(size=(6, 3)),
    "m": np.array([1, 0, 1, 1, 0, 1], bool),
}
C = np.array([[2.0, 0.5], [0.5, 1.0]])
NORMAL, GAMMA, BETA = dist.Normal(1, 2), dist.Gamma(3, 2), dist.Beta(2, 3)
NORMALS, ROWS = NORMAL.expand(3), dist.MultivariateNormal(np.ones(2), C).expand(3)
MVN, COV = dist.MultivariateNormal, dist.InverseWishart(4, C)


def build_target(prior, observed, distribution):
    return build_log_density(jb.Model({"x": prior}, {observed: distribution}), DATA)


CONJUGATE = [
    ("normal", NORMAL, "real", lambda x, t: dist.Normal(3 - x * t / 2, t)),
    ("normal", NORMALS, "size", lambda x, g, m: dist.Masked(dist.LogNormal(x[g], 2), m)),
    ("normal", NORMAL, "pairs", lambda x: MVN(jnp.array([x, 2 * x]), chol=np.linalg.cholesky(C))),
    ("multivariate normal", NORMALS, "real", lambda x, g, h: dist.Normal(x[g] - x[h], 1)),
    ("multivariate normal", NORMALS, "real", lambda x, X, t: dist.Normal(X @ x.cumsum(), t)),
    ("multivariate normal", ROWS, "real", lambda x, g, t: dist.Normal(x[g, 0] + x[g, 1] * t, 1)),
    ("multivariate normal", ROWS, "pairs", lambda x, g: MVN(x[g], precision=C)),
    ("gamma", GAMMA.expand(3), "count", lambda x, g, t: dist.Poisson(log_rate=jnp.log(x)[g] + t)),
    ("gamma", GAMMA.expand(2), "size", lambda x, m, t: dist.Gamma(t, jnp.where(m, x[0], x[1] / t))),
    ("gamma", dist.ChiSquared(3), "real", lambda x, m: dist.Laplace(1, jnp.where(m, 1 / x, 2))),
    ("gamma", dist.Exponential(2), "size", lambda x, t: dist.InverseGamma(2, x * t)),
    ("gamma", GAMMA, "pairs", lambda x, m: dist.Masked(MVN(0, precision=x * C), m)),
    ("inverse gamma", dist.InverseGamma(3, 2), "size", lambda x: dist.HalfNormal(2 * x**0.5)),
    ("inverse gamma", dist.InverseGamma(3, 2), "size", lambda x, t: dist.Exponential(t / x)),
    ("gamma in x^-2", dist.Flat(supports.positive), "pairs", lambda x: MVN(0, x * x * C)),
    ("gamma in x^2", dist.HalfNormal(2), "count", lambda x: dist.Poisson(x**2)),
    ("beta", BETA.expand(3), "count", lambda x, g: dist.Geometric(x[g])),
    ("beta", BETA, "count", lambda x, m: dist.Binomial(3, jnp.where(m, x, 1 - x))),
    ("beta", BETA, "m", lambda x: dist.Categorical(jnp.stack([1 - x, x]))),
    ("Dirichlet", dist.Dirichlet(np.ones((3, 3))), "count", lambda x, g: dist.Categorical(x[g])),
    ("Wishart", dist.Wishart(4, C).expand(3), "pairs", lambda x, g: MVN(1, precision=3 * x[g])),
    ("inverse Wishart", COV, "pairs", lambda x, m: dist.Masked(MVN(1, x / 3), m)),
]  # fmt: skip


@pytest.mark.parametrize(("family", "prior", "observed", "distribution"), CONJUGATE)
def test_proved_conditional_is_proportional_to_joint_density(family, prior, observed, distribution):
    target = build_target(prior, observed, distribution)
    conditional = prove_conjugacy(get_factor_graph(target.program, target.arguments), "x")
    assert conditional.family == family
    power = getattr(conditional, "power", 1)

    def gap(data, draw):
        values = conditional.unpack_values(draw)
        log_jacobian = (power - 1) * jnp.log(values["x"]) if abs(power) != 1 else 0
        log_q = conditional.compute_distribution({}, data).log_prob(draw).sum() + log_jacobian
        return target.program.trace_constrained(values, data).compute_log_density() - log_q

    # A change of variable gives points all over the support, with no sampler to compile.
    shape = jax.eval_shape(
        lambda data: conditional.compute_distribution({}, data).mean(), target.arguments
    ).shape
    free = RNG.normal(size=(4, *prior.support.free_shape(shape)))
    gaps = jax.jit(jax.vmap(lambda u, data: gap(data, prior.support.constrain(u)[0]), (0, None)))
    actual = gaps(free, target.arguments)
    assert np.isfinite(actual).all()
    assert_allclose(actual, actual[0], atol=1e-9)


NOT_CONJUGATE = [
    (NORMAL, "real", lambda x: dist.Normal(jnp.clip(x, -1e9, 1e9), 1)),
    (NORMAL, "real", lambda x: dist.Normal(jnp.where(x > 1e9, 0, x), 1)),
    (NORMAL, "real", lambda x: dist.Normal(x + jax.lax.stop_gradient(x), 1)),
    (NORMAL, "real", lambda x: dist.Normal(x.astype(int), 1)),
    (NORMAL, "real", lambda x: dist.Normal(x, jnp.exp(x))),
    (NORMAL, "real", lambda x: dist.StudentT(1e9, x, 1)),
    (NORMAL, "size", lambda x: dist.Truncated(dist.Normal(x, 1), low=0)),
    (NORMAL, "real", lambda x, m: dist.Censored(dist.Normal(x, 1), is_right=m)),
    (NORMAL, "real", lambda x, t: dist.Masked(dist.Normal(x, 1), t > x)),
    (NORMAL, "real", lambda x: dist.Custom(lambda y: -((y - x) ** 2))),
    (NORMALS, "real", lambda x, g, h: dist.Normal(x[g] * x[h], 1)),
    (dist.Truncated(NORMAL, low=0), "real", lambda x: dist.Normal(x, 1)),
    (dist.Ordered(NORMALS), "real", lambda x, g: dist.Normal(x[g], 1)),
    (GAMMA, "count", lambda x: dist.Poisson(x + 1e-9)),
    (GAMMA, "count", lambda x, m: dist.Poisson(jnp.where(m, x, x**2))),
    (GAMMA, "count", lambda x, m: dist.Poisson(jnp.where(m, x, 2) * jnp.where(m, 2, x) * x)),
    (GAMMA, "count", lambda x, t: dist.Poisson(x**t)),
    (GAMMA, "size", lambda x: dist.Gamma(x, x)),
    (GAMMA, "pairs", lambda x: MVN(0, precision=jnp.where(np.eye(2, dtype=bool), x, 0.1))),
    (GAMMA.expand(2), "pairs", lambda x: MVN(0, precision=x[:, None] * C)),
    (GAMMA.expand(3), "count", lambda x, g, h: dist.Poisson(x[g] * x[h])),
    (GAMMA.expand(3), "count", lambda x: dist.Poisson(x.sum())),
    (BETA, "m", lambda x: dist.Bernoulli(x / 2)),
    (BETA, "m", lambda x: dist.Bernoulli(logits=x)),
    (dist.Uniform(0, 0.5), "m", lambda x: dist.Bernoulli(x)),
    (dist.Dirichlet(np.ones(3)), "count", lambda x: dist.Categorical(x / 2 + 1 / 6)),
    (dist.Wishart(4, C), "pairs", lambda x: MVN(0, x)),
    (dist.Wishart(4, C), "pairs", lambda x: MVN(0, precision=x * C)),
    (dist.Wishart(4, C), "pairs", lambda x: MVN(0, precision=x + C)),
    (dist.Wishart(4, C), "real", lambda x: dist.Normal(0, x[0, 0] ** -0.5)),
]


@pytest.mark.parametrize(("prior", "observed", "distribution"), NOT_CONJUGATE)
def test_nearly_conjugate_model_raises_error(prior, observed, distribution):
    model = jb.Model({"x": prior}, {observed: distribution})
    with pytest.raises(jb.Error, match="No closed form") as error_info:
        jb.conjugate(model, DATA)
    assert isinstance(error_info.value.__context__, NotConjugateError)


SIX, MATRIX = NORMAL.expand(6), NORMAL.expand((3, 2))
INDEPENDENCE = [
    (3, NORMALS, lambda x, g, t: jnp.sin(x[g]) * t + x[g] ** 2),
    (3, NORMALS, lambda x, g, h: x[g][h]),
    (6, SIX, lambda x, g, t: jnp.take_along_axis(jnp.outer(x, t), g[:, None], 1)[:, 0]),
    (3, MATRIX, lambda x, g, t: x[g, 0] * x[g, 1] + t),
    (3, MATRIX, lambda x, g, X: jnp.einsum("nk,nk->n", x[g], X[:, :2])),
    (3, MATRIX, lambda x, g: (x @ C)[g].sum(-1)),
    (2, MATRIX, lambda x: jnp.stack([x.T.sum(1)] * 3).T.sum(1)[np.array([0, 1, 1, 0, 0, 1])]),
    (6, MATRIX, lambda x, g, m: x[g, m.astype(int)]),
    (1, NORMALS, lambda x, g, h: x[g] + x[h]),
    (1, NORMALS, lambda x, g: x[g] + x[2 - g]),
    (1, NORMALS, lambda x, g: x[g] - x.mean()),
    (1, NORMALS, lambda x, g: jnp.sort(x)[g]),
    (1, NORMALS, lambda x, g: (x + x[::-1])[g]),
    (1, NORMALS, lambda x, g: x[(x[g] > 0).astype(int)]),
    (1, NORMALS, lambda x, g: jnp.outer(x, x).sum(0)[g]),
    (1, SIX, lambda x: x + jnp.roll(x, 1)),
    (1, SIX, lambda x: x + jnp.pad(x, (1, 0))[:-1]),
    (1, SIX, lambda x: jax.lax.scan(lambda c, e: (c + e, c), 0.0, x)[1]),
]  # fmt: skip


@pytest.mark.parametrize(("rows", "prior", "mean"), INDEPENDENCE)
def test_each_independent_row_has_its_own_density_terms(rows, prior, mean):
    model = jb.Model({"x": prior}, {"real": lambda _mean: dist.Logistic(_mean, 1)}, {"_mean": mean})
    target = build_log_density(model, DATA)
    graph = get_factor_graph(target.program, target.arguments)
    partition = find_independent_blocks(graph, "x")
    assert partition.row_count == rows
    before, after = RNG.normal(size=(2, rows, partition.column_count))

    @jax.jit
    def changes(data):
        def joint(x):
            return target.program.trace_constrained(
                {"x": partition.from_rows(x)}, data
            ).compute_log_density()

        one_by_one = jnp.where(np.eye(rows, dtype=bool)[..., None], after, before)
        compute_row_densities = partition.build_log_density(
            graph, {"x": partition.from_rows(before)}, data
        )
        return compute_row_densities(after) - compute_row_densities(before), jax.vmap(joint)(
            one_by_one
        ) - joint(before)

    assert_allclose(*changes(target.arguments), atol=1e-10)


@pytest.mark.parametrize(
    "rate",
    [
        lambda x, t: jnp.where(np.arange(6) < x, t, 2.0),
        lambda x, t: t[(np.arange(6) >= x).astype(int)] + (np.arange(6) == x),
        lambda x, t: t + (np.arange(6) > x) * x + (x > 2),
    ],
)
def test_change_point_has_same_density_with_its_switches_lifted(rate):
    model = jb.Model(
        {"x": dist.DiscreteUniform(0, 6)}, {"count": lambda _r: dist.Poisson(_r)}, {"_r": rate}
    )
    target = build_log_density(model, DATA)
    graph = get_factor_graph(target.program, target.arguments)

    def both(k, data):
        lifted = find_independent_blocks(graph, "x").build_log_density(
            graph, {"x": k}, data, has_switches=True
        )
        return lifted(k.reshape(1, 1))[0], target.program.trace_constrained(
            {"x": k}, data
        ).compute_log_density()

    assert_allclose(*jax.jit(jax.vmap(both, (0, None)))(np.arange(-1, 8), target.arguments))


FAMILIES = {
    "count": [
        lambda x: dist.Binomial(jnp.ceil(x) + 2, x),
        lambda x: dist.BetaBinomial(3, x, x),
        lambda x: dist.Poisson(x),
        lambda x: dist.NegativeBinomial(x, x),
        lambda x: dist.Categorical(logits=x[:, None] * np.arange(3)),
        lambda x: dist.OrderedLogistic(x, np.arange(2.0)),
    ],
    "size": [
        lambda x: dist.StudentT(x, x, x),
        lambda x: dist.Gamma(x, x),
        lambda x: dist.Weibull(x, x),
        lambda x, m: dist.Censored(dist.Gamma(x, 1), is_right=m),
        lambda x: dist.Truncated(dist.StudentT(3, x, 1), low=0),
        lambda x: dist.Mixture([0.5, 0.5], dist.Normal(x[:, None] * np.arange(2), 1)),
        lambda x: dist.Custom(lambda y: -x * y),
    ],
    "pairs": [
        lambda x: MVN(x[:, None], x[:, None, None] * C),
        lambda x: dist.MultivariateStudentT(4, x[:, None], C),
    ],
}


@pytest.mark.parametrize(
    ("observed", "distribution"),
    [(k, distribution) for k in FAMILIES for distribution in FAMILIES[k]],
)
def test_independence_is_proved_through_every_kind_of_distribution(observed, distribution):
    target = build_target(BETA.expand(6), observed, distribution)
    assert (
        find_independent_blocks(get_factor_graph(target.program, target.arguments), "x").row_count
        == 6
    )


@pytest.mark.parametrize(
    ("observed", "distribution"),
    [
        ("count", lambda x: dist.Categorical(logits=x)),
        ("size", lambda x: dist.Mixture(np.ones(6) / 6, dist.Exponential(x))),
        ("size", lambda x: dist.Custom(lambda y: -x.sum() * y)),
    ],
)
def test_elements_within_one_event_are_not_independent(observed, distribution):
    target = build_target(BETA.expand(6), observed, distribution)
    assert (
        find_independent_blocks(get_factor_graph(target.program, target.arguments), "x").row_count
        == 1
    )
