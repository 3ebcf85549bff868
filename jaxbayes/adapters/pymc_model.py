"""A PyMC model as an `Adapter`."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.type import TensorType
from pytensor.xtensor.type import XTensorType

from jaxbayes.adapters.pymc_graph import PyMCGraph, get_input_name
from jaxbayes.adapters.pytensor_functions import create_input
from jaxbayes.adapters.sites import Arguments, Site
from jaxbayes.errors import InputError, format_names, validate_names

MAX_CACHED_GRAPHS = 8
"""A conversion takes up to a second. A prediction needs three: the old rows, the new, and both."""


class PyMCAdapter:
    """Its arguments are the `pm.Data` of the model, and the observations that are constants."""

    def __init__(self, model: pm.Model) -> None:
        if not isinstance(model, pm.Model):
            raise InputError(f"Expected a pymc.Model, not {type(model).__name__}.")
        self.model, self._graphs = model, OrderedDict[Hashable, PyMCGraph]()

    def __reduce__(self) -> tuple[Any, ...]:
        return PyMCAdapter, (self.model,)

    def __repr__(self) -> str:
        return f"PyMCAdapter({', '.join(self.model.named_vars)})"

    def complete_arguments(self, data: Arguments, ignores_unknown: bool) -> dict[str, Any]:
        defaults = {name: _get_value(x) for name, x in self._get_containers().items()}
        names = [name for name in data if name in defaults or not ignores_unknown]
        validate_names("data", names, defaults, "pm.Data or observation of the model")
        return defaults | {name: data[name] for name in names}

    def get_coords(self) -> dict[str, Any]:
        return {dim: list(x) for dim, x in self.model.coords.items() if x is not None}

    def infer_parameter_shapes(self, arguments: Arguments) -> dict[str, jax.ShapeDtypeStruct]:
        types = self._get_graph(arguments).types
        return {variable.name: types[variable.name] for variable in self.model.free_RVs}

    def evaluate_sites(
        self, arguments: Arguments, parameters: Mapping[str, jax.Array]
    ) -> dict[str, Site]:
        inputs = {get_input_name(name): value for name, value in parameters.items()}
        return self._get_graph(arguments).evaluate_sites({**arguments, **inputs})

    def _get_containers(self) -> dict[str, Variable]:
        values = {x.name: self.model.rvs_to_values[x] for x in self.model.observed_RVs}
        constants = {name: x for name, x in values.items() if isinstance(x, Constant)}
        return {
            x.name: x for x in self.model.data_vars if isinstance(x, SharedVariable)
        } | constants

    def _get_graph(self, arguments: Arguments) -> PyMCGraph:
        """The graph is converted again only for new shapes, variables or shared values."""
        containers, model = self._get_containers(), self.model
        variables = tuple(model.named_vars.values())
        if names := [x.name for x in variables if isinstance(x.type, XTensorType)]:
            raise InputError(
                f"The variables of pymc.dims cannot be converted: {format_names(names)}. Use the "
                f"classes of pymc itself, with dims=."
            )
        replacements = {
            containers[k]: _create_stand_in(k, x, containers[k]) for k, x in arguments.items()
        }
        lengths = self._get_dim_lengths(arguments)
        for x in graph_inputs([*variables, *model.rvs_to_values.values()]):
            if isinstance(x, SharedVariable) and isinstance(x.type, TensorType):
                replacements.setdefault(
                    x, pt.constant(lengths.get(x, x.get_value()), dtype=x.dtype)
                )
        key = variables, tuple((x, _get_key(y)) for x, y in replacements.items())
        if key not in self._graphs:
            values = {x: model.rvs_to_values[x] for x in model.observed_RVs}
            observed = {x: replacements.get(value, value) for x, value in values.items()}
            shared = {x: y for x, y in replacements.items() if isinstance(x, SharedVariable)}
            self._graphs[key] = PyMCGraph(model, shared, observed)
            if len(self._graphs) > MAX_CACHED_GRAPHS:
                self._graphs.popitem(last=False)
        return self._graphs[key]

    def _get_dim_lengths(self, arguments: Arguments) -> dict[Variable, int]:
        """The length variable of each dim that new data resize, as `pm.set_data` would."""
        lengths = {}
        for name, container in self._get_containers().items():
            dims = self.model.named_vars_to_dims.get(name, ())
            shapes = np.shape(_get_value(container)), np.shape(arguments[name])
            for dim, old, new in zip(dims, *shapes, strict=False):
                if dim is not None and old != new:
                    lengths[self.model.dim_lengths[dim]] = new
        return lengths


def _get_value(container: Variable) -> np.ndarray:
    return container.data if isinstance(container, Constant) else container.get_value(borrow=True)


def _create_stand_in(name: str, value: Any, container: Variable) -> Variable:
    """An input of static shape for a tracer, and a constant for any other value."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name!r} must be an array, not {type(value).__name__}.")
    if np.ndim(value) != container.ndim:
        raise InputError(f"{name!r} must have {container.ndim} axes, but has {np.ndim(value)}.")
    if isinstance(value, jax.core.Tracer):
        if value.dtype.kind == "f" and np.dtype(container.dtype).kind != "f":
            raise TypeError(f"{name!r} must hold integers, as it does in the model.")
        return create_input(name, value.shape, container.dtype)
    return pt.constant(container.type.clone(shape=np.shape(value)).filter(np.asarray(value)))


def _get_key(variable: Variable) -> Hashable:
    return variable.signature() if isinstance(variable, Constant) else variable.type
