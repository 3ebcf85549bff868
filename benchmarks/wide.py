"""Twelve models of the kinds that users bring, written the plain way, on simulated data.

They have the interface of `benchmarks.posteriors`, but no reference moments.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal

import jaxbayes as jb
from benchmarks.posteriors import correlated_predictors, logistic_data
from jaxbayes import distributions as dist
from jaxbayes import supports

ROWS_PER_GROUP = 3


def build_series_model(name, step_count):
    """The stochastic volatility model or the HMM, for a series of this length."""

    def build_log_variance(mu, phi, sigma):
        initial = dist.Normal(mu, sigma / jnp.sqrt(1 - phi**2))
        return dist.Markov(initial, lambda h: dist.Normal(mu + phi * (h - mu), sigma), step_count)

    def build_hidden_markov(transition, mu, sigma):
        emissions = dist.Normal(mu, sigma).expand((step_count, 3))
        return dist.HiddenMarkov(np.full(3, 1 / 3), transition, emissions)

    if name == "hmm":
        prior = {
            "transition": dist.Dirichlet(np.ones((3, 3))),
            "mu": dist.Ordered(dist.Normal(0, 3).expand(3)),
            "sigma": dist.LogNormal(0, 0.5),
        }
        return jb.Model(prior, {"y": build_hidden_markov})
    prior = {"mu": dist.Normal(0, 5), "phi": dist.Uniform(-1, 1), "sigma": dist.HalfNormal(1)}
    return jb.Model(
        prior | {"h": build_log_variance}, {"y": lambda h: dist.Normal(0, jnp.exp(h / 2))}
    )


def populations(rates, start):
    """Lotka and Volterra's prey and predators after each of 20 years, by four RK4 steps a year."""
    h = 0.25

    def slope(u):
        return u * jnp.array([rates[0] - rates[1] * u[1], rates[3] * u[0] - rates[2]])

    def step(u, _):
        k1 = slope(u)
        k2 = slope(u + h / 2 * k1)
        k3 = slope(u + h / 2 * k2)
        k4 = slope(u + h * k3)
        u = u + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return u, u

    return jax.lax.scan(step, start, length=80)[1][3::4]


def network_output(params, X):
    hidden = jnp.tanh(X @ params["hidden"]["weight"] + params["hidden"]["bias"])
    return hidden @ params["output"]["weight"] + params["output"]["bias"]


def network_density(params, data):
    weights = jax.tree.leaves([params["hidden"], params["output"]])
    prior = sum(dist.Normal(0, 1).log_prob(w).sum() for w in weights)
    prior += dist.HalfNormal(1).log_prob(params["sigma"])
    mean = network_output(params, data["X"])
    return prior + dist.Normal(mean, params["sigma"]).log_prob(data["y"]).sum()


def network_summaries(draws, data):
    """What the data identify: hidden units can be swapped or negated, so weights never mix."""

    def summarise(values):
        params = MODELS["network"].nest(values)
        fit = {"prediction": network_output(params, data["X"]), "sigma": params["sigma"]}
        return fit | {"log_density": network_density(params, data)}

    values = {name: np.asarray(draws[name]) for name in MODELS["network"].start}
    return jax.jit(jax.vmap(jax.vmap(summarise)))(values)


MODELS = {
    "multilevel": jb.Model(
        prior={
            "mu": dist.Normal(0, 2).expand(3),
            "tau": dist.HalfNormal(1).expand(3),
            "L": dist.LKJCholesky(3, 2.0),
            "beta": lambda mu, tau, L: dist.MultivariateNormal(mu, chol=tau[:, None] * L).expand(
                40
            ),
        },
        derived={"correlation": lambda L: (L @ L.T)[jnp.tril_indices(3, -1)]},
        likelihood={"y": lambda X, beta, group: dist.Bernoulli(logits=(X * beta[group]).sum(1))},
    ),
    "horseshoe": jb.Model(
        prior={
            "alpha": dist.Normal(0, 5),
            "sigma": dist.HalfNormal(2),
            "tau": dist.HalfCauchy(0.1),
            "local": dist.HalfCauchy(1).expand(100),
            "z": dist.Normal(0, 1).expand(100),
        },
        derived={"beta": lambda tau, local, z: tau * local * z},
        likelihood={"y": lambda X, alpha, beta, sigma: dist.Normal(alpha + X @ beta, sigma)},
    ),
    "volatility": build_series_model("volatility", 3000),
    "hmm": build_series_model("hmm", 500),
    "ode": jb.Model(
        prior={
            "rates": dist.LogNormal(np.log([0.7, 0.04, 0.7, 0.04]), 0.5),
            "start": dist.LogNormal(np.log(10), 1).expand(2),
            "sigma": dist.LogNormal(-1, 1).expand(2),
        },
        derived={"_u": populations},
        likelihood={"y": lambda _u, sigma: dist.LogNormal(jnp.log(_u), sigma)},
    ),
    "network": jb.Density(
        network_density,
        init={
            "hidden": {"weight": np.zeros((2, 8)), "bias": np.zeros(8)},
            "output": {"weight": np.zeros(8), "bias": 0.0},
            "sigma": 1.0,
        },
        supports={"sigma": supports.positive},
    ),
    "ordinal": jb.Model(
        prior={
            "beta": dist.Normal(0, 2).expand(10),
            "cutpoints": dist.Ordered(dist.Normal(0, 5).expand(4)),
        },
        likelihood={"y": lambda X, beta, cutpoints: dist.OrderedLogistic(X @ beta, cutpoints)},
    ),
    "survival": jb.Model(
        prior={
            "alpha": dist.Normal(0, 5),
            "beta": dist.Normal(0, 2).expand(10),
            "shape": dist.Gamma(2, 1),
        },
        likelihood={
            "time": lambda X, alpha, beta, shape, censored: dist.Censored(
                dist.Weibull(shape, jnp.exp(alpha + X @ beta)), is_right=censored
            )
        },
    ),
    "million": jb.Model(
        prior={"alpha": dist.Normal(0, 5), "beta": dist.Normal(0, 2).expand(10)},
        likelihood={"y": lambda X, alpha, beta: dist.Bernoulli(logits=alpha + X @ beta)},
    ),
    "groups": jb.Model(
        prior={
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfNormal(1),
            "beta": dist.Normal(0, 2),
            "z": dist.Normal(0, 1).expand(10_000),
        },
        likelihood={
            "y": lambda mu, tau, z, beta, group, x: dist.Poisson(
                log_rate=mu + tau * z[group] + beta * x
            )
        },
    ),
    "correlated": jb.Model(
        prior={
            "alpha": dist.Normal(0, 5),
            "beta": dist.Normal(0, 1).expand(300),
            "sigma": dist.HalfNormal(2),
        },
        likelihood={"y": lambda X, alpha, beta, sigma: dist.Normal(alpha + X @ beta, sigma)},
    ),
    "crossed": jb.Model(
        prior={
            "alpha": dist.Normal(0, 5),
            "beta": dist.Normal(0, 2).expand(3),
            "dispersion": dist.Gamma(2, 0.2),
            "sigma_a": dist.HalfNormal(1),
            "sigma_b": dist.HalfNormal(1),
            "z_a": dist.Normal(0, 1).expand(60),
            "z_b": dist.Normal(0, 1).expand(25),
        },
        derived={"a": lambda sigma_a, z_a: sigma_a * z_a, "b": lambda sigma_b, z_b: sigma_b * z_b},
        likelihood={
            "y": lambda X, alpha, beta, a, b, subject, item, dispersion: dist.NegativeBinomial(
                jnp.exp(alpha + X @ beta + a[subject] + b[item]), dispersion
            )
        },
    ),
}


