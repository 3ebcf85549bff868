"""The suite's posteriors in NumPyro."""

import jax
import jax.numpy as jnp
from numpyro import deterministic, factor, sample
from numpyro import distributions as dist
from numpyro.distributions import constraints


def flat(support, shape=()):
    return dist.ImproperUniform(support, (), shape)


def schools(y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal().expand([8])))
    sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(X, y):
    beta = sample("beta", flat(constraints.real, (4,)))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def diamonds(X, y):
    alpha, beta = (
        sample("alpha", dist.StudentT(3, 8, 10)),
        sample("beta", dist.Normal().expand([24])),
    )
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("y", dist.Normal(alpha + X @ beta, sigma), obs=y)


def ark(X, y):
    alpha, beta = (
        sample("alpha", dist.Normal(0, 10)),
        sample("beta", dist.Normal(0, 10).expand([5])),
    )
    sample("y", dist.Normal(alpha + X @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def wells(X, y):
    sample(
        "y", dist.Bernoulli(logits=X @ sample("beta", flat(constraints.real, X.shape[1:]))), obs=y
    )


def radon(county, floor, y):
    def effects(name):
        mu, sigma = (
            sample(f"mu_{name}", dist.Normal(0, 10)),
            sample(f"sigma_{name}", dist.HalfNormal()),
        )
        z = sample(f"z_{name}", dist.Normal().expand([85]))
        return deterministic(name, mu + sigma * z)[county]

    mean = effects("a") + floor * effects("b")
    sample("y", dist.Normal(mean, sample("sigma_y", dist.HalfNormal())), obs=y)


def irt(y):
    scales = {name: sample(f"sigma_{name}", dist.HalfCauchy(2)) for name in ("theta", "a", "b")}
    theta = sample("theta", dist.Normal(0, scales["theta"]).expand([100]))
    a = sample("a", dist.LogNormal(0, scales["a"]).expand([20]))
    b = sample("b", dist.Normal(sample("mu_b", dist.Normal(0, 5)), scales["b"]).expand([20]))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def garch(y, sigma1):
    mu, alpha0 = sample("mu", flat(constraints.real)), sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Uniform())
    beta1 = deterministic("beta1", (1 - alpha1) * sample("share", dist.Uniform()))
    factor("jacobian", jnp.log1p(-alpha1))
    shocks = alpha0 + alpha1 * (y - mu) ** 2
    initial = sigma1**2 + 0 * beta1  # Under LAPS's shard_map, a carry must vary between chains.
    variance = jax.lax.scan(lambda v, shock: (shock + beta1 * v, v), initial, shocks)[1]
    sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)


def gp(x, y):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * jnp.eye(11)
    z = sample("z", dist.Normal().expand([11]))
    sample(
        "y", dist.Poisson(jnp.exp(deterministic("f", jnp.linalg.cholesky(covariance) @ z))), obs=y
    )


def mixture(y):
    mu = sample("mu", flat(constraints.ordered_vector, (2,)))
    factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(y) for k in range(2))
    factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


MODELS = {
    f.__name__: f for f in (schools, kidiq, diamonds, ark, wells, radon, irt, garch, gp, mixture)
}
