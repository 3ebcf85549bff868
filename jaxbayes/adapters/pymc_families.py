"""PyMC's random variables as the families of this library, where it has them.

The operations of PyTensor have NumPy's parameters, which are not always those of PyMC's classes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.logprob.transforms import (
    CircularTransform,
    LogOddsTransform,
    LogTransform,
    SimplexTransform,
)
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.distributions import Distribution
from jaxbayes.supports import Support


class Family(NamedTuple):
    """A constructor, and the graph of each of its keyword arguments."""

    build: Callable[..., Distribution]
    parameters: dict[str, Variable]


TRANSFORM_SUPPORTS: dict[type, Support] = {
    LogTransform: supports.positive,
    LogOddsTransform: supports.unit_interval,
    SimplexTransform: supports.simplex,
}


def _invert_link(variable: Variable, link: str) -> Variable | None:
    """The x of `link(x)`, which stays accurate where the result rounds to 0 or 1."""
    if not (node := variable.owner):
        return None
    if isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims:
        return _invert_link(node.inputs[0], link)
    if type(getattr(node.op, "scalar_op", node.op)).__name__ != link:
        return None
    is_last_axis = link != "Softmax" or variable.ndim == 1 or node.op.axis == (variable.ndim - 1,)
    return node.inputs[0] if is_last_axis else None


def _get_probability(probs: Variable, link: str = "Sigmoid") -> dict[str, Variable]:
    logits = _invert_link(probs, link)
    return {"probs": probs} if logits is None else {"logits": logits}


def _convert_poisson(rate: Variable) -> Family:
    log_rate = _invert_link(rate, "Exp")
    return Family(dist.Poisson, {"rate": rate} if log_rate is None else {"log_rate": log_rate})


def _convert_negative_binomial(count: Variable, probs: Variable) -> Family:
    logits = _invert_link(probs, "Sigmoid")
    odds = (1 - probs) / probs if logits is None else pt.exp(-logits)
    return Family(dist.NegativeBinomial, {"mean": count * odds, "dispersion": count})


def _build_truncated_normal(loc: Any, scale: Any, low: Any, high: Any) -> Distribution:
    return dist.Truncated(dist.Normal(loc, scale), low, high)


def _map_parameters(build: Callable[..., Distribution], *names: str) -> Callable[..., Family]:
    return lambda *values: Family(build, dict(zip(names, values, strict=True)))


FAMILIES: dict[str, tuple[type | None, Callable[..., Family]]] = {
    "BernoulliRV": (None, lambda p: Family(dist.Bernoulli, _get_probability(p))),
    "BetaRV": (LogOddsTransform, _map_parameters(dist.Beta, "alpha", "beta")),
    "BetaBinomialRV": (None, _map_parameters(dist.BetaBinomial, "trials", "alpha", "beta")),
    "BinomialRV": (None, lambda n, p: Family(dist.Binomial, {"trials": n, **_get_probability(p)})),
    "CategoricalRV": (None, lambda p: Family(dist.Categorical, _get_probability(p, "Softmax"))),
    "CauchyRV": (None, _map_parameters(dist.Cauchy, "loc", "scale")),
    "DirichletRV": (SimplexTransform, _map_parameters(dist.Dirichlet, "concentration")),
    "DiscreteUniformRV": (None, _map_parameters(dist.DiscreteUniform, "low", "high")),
    "ExponentialRV": (LogTransform, lambda scale: Family(dist.Exponential, {"rate": 1 / scale})),
    "FlatRV": (None, lambda: Family(dist.Flat, {})),
    "GammaRV": (LogTransform, lambda a, scale: Family(dist.Gamma, {"shape": a, "rate": 1 / scale})),
    "HalfCauchyRV": (LogTransform, _map_parameters(dist.HalfCauchy, "scale")),
    "HalfFlatRV": (LogTransform, lambda: Family(partial(dist.Flat, supports.positive), {})),
    "HalfNormalRV": (LogTransform, lambda _, scale: Family(dist.HalfNormal, {"scale": scale})),
    "HalfStudentTRV": (LogTransform, _map_parameters(dist.HalfStudentT, "df", "scale")),
    "InvGammaRV": (LogTransform, _map_parameters(dist.InverseGamma, "shape", "scale")),
    "LaplaceRV": (None, _map_parameters(dist.Laplace, "loc", "scale")),
    "LogNormalRV": (LogTransform, _map_parameters(dist.LogNormal, "loc", "scale")),
    "LogisticRV": (None, _map_parameters(dist.Logistic, "loc", "scale")),
    "MultinomialRV": (None, _map_parameters(dist.Multinomial, "trials", "probs")),
    "MvNormalRV": (
        None,
        lambda loc, cov: Family(
            dist.MultivariateNormal, {"loc": loc, "chol": pt.linalg.cholesky(cov)}
        ),
    ),
    "NegBinomialRV": (None, _convert_negative_binomial),
    "NormalRV": (None, _map_parameters(dist.Normal, "loc", "scale")),
    "PoissonRV": (None, _convert_poisson),
    "StudentTRV": (None, _map_parameters(dist.StudentT, "df", "loc", "scale")),
    "TruncatedNormalRV": (
        transforms.Interval,
        _map_parameters(_build_truncated_normal, "loc", "scale", "low", "high"),
    ),
    "UniformRV": (transforms.Interval, _map_parameters(dist.Uniform, "low", "high")),
    "VonMisesRV": (CircularTransform, _map_parameters(dist.VonMises, "loc", "concentration")),
    "WeibullBetaRV": (LogTransform, _map_parameters(dist.Weibull, "shape", "scale")),
}
"""By the class of the operation: its default transform, and a function of its parameters."""


def is_builtin(variable: Variable) -> bool:
    return type(variable.owner.op).__module__.startswith(("pymc.", "pytensor."))


def find_family(variable: Variable, transform: Any) -> Family | None:
    """`None` if there is no such family here, or if the transform restricts its support."""
    node, name = variable.owner, type(variable.owner.op).__name__
    if name not in FAMILIES or not is_builtin(variable):
        return None
    (expected, convert), parameters = FAMILIES[name], node.op.dist_params(node)
    if transform is not None and type(transform) is not expected:
        return None
    bounds = get_bounds(variable, transform) or ()
    return convert(*parameters) if all(x is None or x in parameters for x in bounds) else None


def get_bounds(variable: Variable, transform: Any) -> tuple[Variable | None, ...] | None:
    """The ends of an interval transform."""
    is_interval = isinstance(transform, transforms.Interval)
    return tuple(transform.args_fn(*variable.owner.inputs)) if is_interval else None
