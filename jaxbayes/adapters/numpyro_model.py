"""A NumPyro model function as an `Adapter`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as numpyro_dist
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxbayes.adapters.sites import Arguments, Site
from jaxbayes.distributions.numpyro_adapter import complete_imputed_prior, convert_distribution
from jaxbayes.errors import InputError, validate_names
from jaxbayes.model.entries import EntryError

type Message = dict[str, Any]

UNSUPPORTED_PRIMITIVES = {
    "param": "is a numpyro.param, which has no prior. Use numpyro.sample, or a constant",
    "mutable": "is mutable state, which a log density cannot have",
}


@dataclass(frozen=True)
class NumPyroAdapter:
    function: Callable[..., Any]

    def complete_arguments(self, data: Arguments, ignores_unknown: bool) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return dict(data)
        known = [parameter.name for parameter in parameters]
        names = [name for name in data if name in known or not ignores_unknown]
        return {k: data[k] for k in validate_names("data", names, known, "argument of the model")}

    def get_coords(self) -> dict[str, Any]:
        return {}

    def infer_parameter_shapes(self, arguments: Arguments) -> dict[str, jax.ShapeDtypeStruct]:
        messages = self._record(handlers.substitute(substitute_fn=_create_zeros), arguments)
        latent = {name: x["value"] for name, x in messages.items() if _is_latent(x)}
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in latent.items()}

    def evaluate_sites(
        self, arguments: Arguments, parameters: Mapping[str, jax.Array]
    ) -> dict[str, Site]:
        messages = self._record(handlers.substitute(data=dict(parameters)), arguments)
        sites = {}
        for name, message in messages.items():
            try:
                sites[name] = _convert_site(message, messages)
            except InputError as error:
                raise type(error)(f"The site {name!r} cannot be converted: {error}") from None
        return sites

    def _record(self, substitution: Messenger, arguments: Arguments) -> dict[str, Message]:
        # `block` hides the model from any handlers that are active around the caller.
        with handlers.block(), handlers.trace() as messages, substitution, _RejectUnsupported():
            self.function(**arguments)
        for message in messages.values():
            _check_supported(message)
        return {k: x for k, x in messages.items() if x["type"] in ("sample", "deterministic")}


class _RejectUnsupported(Messenger):
    def process_message(self, message: Message) -> None:
        _check_supported(message)


def _check_supported(message: Message) -> None:
    if reason := UNSUPPORTED_PRIMITIVES.get(message["type"]):
        raise InputError(f"The site {message['name']!r} {reason}.")
    if message["type"] == "plate" and message["args"][1] not in (None, message["args"][0]):
        raise InputError(
            f"The plate {message['name']!r} has a subsample_size, so its log density is random. "
            f"Remove it to use all the rows."
        )


def _is_latent(message: Message) -> bool:
    return message["type"] == "sample" and not message["is_observed"]


def _create_zeros(message: Message) -> jax.Array | None:
    if not _is_latent(message) or message["value"] is not None:
        return None
    distribution = message["fn"]
    if not isinstance(distribution, numpyro_dist.Distribution):
        raise EntryError(f"The site {message['name']!r} is not a NumPyro distribution.")
    shape = distribution.shape(message["kwargs"].get("sample_shape", ()))
    return jnp.zeros(shape, int if distribution.support.is_discrete else float)


def _convert_site(message: Message, messages: Mapping[str, Message]) -> Site:
    value, scale = message["value"], message.get("scale")
    if message["type"] == "deterministic":
        if isinstance(value, Mapping):
            raise InputError("its value is a mapping. Use one numpyro.deterministic per array.")
        value = jnp.asarray(value)
        return Site("derived", value, dims=_get_dims(message, value.shape, 0))
    distribution = message["fn"]
    if np.shape(value)[-1:] == (0,) and distribution.event_shape == (0,):
        log_factor = distribution.log_prob(value)
        return Site.from_factor(log_factor if scale is None else scale * log_factor)
    value_batch = np.shape(value)[: np.ndim(value) - distribution.event_dim]
    batch_shape = np.broadcast_shapes(
        value_batch, distribution.batch_shape, getattr(scale, "shape", ())
    )
    shape = batch_shape + tuple(distribution.event_shape)
    dims = _get_dims(message, shape, distribution.event_dim)
    if _is_latent(message):
        if observed_site := _find_observed_site(message["name"], messages):
            distribution = complete_imputed_prior(distribution, observed_site["fn"])
        prior = convert_distribution(distribution.expand(batch_shape), True, scale)
        return Site("prior", prior, dims=dims)
    likelihood = convert_distribution(distribution.expand(batch_shape), False, scale)
    observed = value if np.shape(value) == shape else jnp.broadcast_to(value, shape)
    return Site("likelihood", likelihood, observed, dims)


def _find_observed_site(name: str, messages: Mapping[str, Message]) -> Message | None:
    """The observed half of a site with `obs_mask`, if `name` is its latent half."""
    stem = name.removesuffix("_unobserved")
    return messages.get(f"{stem}_observed") if stem != name and stem in messages else None


def _get_dims(message: Message, shape: tuple[int, ...], event_ndim: int) -> tuple[str | None, ...]:
    """Plates name the batch axes, and ArviZ's convention `infer={"event_dims": ...}` the rest."""
    dims: list[str | None] = [None] * len(shape)
    for frame in message.get("cond_indep_stack", ()):
        axis = len(shape) - event_ndim + frame.dim
        if axis >= 0 and shape[axis] == frame.size:
            dims[axis] = frame.name
    event_dims = list(message.get("infer", {}).get("event_dims", ()))
    return (*dims[: len(dims) - len(event_dims)], *event_dims)
