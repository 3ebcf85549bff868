"""The suite's posteriors in PyMC."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks.samplers import pymc_wide


def schools(y, sigma):
    z = pm.Normal("z", shape=8)
    theta = pm.Deterministic("theta", pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * z)
    pm.Normal("y", theta, sigma, observed=y)


def kidiq(X, y):
    pm.Normal("y", X @ pm.Flat("beta", shape=4), pm.HalfCauchy("sigma", 2.5), observed=y)


def diamonds(X, y):
    mean = pm.StudentT("alpha", nu=3, mu=8, sigma=10) + X @ pm.Normal("beta", shape=24)
    pm.Normal("y", mean, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def ark(X, y):
    mean = pm.Normal("alpha", 0, 10) + X @ pm.Normal("beta", 0, 10, shape=5)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y)


def wells(X, y):
    pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=7), observed=y)


def radon(county, floor, y):
    def effects(name):
        mu, sigma = pm.Normal(f"mu_{name}", 0, 10), pm.HalfNormal(f"sigma_{name}", 1)
        return pm.Deterministic(name, mu + sigma * pm.Normal(f"z_{name}", shape=85))[county]

    pm.Normal("y", effects("a") + floor * effects("b"), pm.HalfNormal("sigma_y", 1), observed=y)


def irt(y):
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=100)
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=20)
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=20)
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)


def garch(y, sigma1):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Deterministic("beta1", (1 - alpha1) * pm.Uniform("share"))
    pm.Potential("jacobian", pt.log1p(-alpha1))
    first = pt.as_tensor(sigma1**2, dtype="float64")
    rest = pytensor.scan(
        lambda shock, v, beta1: shock + beta1 * v,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], rest])), observed=y)


def gp(x, y):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    covariance = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(11)
    f = pm.Deterministic("f", pt.linalg.cholesky(covariance) @ pm.Normal("z", shape=11))
    pm.Poisson("y", pt.exp(f), observed=y)


def mixture(y):
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[k], sigma[k]), y) for k in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second).sum())


MODELS = {
    f.__name__: f for f in (schools, kidiq, diamonds, ark, wells, radon, irt, garch, gp, mixture)
}


def build_model(name, data):
    with pm.Model() as model:
        (MODELS | pymc_wide.MODELS)[name](**data)
    return model
