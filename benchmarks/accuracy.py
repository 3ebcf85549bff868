"""How many effective draws a run gave, and whether they are right. ArviZ is the judge."""

import math

import numpy as np
from arviz_stats.base import array_stats

AXES = {"chain_axis": 0, "draw_axis": 1}
TOLERANCE = 5
"""A mean or sd this many Monte Carlo standard errors from the reference makes a run wrong."""

REPORTED = {
    "schools": ["mu", "tau", "theta"],
    "kidiq": ["beta", "sigma"],
    "diamonds": ["alpha", "beta", "sigma"],
    "ark": ["alpha", "beta", "sigma"],
    "wells": ["beta"],
    "radon": ["sigma_y", "sigma_a", "sigma_b", "mu_a", "mu_b", "a", "b"],
    "irt": ["sigma_theta", "sigma_a", "sigma_b", "mu_b", "theta", "a", "b"],
    "garch": ["mu", "alpha0", "alpha1", "beta1"],
    "gp": ["rho", "alpha", "f"],
    "mixture": ["mu", "sigma", "theta"],
    "multilevel": ["mu", "tau", "correlation", "beta"],
    "horseshoe": ["alpha", "sigma", "tau", "beta"],
    "volatility": ["mu", "phi", "sigma", "h"],
    "hmm": ["transition", "mu", "sigma"],
    "ode": ["rates", "start", "sigma"],
    "network": ["log_density", "prediction", "sigma"],
    "ordinal": ["beta", "cutpoints"],
    "survival": ["alpha", "beta", "shape"],
    "million": ["alpha", "beta"],
    "groups": ["mu", "tau", "beta", "z"],
    "correlated": ["alpha", "beta", "sigma"],
    "crossed": ["alpha", "beta", "dispersion", "sigma_a", "sigma_b", "a", "b"],
}
"""The variables on which each posterior is judged. Where there is a reference, it holds these."""
MOST_ELEMENTS = 300
"""A longer vector is judged on this many evenly spaced elements: ArviZ takes one at a time."""


def reported(draws, posterior, data):
    """The arrays on which a run is judged, by name."""
    if posterior == "network":
        from benchmarks.wide import network_summaries

        draws = network_summaries(draws, data)
    arrays = {name: np.asarray(draws[name]) for name in REPORTED[posterior]}
    return {
        name: x[:, :, :: math.ceil(x.shape[2] / MOST_ELEMENTS)] if x.ndim > 2 else x
        for name, x in arrays.items()
    }


def least_ess(draws, posterior):
    return compute_min_ess(draws, REPORTED[posterior])


def compute_min_ess(draws, names):
    """The minimum of bulk ESS and the ESS of the squared deviation, over all elements."""
    arrays = [np.asarray(draws[name]) for name in names]
    sizes = [np.min(array_stats.ess(x, **AXES, method=m)) for x in arrays for m in ("bulk", "sd")]
    return float(np.min(sizes))


def moments(draws):
    """Means, sds and their Monte Carlo errors as lists, in the form of a reference."""
    return {
        name: {"mean": x.mean(axis=(0, 1)).tolist(), "sd": x.std(axis=(0, 1)).tolist()}
        | {f"mcse_{m}": array_stats.mcse(x, **AXES, method=m).tolist() for m in ("mean", "sd")}
        for name, x in draws.items()
    }


def worst_error(draws, reference):
    """The largest gap from a reference mean or sd, in combined Monte Carlo standard errors."""
    errors = [0.0]
    for name, truth in (reference or {}).items():
        found = moments({name: np.asarray(draws[name], float)})[name]
        for moment in ("mean", "sd"):
            mcse = np.hypot(found[f"mcse_{moment}"], truth[f"mcse_{moment}"])
            errors.append(np.max(np.abs(np.subtract(found[moment], truth[moment])) / mcse))
    return float(np.max(errors))
