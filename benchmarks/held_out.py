"""Small posteriors on which no default was tuned, for `benchmarks.ablation`. The data are
simulated.

Each records `summary`: a few functions of the parameters that have finite fourth moments.
"""

import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist


def join_values(*values):
    return jnp.concatenate([jnp.ravel(value) for value in values])


def build_robust(rng):
    """A Student t regression with unknown degrees of freedom, in units of hundreds."""
    X = np.column_stack([np.ones(60), rng.normal(50, 10, (60, 3))])
    return jb.Model(
        {"b": dist.Normal(0, 1000).expand(4), "s": dist.HalfNormal(100), "df": dist.Gamma(2, 0.1)},
        {"y": lambda X, b, s, df: dist.StudentT(df, X @ b, s)},
        {"summary": lambda b, s, df: join_values(b, jnp.log(s), jnp.log(df))},
    ), {"X": X, "y": X @ [300, 4, -2, 0] + 20 * rng.standard_t(3, 60)}


def build_funnel(rng):
    """A centered binomial hierarchy, whose groups have from 2 to 500 trials."""
    n = np.geomspace(2, 500, 30).astype(int)
    return jb.Model(
        {
            "mu": dist.Normal(0, 2),
            "tau": dist.HalfNormal(1),
            "a": lambda mu, tau: dist.Normal(mu, tau).expand(30),
        },
        {"y": lambda a, n: dist.Binomial(n, logits=a)},
        {"summary": lambda mu, tau, a: join_values(mu, tau, a[::7], a[-1])},
    ), {"n": n, "y": rng.binomial(n, 1 / (1 + np.exp(rng.normal(1, 0.25, 30))))}


def build_banana(rng):
    """Three curved ridges."""
    return jb.Model(
        {"u": dist.Normal(0, 1).expand(3), "v": dist.Normal(0, 10).expand(3)},
        {"y": lambda u, v: dist.Normal(v - 0.5 * u**2, 0.6)},
        {"summary": lambda u, v: join_values(u, jnp.arcsinh(v))},
    ), {"y": np.zeros(3)}


def build_stiff(rng):
    """A normal in 45 dimensions, far from the origin, whose scales span six orders of magnitude."""
    scale, rotation = np.geomspace(1e-2, 1e2, 45), np.linalg.qr(rng.normal(size=(45, 45)))[0]
    A = np.geomspace(0.1, 10, 45)[:, None] * rotation / scale
    return jb.Model(
        {"x": dist.Flat(shape=45)},
        {"y": lambda A, x: dist.Normal(A @ x, 1)},
        {"summary": lambda x: x[::7]},
    ), {"A": A, "y": A @ rng.normal(0, 30 * scale)}


def build_trend(rng):
    """Poisson counts around a random walk of 150 steps."""
    return jb.Model(
        {"start": dist.Normal(0, 3), "s": dist.HalfNormal(0.3), "z": dist.Normal(0, 1).expand(150)},
        {"y": lambda _level: dist.Poisson(log_rate=_level)},
        {
            "_level": lambda start, s, z: start + s * jnp.cumsum(z),
            "summary": lambda s, _level, z: join_values(s, _level[::37], z[::75]),
        },
    ), {"y": rng.poisson(np.exp(1.5 + np.cumsum(rng.normal(0, 0.1, 150))))}


def build_separated(rng):
    """A logistic regression with complete separation, and so the prior's polynomial tail."""
    X = rng.normal(size=(30, 3))
    return jb.Model(
        {"b": dist.StudentT(4, 0, 2.5).expand(3)},
        {"y": lambda X, b: dist.Bernoulli(logits=X @ b)},
        {"summary": lambda b: jnp.arcsinh(b)},
    ), {"X": X, "y": 1 * (X[:, 0] > 0)}


def build_emax(rng):
    """A dose-response curve whose plateau the doses barely reach."""
    dose = np.repeat([0.0, 1, 3, 10, 30], 6)
    return jb.Model(
        {
            "base": dist.Normal(0, 10),
            "top": dist.Normal(0, 20),
            "half": dist.LogNormal(2, 1),
            "s": dist.Exponential(0.5),
        },
        {"y": lambda base, top, half, s, dose: dist.Normal(base + top * dose / (half + dose), s)},
        {"summary": lambda base, top, half, s: join_values(base, top, jnp.log(half), s)},
    ), {"dose": dose, "y": rng.normal(2 + 10 * dose / (12 + dose), 1.5)}


def build_sparse(rng):
    """Twelve rates with one count or none, whose logarithms are strongly skewed."""
    return jb.Model(
        {"rate": dist.Gamma(0.5, 1).expand(12)},
        {"y": lambda rate: dist.Poisson(rate)},
        {"summary": lambda rate: jnp.log(rate[:6])},
    ), {"y": 1 * (np.arange(12) % 4 == 3)}


def build_wave(rng):
    """The phase and frequency of a sinusoid, with local modes of negligible mass."""
    t = np.linspace(-1, 1, 80)
    return jb.Model(
        {"w": dist.LogNormal(1, 0.4), "phase": dist.Normal(0, 0.5), "a": dist.LogNormal(0, 0.3)},
        {"y": lambda w, phase, a, t: dist.Normal(a * jnp.cos(2 * w * t + phase), 0.3)},
        {"summary": lambda w, phase, a: join_values(w, phase, a)},
    ), {"t": t, "y": rng.normal(np.cos(4.5 * t), 0.3)}


def build_counts(rng):
    """A Poisson regression on 1,000 rows with unscaled predictors, which is nearly normal."""
    X = np.column_stack([np.ones(1000), rng.normal(3, [1, 5, 0.2, 2, 1, 10, 1], (1000, 7))])
    return jb.Model(
        {"b": dist.Normal(0, 5).expand(8)},
        {"y": lambda X, b: dist.Poisson(log_rate=X @ b)},
        {"summary": lambda b: b},
    ), {"X": X, "y": rng.poisson(np.exp(X @ [0, 0.2, 0.05, 0.3, -0.1, 0, 0.02, 0.1]))}


def build_players(rng):
    """A Bradley-Terry model of 120 players and 1,200 games."""
    first, second = rng.integers(120, size=(2, 1200))
    skill = rng.normal(size=120)
    return jb.Model(
        {"s": dist.HalfNormal(2), "skill": lambda s: dist.Normal(0, s).expand(120)},
        {"y": lambda skill, first, second: dist.Bernoulli(logits=skill[first] - skill[second])},
        {"summary": lambda s, skill: join_values(s, skill.mean(), skill[::24])},
    ), {"first": first, "second": second, "y": 1 * (rng.logistic(skill[first] - skill[second]) > 0)}


def build_studies(rng):
    """A centered meta-analysis of twelve small studies, whose scale has most mass near zero."""
    se = rng.uniform(0.3, 0.8, 12)
    return jb.Model(
        {
            "mu": dist.Normal(0, 2),
            "tau": dist.HalfCauchy(1),
            "a": lambda mu, tau: dist.Normal(mu, tau).expand(12),
        },
        {"y": lambda a, se: dist.Normal(a, se)},
        {"summary": lambda mu, tau, a: join_values(mu, jnp.log(tau), a[::3])},
    ), {"se": se, "y": rng.normal(0.4, np.hypot(0.35, se))}


BUILDERS = {
    name.removeprefix("build_"): value for name, value in globals().items() if name[:6] == "build_"
}


def load_density(name):
    return jb.build_log_density(*BUILDERS[name](np.random.default_rng(1)))
