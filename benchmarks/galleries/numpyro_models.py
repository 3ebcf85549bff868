"""NumPyro models. `MODELS` has each function and its keyword arguments."""

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import deterministic, handlers, plate, sample
from numpyro import distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

from benchmarks.galleries import data


def regression(x, y=None):
    intercept, slope = sample("intercept", dist.Normal(0, 5)), sample("slope", dist.Normal(0, 5))
    sigma = sample("sigma", dist.Exponential(1))
    mean = deterministic("mean", intercept + slope * x)
    with plate("row", len(x)):
        sample("obs", dist.Normal(mean, sigma), obs=y)


def varying_intercepts(group, x, y=None):
    mu, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal(2))
    with plate("site", len(np.unique(group))):
        intercept = sample("intercept", dist.Normal(mu, tau))
    slope, sigma = sample("slope", dist.Normal(0, 2)), sample("sigma", dist.HalfCauchy(1))
    sample("y", dist.StudentT(5, intercept[group] + slope * x, sigma), obs=y)


def correlated_effects(group_count, group, x, y=None):
    scales = sample("scales", dist.HalfNormal(1).expand([2]).to_event(1))
    factor = sample("factor", dist.LKJCholesky(2, 2.0))
    with plate("site", group_count):
        z = sample("z", dist.Normal(jnp.zeros(2), 1).to_event(1))
    effects = deterministic("effects", z @ (scales[:, None] * factor).T)
    sigma = sample("sigma", dist.Gamma(2, 2))
    sample("y", dist.Normal(effects[group, 0] + (1 + effects[group, 1]) * x, sigma), obs=y)


@handlers.reparam(config={"beta": LocScaleReparam(0)})
def shrunken_logistic(X, y=None):
    tau = sample("tau", dist.LogNormal(0, 0.5))
    with plate("predictor", X.shape[1]):
        beta = sample("beta", dist.Normal(0, tau))
    sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def negative_binomial(x, y=None):
    with handlers.scope(prefix="mean"):
        beta = sample("beta", dist.Laplace(0, 2), sample_shape=(2,))
    dispersion = sample("dispersion", dist.InverseGamma(3, 6))
    sample("y", dist.NegativeBinomial2(jnp.exp(beta[0] + beta[1] * x), dispersion), obs=y)


def zero_inflated(x, y=None):
    gate, beta = sample("gate", dist.Beta(2, 2)), sample("beta", dist.Normal(0, 2).expand([2]))
    sample("y", dist.ZeroInflatedPoisson(gate, jnp.exp(beta[0] + beta[1] * x)), obs=y)


def ordinal(x, y=None):
    ordered = dist.transforms.OrderedTransform()
    prior = dist.TransformedDistribution(dist.Normal(0, 1).expand([3]), ordered)
    cutpoints, slope = sample("cutpoints", prior), sample("slope", dist.Normal(0, 2))
    with plate("row", len(x)):
        sample("y", dist.OrderedLogistic(slope * x, cutpoints), obs=y)


def truncated(y):
    loc = sample("loc", dist.TruncatedNormal(0, 3, low=-4, high=6))
    scale = sample("scale", dist.Uniform(0.1, 8))
    with plate("row", len(y)):
        sample("y", dist.TruncatedNormal(loc, scale, low=0), obs=y)


def censored(durations, limit):
    shape, scale = sample("shape", dist.Gamma(2, 1)), sample("scale", dist.LogNormal(1, 1))
    is_censored = durations >= limit
    with handlers.mask(mask=~is_censored):
        sample("durations", dist.Weibull(scale, shape), obs=durations)
    numpyro.factor("survival", -is_censored.sum() * (limit / scale) ** shape)


def mixture(y=None):
    weights = sample("weights", dist.Dirichlet(2 * jnp.ones(2)))
    flat = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
    locs, sigma = sample("locs", flat), sample("sigma", dist.HalfNormal(2))
    numpyro.factor("locs_prior", dist.Normal(0, 3).log_prob(locs).sum())
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(locs, sigma)), obs=y)


