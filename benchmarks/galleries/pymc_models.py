"""PyMC models. Each function of `MODELS` adds its variables to the model that is in context."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks.galleries import data

COORDS = {"site": list("abcdefgh"), "row": np.arange(data.ROW_COUNT), "term": ["level", "slope"]}


def regression():
    x, y = pm.Data("x", data.x, dims="row"), pm.Data("y", data.y, dims="row")
    mean = pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * x
    mean = pm.Deterministic("mean", mean, dims="row")
    pm.Normal("obs", mean, pm.Exponential("sigma", 1), observed=y, dims="row")


def varying_intercepts():
    group = pm.Data("group", data.group, dims="row")
    intercept = pm.Normal("intercept", pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 2), dims="site")
    mean = intercept[group] + pm.Normal("slope", 0, 2) * data.x
    pm.StudentT("y", nu=5, mu=mean, sigma=pm.HalfCauchy("sigma", 1), observed=data.y_grouped)


def correlated_effects():
    factor, _, _ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1, shape=2))
    z = pm.Normal("z", dims=("site", "term"))
    effects = pm.Deterministic("effects", z @ factor.T, dims=("site", "term"))[data.group]
    mean = effects[:, 0] + (1 + effects[:, 1]) * data.x
    pm.Normal("y", mean, pm.Gamma("sigma", 2, 2), observed=data.y_grouped)


def logistic():
    beta = pm.Normal("beta", 0, pm.LogNormal("tau", 0, 0.5), shape=3)
    pm.Bernoulli("y", logit_p=pm.Data("X", data.X) @ beta, observed=data.flags)


def negative_binomial():
    beta, dispersion = pm.Laplace("beta", 0, 2, shape=2), pm.InverseGamma("dispersion", 3, 6)
    mean = pt.exp(beta[0] + beta[1] * data.x)
    pm.NegativeBinomial("y", mu=mean, alpha=dispersion, observed=data.counts)


def zero_inflated():
    beta = pm.Normal("beta", 0, 2, shape=2)
    rate = pt.exp(beta[0] + beta[1] * pm.Data("x", data.x))
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), rate, observed=data.inflated_counts)


def ordinal():
    ordered, start = pm.distributions.transforms.ordered, [-1, 0, 1]
    cutpoints = pm.Normal("cutpoints", start, 2, transform=ordered, initval=start)
    eta = pm.Normal("slope", 0, 2) * data.x
    pm.OrderedLogistic("y", eta, cutpoints, observed=data.ratings, compute_p=False)


def truncated():
    loc, scale = pm.TruncatedNormal("loc", 0, 3, lower=-4, upper=6), pm.Uniform("scale", 0.1, 8)
    pm.Truncated("y", pm.Logistic.dist(loc, scale), lower=0, observed=data.y[data.y > 0])


def censored():
    lifetime = pm.Weibull.dist(pm.Gamma("shape", 2, 1), pm.LogNormal("scale", 1, 1))
    pm.Censored("y", lifetime, lower=None, upper=4.0, observed=data.durations)


def mixture():
    ordered = pm.distributions.transforms.ordered
    locs = pm.Normal("locs", 0, 3, shape=2, transform=ordered, initval=[-1, 1])
    weights, sigma = pm.Dirichlet("weights", [2, 2]), pm.HalfNormal("sigma", 2)
    pm.NormalMixture("y", weights, locs, sigma, observed=data.bimodal)


def gaussian_process():
    amplitude, length = pm.LogNormal("amplitude", 0, 0.5), pm.LogNormal("length", 0, 0.5)
    process = pm.gp.Marginal(cov_func=amplitude**2 * pm.gp.cov.ExpQuad(1, length))
    process.marginal_likelihood("y", data.grid[:, None], data.curve, pm.HalfNormal("noise", 1))


def missing_predictor():
    with warnings.catch_warnings(action="ignore"):
        x = pm.Normal("x", pm.Normal("mu", 0, 2), 1, observed=data.x_incomplete)
    pm.Normal("y", 1 + pm.Normal("slope", 0, 5) * x, 1, observed=data.y)


def autoregression():
    rho, sigma = pm.Normal("rho", 0, 1, shape=2), pm.HalfNormal("sigma", 1)
    initial = pm.Normal.dist(0, 2)
    pm.AR("y", rho, sigma, constant=True, init_dist=initial, observed=data.series)


def local_level():
    drift, initial = pm.LogNormal("drift", -0.7, 0.3), pm.Normal.dist(0, 1)
    level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=initial, shape=len(data.walk))
    pm.Normal("y", level, 0.3, observed=data.walk)


def potential():
    slope, sigma = pm.Flat("slope"), pm.Pareto("sigma", 2, 0.5)
    terms = pm.logp(pm.Normal.dist(slope * data.x, sigma), data.y)
    pm.Potential("weighted", (0.5 + data.group / 4) * terms)


def sum_to_zero():
    effects = pm.ZeroSumNormal("effects", pm.HalfStudentT("tau", 4, 1), dims="site")
    pm.Gumbel("y", effects[data.group], 1.5, observed=data.y_grouped)


def change_point():
    rates, length = pm.Gamma("rates", 2, 1, shape=2), len(data.events)
    is_early = np.arange(length) < pm.DiscreteUniform("switch", 0, length - 1)
    pm.Poisson("y", pt.switch(is_early, rates[0], rates[1]), observed=data.events)


def multinomial():
    pm.Multinomial("y", 30, pm.Dirichlet("shares", np.ones(3)), observed=data.tallies)


MODELS = {
    function.__name__: function
    for function in (
        *(regression, varying_intercepts, correlated_effects, logistic, negative_binomial),
        *(zero_inflated, ordinal, truncated, censored, mixture, gaussian_process),
        *(missing_predictor, autoregression, local_level, potential, sum_to_zero),
        *(change_point, multinomial),
    )
}


def build_model(name):
    with pm.Model(coords=COORDS) as model:
        MODELS[name]()
    return model
