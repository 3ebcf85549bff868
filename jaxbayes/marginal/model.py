"""`marginalize_parameters`, and the model that it returns."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any, overload

from jaxbayes.errors import InputError, as_names, format_names, validate_integer, validate_names
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.imputation import get_missing_name

MAX_NODE_COUNT = 100
"""NumPy has tested its Gauss-Hermite rules up to this degree."""


class MarginalModel(Model):
    """A model without some of its parameters; see `marginalize_parameters`.

    Attributes:
        names: The parameters that are integrated out.
        node_count: The number of quadrature nodes for each effect, or `None` for the default.
    """

    _joint: Model
    names: tuple[str, ...]
    node_count: int | None

    def __init__(self, joint: Model, names: tuple[str, ...], node_count: int | None) -> None:
        prior = {name: entry for name, entry in joint.prior.items() if name not in names}
        vars(self).update(vars(joint), data_names=joint.data_names, prior=MappingProxyType(prior))
        vars(self).update(_joint=joint, names=names, node_count=node_count)

    @property
    def joint(self) -> Model:
        return self._joint

    def transform_density(self, density: Any) -> Any:
        from jaxbayes.marginal.density import marginalize_density

        if not self.entries:
            return marginalize_parameters(density, self.names, self.node_count)
        return marginalize_density(density, self.names, self.node_count)

    def replace(self, **changes: Any) -> "MarginalModel":
        """Change the joint model, and integrate out the same parameters."""
        return marginalize_parameters(self.joint.replace(**changes), self.names, self.node_count)

    def __reduce__(self) -> tuple[Any, ...]:
        return MarginalModel, (self.joint, self.names, self.node_count)

    def __repr__(self) -> str:
        return f"{self.joint!r} with {format_names(self.names)} integrated out"


@overload
def marginalize_parameters(
    model: Model, names: str | Iterable[str], node_count: int | None = None
) -> MarginalModel: ...
@overload
def marginalize_parameters(
    model: LogDensity, names: str | Iterable[str], node_count: int | None = None
) -> LogDensity: ...
def marginalize_parameters(
    model: Model | LogDensity, names: str | Iterable[str], node_count: int | None = None
) -> MarginalModel | LogDensity:
    """The model with some parameters, the effects, integrated or summed out.

    The result is exact for effects that enter a normal distribution linearly, and for finite
    discrete ones. Others take adaptive Gauss-Hermite quadrature if they form independent blocks of
    up to three, and otherwise the Laplace approximation. `mle`, `laplace` and `sample` take the
    result, say which method was used, and recover the effects.

    Args:
        model: A `Model`, or its `LogDensity`.
        names: The parameters to remove. Their priors become part of the likelihood.
        node_count: The number of quadrature nodes for each effect. 1 is the Laplace approximation.

    Example:
        ```python
        marginal = jb.marginalize_parameters(model, "z")
        jb.mle(marginal, data).random_effects["z"]
        ```
    """
    source = model.source if isinstance(model, LogDensity) else model
    if not isinstance(source, Model):
        raise InputError(f"marginalize_parameters takes a jb.Model, not {type(source).__name__}.")
    if not (names := as_names(names)):
        raise InputError("names is empty. Name at least one parameter to integrate out.")
    if node_count is not None:
        node_count = validate_integer("node_count", node_count)
        if node_count > MAX_NODE_COUNT:
            raise InputError(f"node_count must be at most {MAX_NODE_COUNT}, not {node_count}.")
    if isinstance(source, MarginalModel):
        names, node_count = (*source.names, *names), node_count or source.node_count
        source = source.joint
    if source.entries:  # A converted model has none until it gets data.
        validate_names("names", names, [*source.prior, *map(get_missing_name, source.impute)])
    marginal = MarginalModel(source, tuple(dict.fromkeys(names)), node_count)
    return marginal.transform_density(model.joint) if isinstance(model, LogDensity) else marginal
