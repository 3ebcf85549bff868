"""Four classical Gibbs examples and a normal mixture, as `jb.Model`s and in the BUGS language.

`pumps`, `rats` and `birats` are from the BUGS examples (George et al. 1993; Gelfand et al. 1990),
and `coal` is Jarrett's (1979) series. Where the reference folder is absent, data are simulated.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxbayes as jb
from benchmarks.timing import SHARED
from jaxbayes import distributions as dist

VAGUE = dist.Gamma(0.001, 0.001)

MODELS = {
    "pumps": jb.Model(
        prior={
            "alpha": dist.Exponential(1),
            "beta": dist.Gamma(0.1, 1),
            "theta": lambda alpha, beta: dist.Gamma(alpha, beta).expand(10),
        },
        likelihood={"failures": lambda theta, time: dist.Poisson(theta * time)},
    ),
    "rats": jb.Model(
        prior={
            "alpha_c": dist.Normal(0, 1000),
            "beta_c": dist.Normal(0, 1000),
            "tau": VAGUE,
            "tau_alpha": VAGUE,
            "tau_beta": VAGUE,
            "alpha": lambda alpha_c, tau_alpha: dist.Normal(alpha_c, tau_alpha**-0.5).expand(30),
            "beta": lambda beta_c, tau_beta: dist.Normal(beta_c, tau_beta**-0.5).expand(30),
        },
        likelihood={
            "weight": lambda alpha, beta, tau, rat, day: dist.Normal(
                alpha[rat] + beta[rat] * (day - 22), 1 / jnp.sqrt(tau)
            )
        },
    ),
    "birats": jb.Model(
        prior={
            "mu": dist.MultivariateNormal(np.zeros(2), 1e6 * np.eye(2)),
            "Sigma": dist.InverseWishart(2, np.diag([200, 0.2])),
            "tau": VAGUE,
            "beta": lambda mu, Sigma: dist.MultivariateNormal(mu, Sigma).expand(30),
        },
        likelihood={
            "weight": lambda beta, tau, rat, day: dist.Normal(
                beta[rat, 0] + beta[rat, 1] * day, tau**-0.5
            )
        },
    ),
    "coal": jb.Model(
        prior={
            "early": dist.Gamma(1, 1),
            "late": dist.Gamma(1, 1),
            "k": dist.DiscreteUniform(1, 111),
        },
        likelihood={
            "disasters": lambda early, late, k, t: dist.Poisson(jnp.where(t <= k, early, late))
        },
    ),
    "mixture": jb.Model(
        prior={
            "w": dist.Dirichlet(np.ones(3)),
            "mu": dist.Normal(0, 10).expand(3),
            "tau": dist.Gamma(2, 2).expand(3),
            "z": lambda w: dist.Categorical(w).expand(1000),
        },
        likelihood={"y": lambda mu, tau, z: dist.Normal(mu[z], tau[z] ** -0.5)},
    ),
}

# The program, and starting values near the posterior. Names in INDICES count from one there.
BUGS = {
    "pumps": (
        """for (i in 1:10) { failures[i] ~ dpois(theta[i] * time[i]) }
        for (i in 1:10) { theta[i] ~ dgamma(alpha, beta) }
        alpha ~ dexp(1); beta ~ dgamma(0.1, 1)""",
        {"alpha": 1, "beta": 1},
    ),
    "rats": (
        """for (n in 1:150) { weight[n] ~ dnorm(alpha[rat[n]] + beta[rat[n]] * (day[n] - 22), tau) }
        for (i in 1:30) { alpha[i] ~ dnorm(alpha_c, tau_alpha); beta[i] ~ dnorm(beta_c, tau_beta) }
        alpha_c ~ dnorm(0, 1e-6); beta_c ~ dnorm(0, 1e-6); tau ~ dgamma(0.001, 0.001)
        tau_alpha ~ dgamma(0.001, 0.001); tau_beta ~ dgamma(0.001, 0.001)""",
        {"alpha_c": 240, "beta_c": 6, "tau": 0.03, "tau_alpha": 0.005, "tau_beta": 4},
    ),
    "birats": (
        """for (n in 1:150) { weight[n] ~ dnorm(beta[rat[n], 1] + beta[rat[n], 2] * day[n], tau) }
        for (i in 1:30) { beta[i, 1:2] ~ dmnorm(mu, Omega) }
        for (i in 1:2) { m[i] <- 0; for (j in 1:2) { P[i, j] <- 1e-6 * (i == j) } }
        R[1, 1] <- 200; R[2, 2] <- 0.2; R[1, 2] <- 0; R[2, 1] <- 0
        mu ~ dmnorm(m, P); Omega ~ dwish(R, 2); Sigma <- inverse(Omega)
        tau ~ dgamma(0.001, 0.001)""",
        {"mu": [100, 6], "tau": 0.03},
    ),
    "coal": (
        """for (i in 1:112) { disasters[i] ~ dpois(ifelse(t[i] <= k, early, late)) }
        for (i in 1:111) { p[i] <- 1 }
        k ~ dcat(p); early ~ dgamma(1, 1); late ~ dgamma(1, 1)""",
        {"k": 40, "early": 3, "late": 1},
    ),
    "mixture": (
        """for (i in 1:1000) { z[i] ~ dcat(w); y[i] ~ dnorm(mu[z[i]], tau[z[i]]) }
        for (k in 1:3) { a[k] <- 1; mu[k] ~ dnorm(0, 0.01); tau[k] ~ dgamma(2, 2) }
        w ~ ddirch(a)""",
        {"mu": [-4, 0, 5], "tau": [1, 1, 1]},
    ),
}
INDICES = {"rat"}


def load(name):
    """The data of an example."""
    path = SHARED / "reference" / "classical" / f"{name}.csv"
    frame = pd.read_csv(path) if path.exists() else simulate(name)
    if "rat" in frame:
        frame["rat"] -= 1
    frame["t"] = np.arange(1, len(frame) + 1)
    return {key: frame[key].to_numpy() for key in MODELS[name].data_names}


def simulate(name):
    """Data of the size of the published ones."""
    rng = np.random.default_rng(0)
    match name:
        case "pumps":
            time = np.geomspace(1, 120, 10)
            return pd.DataFrame(
                {"time": time, "failures": rng.poisson(rng.gamma(0.7, 1, 10) * time)}
            )
        case "rats" | "birats":
            rat, day = np.repeat(np.arange(30), 5), np.tile(np.arange(8, 37, 7), 30)
            mean = rng.normal(243, 14, 30)[rat] + rng.normal(6.2, 0.5, 30)[rat] * (day - 22)
            return pd.DataFrame({"rat": rat + 1, "day": day, "weight": rng.normal(mean, 6)})
        case "coal":
            return pd.DataFrame({"disasters": rng.poisson(np.where(np.arange(112) < 40, 3, 0.9))})
    z = rng.choice(3, 1000, p=[0.3, 0.45, 0.25])
    return pd.DataFrame({"y": rng.normal(np.array([-4, 0, 5])[z], np.array([1, 0.8, 1.2])[z])})
