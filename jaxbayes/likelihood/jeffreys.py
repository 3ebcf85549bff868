"""The Jeffreys prior, p(θ) ∝ √det I(θ)."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.arrays import Numbers
from jaxbayes.distributions import Custom, Distribution, Flat
from jaxbayes.errors import InputError, format_names, validate_names
from jaxbayes.likelihood.evaluation import build_free_element_trace
from jaxbayes.likelihood.observations import compute_information_matrix
from jaxbayes.model import DensityArguments, LogDensity, Model, Program
from jaxbayes.model.entries import Entry
from jaxbayes.model.program import Variable
from jaxbayes.results.context import replace_model


@overload
def jeffreys(model: Model, names: str | Iterable[str] | None = None) -> Model: ...
@overload
def jeffreys(model: LogDensity, names: str | Iterable[str] | None = None) -> LogDensity: ...
def jeffreys(model: Any, names: str | Iterable[str] | None = None) -> Model | LogDensity:
    """The model under the Jeffreys prior, from the expected information of its likelihood.

    The old priors give shapes and supports. The new one is not normalised, and is often improper.

    Args:
        model: A `Model`; or its `LogDensity`, and then the result is a `LogDensity` too.
        names: The parameters that get the prior, jointly and given the others. By default, all.

    Example:
        ```python
        draws = jb.sample(jb.jeffreys(counts), data, seed=0)  # Gamma(sum(x) + 1/2, n)
        ```
    """
    if isinstance(model, LogDensity) and isinstance(model.source, Model):
        return replace_model(model, jeffreys(model.source, names))
    if not isinstance(model, Model) or not model.likelihood or not model.prior:
        raise InputError("The Jeffreys prior needs a jb.Model with parameters and a likelihood.")
    if model.joint is not model:
        raise InputError(
            "The Jeffreys prior needs the expected information, which a marginal likelihood lacks. "
            "Give the remaining parameters other priors."
        )
    requested = validate_names(
        "The Jeffreys prior", model.prior if names is None else names, model.prior
    )
    if not (selected := [name for name in model.entries if name in requested]):
        raise InputError("names must contain at least one parameter.")
    for name in model.prior:
        if parents := sorted(model.parents(name).intersection(selected)):
            raise InputError(
                f"The prior of {name!r} depends on {format_names(parents)}, so the likelihood does "
                f"not contain all the information. Integrate {name!r} out, or choose others with "
                f"names=."
            )
    priors = {name: _build_flat_entry(name, model.entries[name]) for name in selected}
    return model.replace(prior=priors | {selected[-1]: _build_joint_entry(model, selected)})


class Jeffreys(Custom):
    """The prior of the last of the selected parameters, which carries the density of them all."""

    def __init__(self, flat: Flat, log_density: Callable[[Array], Array]) -> None:
        self._assign(**vars(flat), density=log_density, draw=None, drawn_batch=(), traces=None)
        self._assign(is_normalized=False)

    @property
    def is_proper(self) -> bool:
        return False

    def _call_density(self, x: Numbers) -> Numbers:
        shape = self.batch_shape + self.event_shape
        log_densities = jax.vmap(self.density)(jnp.reshape(x, (-1, *shape)))
        sample_shape = x.shape[: x.ndim - len(shape)] + (1,) * len(self.batch_shape)
        return log_densities.reshape(sample_shape) / math.prod(self.batch_shape)


def _convert_to_flat(name: str, prior: Distribution) -> Flat:
    if prior.support.is_discrete:
        raise InputError(
            f"{name!r} is discrete, so it has no Jeffreys prior. Leave it out of names=."
        )
    return Flat(prior.support, prior.batch_shape + prior.event_shape)


def _build_flat_entry(name: str, entry: Entry) -> Entry:
    return Entry(partial(_build_flat_prior, name, entry), {n: n for n in entry.needs})


def _build_flat_prior(name: str, entry: Entry, /, **inputs: Any) -> Flat:
    return _convert_to_flat(name, entry(inputs))


def _build_joint_entry(model: Model, selected: list[str]) -> Entry:
    parameters = [name for name in model.prior if name != selected[-1]]
    needs = [*parameters, *model.data_names, *model.needs[selected[-1]]]
    return Entry(partial(_build_joint_prior, model, selected), {name: name for name in needs})


def _build_joint_prior(model: Model, selected: list[str], /, **inputs: Any) -> Jeffreys:
    last, fixed = selected[-1], tuple(name for name in model.prior if name not in selected)

    def log_density(x: Array) -> Array:
        values = {name: inputs[name] for name in model.prior if name != last} | {last: x}
        data = {name: inputs[name] for name in model.data_names}
        return _compute_half_log_determinant(model, values, DensityArguments(data), fixed)

    return Jeffreys(_convert_to_flat(last, model.entries[last](inputs)), log_density)


def _compute_half_log_determinant(
    model: Model, values: Any, data: Any, fixed: tuple[str, ...]
) -> Array:
    program = Program.from_model(model, {})
    priors = program.trace_constrained(values, data).distributions
    for name in model.prior:
        shape = np.shape(values[name])
        unconstrained_shape = None if name in fixed else priors[name].support.free_shape(shape)
        program.variables[name] = Variable(shape, unconstrained_shape)
    compute_trace, theta = build_free_element_trace(program, values, data)
    matrix = compute_information_matrix(
        "expected", compute_trace, program.get_slices(), theta, None, len(theta)
    )
    return jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))))