def gaussian_process(x, y=None):
    amplitude = sample("amplitude", dist.LogNormal(0, 0.5))
    length, noise = sample("length", dist.LogNormal(0, 0.5)), sample("noise", dist.HalfNormal(1))
    kernel = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    covariance = kernel + noise**2 * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def missing_predictor(x, y):
    mu, slope = sample("mu", dist.Normal(0, 2)), sample("slope", dist.Normal(0, 5))
    (missing,) = np.nonzero(np.isnan(x))
    imputed = sample("imputed", dist.Normal(mu, 1).expand([len(missing)]).mask(False))
    x = sample("predictor", dist.Normal(mu, 1), obs=jnp.asarray(x).at[missing].set(imputed))
    sample("y", dist.Normal(1 + slope * x, 1), obs=y)


def autoregression(y):
    constant, rho = sample("constant", dist.Normal(0, 1)), sample("rho", dist.Uniform(-1, 1))
    sigma = sample("sigma", dist.HalfNormal(1))

    def advance(previous, _):
        return sample("y", dist.Normal(constant + rho * previous, sigma)), None

    with handlers.condition(data={"y": jnp.asarray(y[1:])}):
        scan(advance, y[0], jnp.arange(len(y) - 1))


def local_level(y):
    drift = sample("drift", dist.LogNormal(-0.7, 0.3))

    def advance(previous, observed):
        level = sample("level", dist.Normal(previous, drift))
        sample("obs", dist.Normal(level, 0.3), obs=observed)
        return level, None

    scan(advance, 0.0, y)


def weighted(x, y, weights):
    slope, sigma = sample("slope", dist.Cauchy(0, 2.5)), sample("sigma", dist.Pareto(0.5, 2))
    with plate("row", len(x)), handlers.scale(scale=weights):
        sample("log_y", dist.Normal(slope * x, sigma), obs=jnp.log(y))


def sum_to_zero(group, y=None):
    tau = sample("tau", dist.LogNormal(0, 0.5))
    effects = sample("effects", dist.ZeroSumNormal(tau, (data.GROUP_COUNT,)))
    sample("y", dist.Gumbel(effects[group], 1.5), obs=y)


def change_point(y):
    rates = sample("rates", dist.Gamma(2, 1).expand([2]))
    switch = sample("switch", dist.DiscreteUniform(0, len(y) - 1))
    sample("y", dist.Poisson(jnp.where(jnp.arange(len(y)) < switch, rates[0], rates[1])), obs=y)


def multinomial(y):
    shares = sample("shares", dist.Dirichlet(jnp.ones(3)))
    with plate("row", len(y)):
        sample("y", dist.Multinomial(30, shares), obs=y)


grouped = {"group": data.group, "x": data.x, "y": data.y_grouped}
ARGUMENTS = {
    regression: {"x": data.x, "y": data.y},
    varying_intercepts: grouped,
    correlated_effects: {"group_count": data.GROUP_COUNT, **grouped},
    shrunken_logistic: {"X": data.X, "y": data.flags},
    negative_binomial: {"x": data.x, "y": data.counts},
    zero_inflated: {"x": data.x, "y": data.inflated_counts},
    ordinal: {"x": data.x, "y": data.ratings},
    truncated: {"y": data.y[data.y > 0]},
    censored: {"durations": data.durations, "limit": 4.0},
    mixture: {"y": data.bimodal},
    gaussian_process: {"x": data.grid, "y": data.curve},
    missing_predictor: {"x": data.x_incomplete, "y": data.y},
    autoregression: {"y": data.series},
    local_level: {"y": data.walk},
    weighted: {"x": data.x, "y": np.exp(data.y), "weights": 0.5 + data.group / 4},
    sum_to_zero: {"group": data.group, "y": data.y_grouped},
    change_point: {"y": data.events},
    multinomial: {"y": data.tallies},
}
MODELS = {getattr(f, "fn", f).__name__: (f, arguments) for f, arguments in ARGUMENTS.items()}
