"""Ten posteriors of posteriordb (Magnusson, Bürkner, Vehtari and others), written the plain way.

`load(name)` gives the data and the reference moments. Where the reference folder is absent, it
gives simulated data of the same size, and no reference.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.timing import SHARED
from jaxbayes import distributions as dist
from jaxbayes import supports


def garch_variance(y, sigma1, mu, alpha0, alpha1, beta1):
    def step(v, y):
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * v, v

    return jax.lax.scan(step, sigma1**2, y)[1]


def gp_values(x, rho, alpha, z):
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    return jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(x))) @ z


MODELS = {
    "schools": jb.Model(
        prior={
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfCauchy(5),
            "z": dist.Normal(0, 1).expand(8),
        },
        derived={"theta": lambda mu, tau, z: mu + tau * z},
        likelihood={"y": lambda theta, sigma: dist.Normal(theta, sigma)},
    ),
    "kidiq": jb.Model(
        prior={"beta": dist.Flat(supports.real, (4,)), "sigma": dist.HalfCauchy(2.5)},
        likelihood={"y": lambda X, beta, sigma: dist.Normal(X @ beta, sigma)},
    ),
    "diamonds": jb.Model(
        prior={
            "beta": dist.Normal(0, 1).expand(24),
            "alpha": dist.StudentT(3, 8, 10),
            "sigma": dist.Truncated(dist.StudentT(3, 0, 10), low=0),
        },
        likelihood={"y": lambda X, alpha, beta, sigma: dist.Normal(alpha + X @ beta, sigma)},
    ),
    "ark": jb.Model(
        prior={
            "alpha": dist.Normal(0, 10),
            "beta": dist.Normal(0, 10).expand(5),
            "sigma": dist.HalfCauchy(2.5),
        },
        likelihood={"y": lambda X, alpha, beta, sigma: dist.Normal(alpha + X @ beta, sigma)},
    ),
    "wells": jb.Model(
        prior={"beta": dist.Flat(supports.real, (7,))},
        likelihood={"y": lambda X, beta: dist.Bernoulli(logits=X @ beta)},
    ),
    "radon": jb.Model(
        prior={
            "sigma_y": dist.HalfNormal(1),
            "sigma_a": dist.HalfNormal(1),
            "sigma_b": dist.HalfNormal(1),
            "mu_a": dist.Normal(0, 10),
            "mu_b": dist.Normal(0, 10),
            "z_a": dist.Normal(0, 1).expand(85),
            "z_b": dist.Normal(0, 1).expand(85),
        },
        derived={
            "a": lambda mu_a, sigma_a, z_a: mu_a + sigma_a * z_a,
            "b": lambda mu_b, sigma_b, z_b: mu_b + sigma_b * z_b,
        },
        likelihood={
            "y": lambda a, b, county, floor, sigma_y: dist.Normal(
                a[county] + floor * b[county], sigma_y
            )
        },
    ),
    "irt": jb.Model(
        prior={
            "sigma_theta": dist.HalfCauchy(2),
            "sigma_a": dist.HalfCauchy(2),
            "sigma_b": dist.HalfCauchy(2),
            "mu_b": dist.Normal(0, 5),
            "theta": lambda sigma_theta: dist.Normal(0, sigma_theta).expand(100),
            "a": lambda sigma_a: dist.LogNormal(0, sigma_a).expand(20),
            "b": lambda mu_b, sigma_b: dist.Normal(mu_b, sigma_b).expand(20),
        },
        likelihood={
            "y": lambda a, b, theta: dist.Bernoulli(logits=a[:, None] * (theta - b[:, None]))
        },
    ),
    "garch": jb.Model(
        prior={
            "mu": dist.Flat(supports.real),
            "alpha0": dist.Flat(supports.positive),
            "alpha1": dist.Flat(supports.unit_interval),
            "beta1": lambda alpha1: dist.Flat(supports.interval(0, 1 - alpha1)),
        },
        derived={"_v": garch_variance},
        likelihood={"y": lambda mu, _v: dist.Normal(mu, jnp.sqrt(_v))},
    ),
    "gp": jb.Model(
        prior={
            "rho": dist.Gamma(25, 4),
            "alpha": dist.HalfNormal(2),
            "z": dist.Normal(0, 1).expand(11),
        },
        derived={"f": gp_values},
        likelihood={"y": lambda f: dist.Poisson(log_rate=f)},
    ),
    "mixture": jb.Model(
        prior={
            "mu": dist.Ordered(dist.Normal(0, 2).expand(2)),
            "sigma": dist.HalfNormal(2).expand(2),
            "theta": dist.Beta(5, 5),
        },
        likelihood={
            "y": lambda theta, mu, sigma: dist.Mixture(
                jnp.stack([theta, 1 - theta]), dist.Normal(mu, sigma)
            )
        },
    ),
}


def load(name):
    """The data, and `reference[variable]["mean" | "sd" | "mcse_mean" | "mcse_sd"]` or `None`."""
    path = SHARED / "posteriors" / f"{name}.json"
    if not path.exists():
        return simulate(name), None
    content = json.loads(path.read_text())
    data = {key: np.asarray(value) for key, value in content["data"].items()}
    reference = {
        variable: {key: np.asarray(value) for key, value in moments.items()}
        for variable, moments in content["reference"].items()
    }
    return data, reference


def simulate(name):
    """Data of the size of the published ones, drawn from the model at plausible values."""
    rng = np.random.default_rng(0)
    match name:
        case "schools":
            sigma = rng.uniform(9, 18, 8)
            return {"y": rng.normal(5, np.hypot(4, sigma)), "sigma": sigma}
        case "kidiq" | "diamonds" | "ark":
            shape = {"kidiq": (434, 4), "diamonds": (5000, 24), "ark": (195, 5)}[name]
            X = correlated_predictors(rng, *shape)
            return {"X": X, "y": rng.normal(X @ rng.normal(size=shape[1]), 0.5)}
        case "wells":
            return logistic_data(rng, 3020, 7)
        case "radon":
            county, floor = rng.integers(85, size=919), rng.binomial(1, 0.17, 919).astype(float)
            a, b = rng.normal(1.5, 0.3, 85), rng.normal(-0.65, 0.25, 85)
            y = rng.normal(a[county] + floor * b[county], 0.7)
            return {"county": county, "floor": floor, "y": y}
        case "irt":
            a, b = rng.lognormal(0, 0.5, (20, 1)), rng.normal(-1, 2, (20, 1))
            return {"y": (rng.logistic(size=(20, 100)) < a * (rng.normal(size=100) - b)) * 1}
        case "garch":
            y, v = np.empty(200), 0.25
            for t in range(200):
                y[t] = rng.normal(5, np.sqrt(v))
                v = 1.5 + 0.5 * (y[t] - 5) ** 2 + 0.3 * v
            return {"y": y, "sigma1": np.asarray(0.5)}
        case "gp":
            x = np.linspace(-10, 10, 11)
            return {"x": x, "y": rng.poisson(np.exp(3 + 1.2 * np.sin(x / 3)))}
        case "mixture":
            return {"y": rng.normal(np.where(rng.random(1000) < 0.6, -2.75, 2.75), 1)}
    raise KeyError(name)


def correlated_predictors(rng, rows, columns):
    return rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))


def logistic_data(rng, rows, columns):
    X = correlated_predictors(rng, rows, columns)
    logits = X @ rng.normal(0, columns**-0.5, columns)
    return {"X": X, "y": (rng.logistic(size=rows) < logits) * 1}
