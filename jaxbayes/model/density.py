"""A bare log density, for what is awkward to write as a `Model`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.data.reading import as_array
from jaxbayes.distributions import Flat
from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.model.entries import annotate_errors
from jaxbayes.model.model import Model
from jaxbayes.supports import Support, real


class ParameterTree(NamedTuple):
    """The nesting of the parameters of a `Density`, and the dotted name of each leaf."""

    structure: Any
    names: tuple[str, ...]

    def nest(self, values: Mapping[str, Any]) -> Any:
        return jax.tree.unflatten(self.structure, [values[name] for name in self.names])


@dataclass(frozen=True, eq=False)
class Density:
    """An unnormalised log density over a pytree of real parameters.

    Args:
        log_prob: Called as `log_prob(params, data)`, or `log_prob(params)` when there is no data.
            It returns a scalar.
        init: A pytree with the shapes of the parameters, at which the density is finite. Nested
            leaves get dotted names, such as `"layer.0.weight"`. A bare array is named `"x"`.
        supports: The support of each constrained parameter, by name. Jacobians are added for these
            alone.

    Example:
        ```python
        ring = jb.Density(lambda p: -((jnp.hypot(p["a"], p["b"]) - 3) ** 2), init={"a": 3, "b": 0})
        ```
    """

    log_prob: Callable[..., Any]
    init: Any
    supports: Mapping[str, Support] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.log_prob):
            raise InputError(f"log_prob must be a function, not {self.log_prob!r}.")
        leaves, structure = jax.tree.flatten(self.init, _is_numbers)
        names = get_named_leaves(self.init)
        leaves = [as_array(name, x).astype(float) for name, x in zip(names, leaves, strict=True)]
        supports = get_named_leaves(self.supports or {}, Support)
        vars(self).update(init=jax.tree.unflatten(structure, leaves), supports=supports)
        for name in (name for name, x in supports.items() if not isinstance(x, Support)):
            raise InputError(
                f"The support of {name!r} must be one such as jb.supports.positive, not "
                f"{supports[name]!r}."
            )
        for name in self.supports.keys() - self.start.keys():
            raise InputError(
                f"supports names {name!r}, but init does not. {format_suggestion(name, self.start)}"
            )

    @cached_property
    def start(self) -> dict[str, np.ndarray]:
        """The leaves of `init`, by name."""
        return get_named_leaves(self.init)

    @cached_property
    def model(self) -> Model:
        """Flat priors that carry the shapes and supports; `log_prob` is a factor on top of them."""
        supports = dict.fromkeys(self.start, real) | dict(self.supports)
        return Model({name: Flat(supports[name], x.shape) for name, x in self.start.items()})

    def nest(self, values: Mapping[str, Any]) -> Any:
        """Named values, put back in the structure of `init`."""
        return self.parameter_tree.nest(values)

    @cached_property
    def parameter_tree(self) -> ParameterTree:
        return ParameterTree(jax.tree.structure(self.init, _is_numbers), tuple(self.start))

    def factor(self, values: Mapping[str, Any], data: Any) -> jax.Array:
        arguments = (self.nest(values),) if data is None else (self.nest(values), data)
        try:
            with annotate_errors("log_prob(params)" if data is None else "log_prob(params, data)"):
                result = jax.numpy.asarray(self.log_prob(*arguments), float)
        except KeyError as error:
            known = [*self.start, *map(str, data if isinstance(data, Mapping) else ())]
            raise InputError(
                f"log_prob asks for {error}, which is neither in init nor among the numeric "
                f"entries of the data. {format_suggestion(str(error.args[0]), known)}"
            ) from error
        if result.size != 1:
            raise InputError(f"log_prob must return a scalar, not shape {result.shape}. Sum it.")
        return result.reshape(())


def get_named_leaves(tree: Any, leaf_type: type | None = None) -> dict[str, Any]:
    """The leaves of a pytree under dotted names. A list of numbers is one leaf."""
    is_leaf = _is_numbers if leaf_type is None else lambda node: isinstance(node, leaf_type)
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    named = {_format_path(path) or "x": x for path, x in pairs}
    if len(named) < len(pairs):
        raise InputError("Two leaves have the same dotted name. Rename a key that holds a dot.")
    return named


def get_leaf_names(tree: Any, bare: str) -> list[str]:
    """The dotted name of each leaf, or `bare` for a tree that is one leaf."""
    return [_format_path(path) or bare for path, _ in jax.tree.leaves_with_path(tree)]


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(np.isscalar(x) or _is_numbers(x) for x in node)
