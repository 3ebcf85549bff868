"""Entries of a model: functions whose argument names say what they need."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError, format_suggestion

REMEDIES: dict[type, str] = {
    jax.errors.TracerArrayConversionError: (
        "it passes a parameter or data to NumPy. Use jax.numpy, and wrap a NumPy array in "
        "jnp.asarray before indexing it."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "it indexes with booleans, but shapes cannot depend on values. To pick rows, use jnp.where "
        "or dist.Masked; to pick one of two values, index with .astype(int)."
    ),
    jax.errors.ConcretizationTypeError: (
        "it needs a Python number from a parameter or data, as the math module and shapes do. Use "
        "jax.numpy; a size must be a Python integer in the data."
    ),
    jax.errors.TracerBoolConversionError: (
        "it branches on a parameter or data with Python's if, and, or, min or max. Use jnp.where."
    ),
}
USER_ERRORS = (
    *(TypeError, ValueError, IndexError, AttributeError),
    *(RuntimeError, OverflowError, AssertionError),
)
"""The base classes of the errors that JAX and its libraries raise for a user's function."""


class EntryError(InputError):
    """A user's function raised an error when it was traced, transformed or run."""


@contextmanager
def annotate_errors(subject: str) -> Iterator[None]:
    """Report what goes wrong in a user's function under its name."""
    try:
        yield
    except USER_ERRORS as error:
        cause = REMEDIES.get(type(error), str(error))
        if isinstance(error, AttributeError) and "Tracer" in cause:
            cause += ". Parameters and data arrive as JAX arrays, not as pandas."
        raise EntryError(f"{subject} failed: {cause}") from error


@dataclass(frozen=True, eq=False)
class Entry:
    """A function, and the variable that each of its arguments stands for."""

    function: Callable[..., Any]
    arguments: Mapping[str, str]
    defaults: tuple[str, ...] = ()

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(self.arguments.values())

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.function(**{key: values[name] for key, name in self.arguments.items()})


class Marginals(dict[str, Distribution]):
    """A distribution for each of several variables that may depend on each other.

    Given to a `Model` as its prior, it stands for `entries()`, which keep that dependence.
    """

    def __init__(self, marginals: Mapping[str, Distribution], joint: Mapping[str, Any]) -> None:
        super().__init__(marginals)
        self.joint = {name: (marginal, joint[name]) for name, marginal in marginals.items()}

    def entries(self) -> dict[str, Any]:
        """The joint distribution, apart from any item that has since been replaced."""
        is_kept = {
            name: distribution is self[name]
            for name, (distribution, _) in self.joint.items()
            if name in self
        }
        return {name: self.joint[name][1] if is_kept.get(name) else self[name] for name in self}


def bind(function: Callable[..., Any], /, **names: str) -> Entry:
    """An entry whose arguments stand for variables with other names.

    This serves entries built in a loop, and data names that are not Python identifiers.

    Example:
        ```python
        likelihood = {
            f"y_{k}": jb.bind(lambda mu: dist.Normal(mu, 1), mu=f"mu_{k}") for k in range(3)
        }
        ```
    """
    if not callable(function):
        raise InputError(f"bind takes a function, not {function!r}.")
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if len(named) + (takes_any and bool(names)) < len(parameters):
        raise InputError(
            f"An entry must name each thing that it needs, but this one takes "
            f"{inspect.signature(function)}. Write out the arguments, or use jb.bind with **kwargs."
        )
    known = [p.name for p in named]
    for argument, name in names.items():
        if argument not in known and not takes_any:
            raise InputError(
                f"The function has no argument {argument!r}. {format_suggestion(argument, known)}"
            )
        if not isinstance(name, str):
            raise InputError(f"bind maps {argument!r} to a variable's name, not to {name!r}.")
    required = {p.name: p.name for p in named if p.default is p.empty}
    defaults = tuple(p.name for p in named if p.default is not p.empty and p.name not in names)
    return Entry(function, required | names, defaults)


def is_numpyro_distribution(value: Any) -> bool:
    """It does not import NumPyro: if the value is one of its distributions, the user has."""
    module = sys.modules.get("numpyro.distributions")
    return module is not None and isinstance(value, module.Distribution)


def as_entry(name: str, entry: Any) -> Entry:
    """A distribution, a function or a bound function, as an `Entry`."""
    if isinstance(entry, Entry):
        return entry
    if isinstance(entry, Distribution) or is_numpyro_distribution(entry):
        return Entry(lambda: entry, {})
    if isinstance(entry, type) or not callable(entry):
        raise InputError(
            f"The entry {name!r} must be a distribution, such as dist.Normal(0, 1), or a function "
            f"of the variables that it needs, not {entry!r}."
        )
    return bind(entry)