def load(name):
    """The data, drawn from the model at plausible values, and no reference."""
    return simulate(name), None


def simulate_groups(rng, group_count):
    row_count = ROWS_PER_GROUP * group_count
    group, x = rng.integers(group_count, size=row_count), rng.normal(size=row_count)
    log_rate = rng.normal(0.5, 0.5, group_count)[group] + 0.3 * x
    return {"group": group, "x": x, "y": rng.poisson(np.exp(log_rate))}


def simulate(name):
    rng = np.random.default_rng(0)
    match name:
        case "multilevel":
            X = np.column_stack([np.ones(1600), rng.normal(size=(1600, 2))])
            tau, group = np.array([1, 0.7, 0.5]), rng.integers(40, size=1600)
            covariance = np.outer(tau, tau) * (0.4 + 0.6 * np.eye(3))
            beta = rng.multivariate_normal([-0.5, 1, 0.3], covariance, 40, method="cholesky")
            y = rng.logistic(size=1600) < (X * beta[group]).sum(1)
            return {"X": X, "group": group, "y": y * 1}
        case "horseshoe":
            X = rng.normal(size=(200, 100))
            return {"X": X, "y": rng.normal(1 + X[:, :5] @ [2, -1.5, 1, 0.5, -0.25], 1)}
        case "volatility":
            shocks = 0.25 * rng.normal(size=3000)
            shocks[0] /= np.sqrt(1 - 0.95**2)
            h = -1 + signal.lfilter([1], [1, -0.95], shocks)
            return {"y": rng.normal(0, np.exp(h / 2))}
        case "hmm":
            moves = rng.choice(3, 500, p=[0.85, 0.1, 0.05])
            return {"y": rng.normal(np.array([-2.5, 0, 3])[moves.cumsum() % 3], 1)}
        case "ode":
            u = populations(jnp.array([0.55, 0.028, 0.8, 0.024]), jnp.array([30.0, 5.0]))
            return {"y": rng.lognormal(np.log(u), 0.25)}
        case "network":
            X = rng.normal(size=(100, 2))
            return {"X": X, "y": rng.normal(np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] ** 2, 0.4)}
        case "ordinal":
            X = correlated_predictors(rng, 2000, 10)
            latent = rng.logistic(X @ rng.normal(0, 0.4, 10))
            return {"X": X, "y": np.digitize(latent, [-2, -0.5, 0.5, 2.5])}
        case "survival":
            X = correlated_predictors(rng, 3000, 10)
            event = np.exp(2 + X @ rng.normal(0, 0.2, 10)) * rng.weibull(1.5, 3000)
            end = rng.uniform(0, 20, 3000)
            return {"X": X, "time": np.minimum(event, end), "censored": event > end}
        case "million":
            return logistic_data(rng, 1_000_000, 10)
        case "groups":
            return simulate_groups(rng, 10_000)
        case "correlated":
            X = rng.normal(size=(600, 10)) @ rng.normal(0, 0.3, (10, 300))
            X += rng.normal(0, 0.3, X.shape)
            return {"X": X, "y": rng.normal(1 + X @ rng.normal(0, 0.5, 300), 1)}
        case "crossed":
            subject, item = np.divmod(np.arange(1500), 25)
            X = rng.normal(size=(1500, 3))
            effects = rng.normal(0, 0.6, 60)[subject] + rng.normal(0, 0.3, 25)[item]
            mean = np.exp(1.5 + X @ [0.4, -0.2, 0] + effects)
            y = rng.negative_binomial(4, 4 / (4 + mean))
            return {"X": X, "subject": subject, "item": item, "y": y}
    raise KeyError(name)
