"""The models of `benchmarks.wide` in NumPyro."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints


def normal(name, scale=1.0, *shape):
    return sample(name, dist.Normal(0, scale).expand(shape))


def ordered_normal(name, scale, size):
    x = sample(name, dist.ImproperUniform(constraints.ordered_vector, (), (size,)))
    factor(f"{name} prior", dist.Normal(0, scale).log_prob(x).sum())
    return x


def multilevel(X, group, y):
    mu, tau = normal("mu", 2, 3), sample("tau", dist.HalfNormal().expand([3]))
    L = sample("L", dist.LKJCholesky(3, 2.0))
    deterministic("correlation", (L @ L.T)[jnp.tril_indices(3, -1)])
    beta = sample("beta", dist.MultivariateNormal(mu, scale_tril=tau[:, None] * L).expand([40]))
    sample("y", dist.Bernoulli(logits=(X * beta[group]).sum(1)), obs=y)


def horseshoe(X, y):
    tau, local = (
        sample("tau", dist.HalfCauchy(0.1)),
        sample("local", dist.HalfCauchy().expand([100])),
    )
    mean = normal("alpha", 5) + X @ deterministic("beta", tau * local * normal("z", 1, 100))
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def volatility(y):
    phi, sigma = sample("phi", dist.Uniform(-1, 1)), sample("sigma", dist.HalfNormal())
    shocks = (sigma * normal("z", 1, len(y))).at[0].divide(jnp.sqrt(1 - phi**2))
    path = jax.lax.scan(lambda h, shock: (phi * h + shock,) * 2, 0.0, shocks)[1]
    h = deterministic("h", normal("mu", 5) + path)
    factor("y", -0.5 * (h + y**2 * jnp.exp(-h)).sum())


def hmm(y):
    transition = sample("transition", dist.Dirichlet(jnp.ones((3, 3))))
    mu, sigma = ordered_normal("mu", 3, 3), sample("sigma", dist.LogNormal(0, 0.5))
    emissions = dist.Normal(mu, sigma).log_prob(y[:, None])
    peaks = jax.lax.stop_gradient(emissions.max(1, keepdims=True))

    # Rescaling at each step keeps exp and log out of the loop.
    def step(predicted, likelihood):
        joint = predicted * likelihood
        return joint @ transition / joint.sum(), joint.sum()

    totals = jax.lax.scan(step, jnp.full(3, 1 / 3), jnp.exp(emissions - peaks))[1]
    factor("y", jnp.log(totals).sum() + peaks.sum())


def ode(y):
    rates = sample("rates", dist.LogNormal(jnp.log(jnp.array([0.7, 0.04, 0.7, 0.04])), 0.5))
    start = sample("start", dist.LogNormal(jnp.log(10), 1).expand([2]))
    sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    growth, meeting, h = jnp.array([rates[0], -rates[2]]), jnp.array([-rates[1], rates[3]]), 0.25

    def slope(u):
        return u * (growth + meeting * u[::-1])

    def step(u, _):
        k1 = slope(u)
        k2 = slope(u + h / 2 * k1)
        k3 = slope(u + h / 2 * k2)
        return (u + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(u + h * k3)),) * 2

    path = jax.lax.scan(step, start, length=80)[1][3::4]
    sample("y", dist.LogNormal(jnp.log(path), sigma), obs=y)


def network(X, y):
    hidden = jnp.tanh(X @ normal("hidden.weight", 1, 2, 8) + normal("hidden.bias", 1, 8))
    mean = hidden @ normal("output.weight", 1, 8) + normal("output.bias")
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal())), obs=y)


def ordinal(X, y):
    eta = X @ normal("beta", 2, 10)
    sample("y", dist.OrderedLogistic(eta, ordered_normal("cutpoints", 5, 4)), obs=y)


def survival(X, time, censored):
    shape = sample("shape", dist.Gamma(2, 1))
    log_hazard = shape * (jnp.log(time) - normal("alpha", 5) - X @ normal("beta", 2, 10))
    factor("time", (~censored * (jnp.log(shape) + log_hazard) - jnp.exp(log_hazard)).sum())


def million(X, y):
    sample("y", dist.Bernoulli(logits=normal("alpha", 5) + X @ normal("beta", 2, 10)), obs=y)


def groups(group, x, y, group_count=10_000):
    effects = normal("mu", 5) + sample("tau", dist.HalfNormal()) * normal("z", 1, group_count)
    log_rate = effects[group] + normal("beta", 2) * x
    factor("y", (y * log_rate - jnp.exp(log_rate)).sum())


def correlated(X, y):
    mean = normal("alpha", 5) + X @ normal("beta", 1, 300)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def crossed(X, subject, item, y):
    def effects(name, size):
        sigma = sample(f"sigma_{name}", dist.HalfNormal())
        return deterministic(name, sigma * normal(f"z_{name}", 1, size))

    eta = normal("alpha", 5) + X @ normal("beta", 2, 3)
    eta += effects("a", 60)[subject] + effects("b", 25)[item]
    dispersion = sample("dispersion", dist.Gamma(2, 0.2))
    sample("y", dist.NegativeBinomial2(jnp.exp(eta), dispersion), obs=y)


MODELS = {
    f.__name__: f
    for f in (
        multilevel,
        horseshoe,
        volatility,
        hmm,
        ode,
        network,
        ordinal,
        survival,
        million,
        groups,
        correlated,
        crossed,
    )
}
