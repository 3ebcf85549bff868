"""The distribution of the response given the linear predictor η, for each family and link."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.arrays import Numbers, get_namespace

type Transform = Callable[[np.ndarray], np.ndarray]


class Link(NamedTuple):
    """η = apply(μ) and μ = invert(η).

    Attributes:
        compute_log_tails: For a link of probabilities, log μ and log(1 − μ), traceable and accurate
            in the tails. The `invert` of any other link is traceable itself.
    """

    apply: Transform
    invert: Transform
    compute_log_tails: Callable[[Numbers], tuple[Numbers, Numbers]] | None = None


def _compute_normal_log_tails(eta: Numbers) -> tuple[Numbers, Numbers]:
    return dist.Normal(0, 1).log_cdf(eta), dist.Normal(0, 1).log_sf(eta)


LINKS = {
    "identity": Link(lambda mean: mean, lambda eta: eta),
    "log": Link(np.log, lambda eta: get_namespace(eta).exp(eta)),
    "inverse": Link(lambda mean: 1 / mean, lambda eta: 1 / eta),
    "sqrt": Link(np.sqrt, lambda eta: eta**2),
    "logit": Link(scipy.special.logit, scipy.special.expit, special.log_chances),
    "probit": Link(scipy.special.ndtri, scipy.special.ndtr, _compute_normal_log_tails),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: (special.log1mexp(-jnp.exp(eta)), -jnp.exp(eta)),
    ),
}
PROBABILITY_LINKS = ("logit", "probit", "cloglog")
COUNT_LINKS = ("log", "identity", "sqrt")


@dataclass(frozen=True)
class Family:
    """What a family accepts.

    Attributes:
        links: The valid links. The first is the default.
        auxiliary: The names of its parameters other than coefficients.
        domain: The valid responses, in words.
        contains: Whether each response is valid.
    """

    links: tuple[str, ...]
    auxiliary: tuple[str, ...] = ()
    domain: str = "a number"
    contains: Transform = np.isfinite


def is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.floor(y))


FAMILIES = {
    "normal": Family(("identity", "log", "inverse"), ("sigma",)),
    "student_t": Family(("identity", "log", "inverse"), ("sigma", "df")),
    "bernoulli": Family(PROBABILITY_LINKS, (), "0 or 1", lambda y: (y == 0) | (y == 1)),
    "binomial": Family(PROBABILITY_LINKS, (), "a count", is_count),
    "poisson": Family(COUNT_LINKS, (), "a count", is_count),
    "negative_binomial": Family(COUNT_LINKS, ("dispersion",), "a count", is_count),
    "gamma": Family(("log", "inverse", "identity"), ("shape",), "positive", lambda y: y > 0),
    "beta": Family(
        PROBABILITY_LINKS, ("precision",), "above 0 and below 1", lambda y: (y > 0) & (y < 1)
    ),
    "ordinal": Family(PROBABILITY_LINKS, ("thresholds",)),
}
ZERO_INFLATED_FAMILIES = ("binomial", "poisson", "negative_binomial")


def build_distribution(
    family: str, link: str, eta: Numbers, values: Mapping[str, Numbers]
) -> dist.Distribution:
    """The distribution of the response. `values` holds auxiliary parameters and `trials`."""
    compute_log_tails = LINKS[link].compute_log_tails
    if compute_log_tails is None:
        return _build_from_mean(family, link, eta, values)
    if family == "ordinal":
        if link == "logit":
            return dist.OrderedLogistic(eta, values["thresholds"])
        log_tails = compute_log_tails(values["thresholds"] - eta[..., None])
        return dist.Categorical(logits=_compute_interval_log_probs(*log_tails))
    if family == "beta":
        return dist.Beta(*(values["precision"] * jnp.exp(x) for x in compute_log_tails(eta)))
    logits = eta if link == "logit" else jnp.subtract(*compute_log_tails(eta))
    if family == "bernoulli":
        return dist.Bernoulli(logits=logits)
    return dist.Binomial(values["trials"], logits=logits)


def _build_from_mean(
    family: str, link: str, eta: Numbers, values: Mapping[str, Numbers]
) -> dist.Distribution:
    if (family, link) == ("poisson", "log"):
        return dist.Poisson(log_rate=eta)
    mean = LINKS[link].invert(eta)
    match family:
        case "normal":
            return dist.Normal(mean, values["sigma"])
        case "student_t":
            return dist.StudentT(values["df"], mean, values["sigma"])
        case "poisson":
            return dist.Poisson(mean)
        case "negative_binomial":
            return dist.NegativeBinomial(mean, values["dispersion"])
    return dist.Gamma(values["shape"], values["shape"] / mean)


def _compute_interval_log_probs(log_cdf: Numbers, log_sf: Numbers) -> Numbers:
    """The log probability of each interval between thresholds, from the smaller tail."""
    is_low = log_cdf[..., 1:] < log_sf[..., :-1]
    larger = jnp.where(is_low, log_cdf[..., 1:], log_sf[..., :-1])
    smaller = jnp.where(is_low, log_cdf[..., :-1], log_sf[..., 1:])
    inner = larger + special.log1mexp(smaller - larger)
    return jnp.concatenate([log_cdf[..., :1], inner, log_sf[..., -1:]], -1)


def compute_mean(link: str, etas: np.ndarray, thresholds: np.ndarray | None) -> np.ndarray:
    """The mean of one trial; with `thresholds`, the probability of each category on a last axis.

    `etas` holds the linear predictor, and then that of any zero inflation.
    """
    invert = LINKS[link].invert
    if thresholds is not None:
        return np.diff(invert(thresholds - etas[0][..., None]), prepend=0, append=1)
    return invert(etas[0]) * (scipy.special.expit(-etas[1]) if len(etas) > 1 else 1)
