"""The models of `benchmarks.wide` in PyMC, less the three that are written as scans."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def multilevel(X, group, y):
    covariance = {"n": 3, "eta": 2.0, "sd_dist": pm.HalfNormal.dist(1, shape=3)}
    chol, correlation, tau = pm.LKJCholeskyCov("chol", **covariance, store_in_trace=False)
    pm.Deterministic("tau", tau)
    pm.Deterministic("correlation", correlation[np.tril_indices(3, -1)])
    beta = pm.MvNormal("beta", pm.Normal("mu", 0, 2, shape=3), chol=chol, shape=(40, 3))
    pm.Bernoulli("y", logit_p=(X * beta[group]).sum(1), observed=y)


def horseshoe(X, y):
    scales = pm.HalfCauchy("tau", 0.1) * pm.HalfCauchy("local", 1, shape=100)
    beta = pm.Deterministic("beta", scales * pm.Normal("z", shape=100))
    pm.Normal("y", pm.Normal("alpha", 0, 5) + X @ beta, pm.HalfNormal("sigma", 2), observed=y)


def network(X, y):
    hidden = pt.tanh(
        X @ pm.Normal("hidden.weight", shape=(2, 8)) + pm.Normal("hidden.bias", shape=8)
    )
    mean = hidden @ pm.Normal("output.weight", shape=8) + pm.Normal("output.bias")
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)


def ordinal(X, y):
    ordered = {"transform": pm.distributions.transforms.ordered, "initval": np.arange(4) - 1.5}
    cutpoints, eta = pm.Normal("cutpoints", 0, 5, shape=4, **ordered), X @ coefficients(10)
    # Each row needs two of the cutpoints; pm.OrderedLogistic would work out all of them.
    edges = pt.concatenate([[-100.0], cutpoints, [100.0]])
    pm.Potential("y", pt.log(pt.sigmoid(edges[y + 1] - eta) - pt.sigmoid(edges[y] - eta)).sum())


def survival(X, time, censored):
    shape = pm.Gamma("shape", 2, 1)
    log_hazard = shape * (np.log(time) - pm.Normal("alpha", 0, 5) - X @ coefficients(10))
    pm.Potential("time", (~censored * (pt.log(shape) + log_hazard) - pt.exp(log_hazard)).sum())


def million(X, y):
    eta = pm.Normal("alpha", 0, 5) + np.asfortranarray(X) @ coefficients(10)
    pm.Bernoulli("y", logit_p=eta, observed=y)


def groups(group, x, y):
    effects = pm.Normal("mu", 0, 5) + pm.HalfNormal("tau") * pm.Normal("z", shape=10_000)
    log_rate = effects[group] + pm.Normal("beta", 0, 2) * x
    pm.Potential("y", (y * log_rate - pt.exp(log_rate)).sum())


def correlated(X, y):
    mean = pm.Normal("alpha", 0, 5) + X @ pm.Normal("beta", shape=300)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)


def crossed(X, subject, item, y):
    def effects(name, size):
        sigma = pm.HalfNormal(f"sigma_{name}")
        return pm.Deterministic(name, sigma * pm.Normal(f"z_{name}", shape=size))

    eta = pm.Normal("alpha", 0, 5) + X @ coefficients(3)
    eta += effects("a", 60)[subject] + effects("b", 25)[item]
    pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=pm.Gamma("dispersion", 2, 0.2), observed=y)


def coefficients(size):
    return pm.Normal("beta", 0, 2, shape=size)


MODELS = {
    f.__name__: f
    for f in (
        multilevel,
        horseshoe,
        network,
        ordinal,
        survival,
        million,
        groups,
        correlated,
        crossed,
    )
}
