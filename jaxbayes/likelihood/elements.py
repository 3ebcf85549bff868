"""Values that a user gives by name or by the label of an element, as in `fixed=`."""

from collections.abc import Mapping

import numpy as np

from jaxbayes.data.reading import as_array
from jaxbayes.errors import InputError, format_names
from jaxbayes.likelihood.marginal_objective import create_objective
from jaxbayes.likelihood.observations import require_likelihood
from jaxbayes.model import LogDensity, Values
from jaxbayes.optimize import Objective
from jaxbayes.optimize.coordinates import get_coordinate_maps
from jaxbayes.optimize.objective import ObjectiveKind


def read_elements(target: LogDensity, values: Values, role: str) -> dict[str, np.ndarray]:
    """Values by name or by an element's label, as whole arrays with NaN where none is given."""
    if not isinstance(values, Mapping):
        raise InputError(f"{role} must be a dict of values by name, not {values!r}.")
    recorded = target.program.recorded
    arrays: dict[str, np.ndarray] = {}
    for key, value in values.items():
        name, index = target.locate_element(key, role)
        array = arrays.setdefault(name, np.full(recorded[name].shape, np.nan))
        value = as_array(key, target.align_values({key: value})[key])
        if value.shape not in ((), array[index].shape) or np.isnan(value).any():
            shape = array[index].shape
            raise InputError(f"In {role}, {key!r} must be numbers of shape {shape}, not {value}.")
        array[index] = value
    return arrays


def build_objective(
    target: LogDensity, kind: ObjectiveKind, fixed: Mapping[str, np.ndarray]
) -> tuple[Objective, dict[str, np.ndarray]]:
    """The objective with the fully fixed parameters bound, and the partially fixed parameters."""
    model, fixed_elements = target.model, {}
    fixed_parameters: dict[str, np.ndarray] = {}
    for name, x in fixed.items():
        if name not in model.prior:
            raise InputError(
                f"fixed names {name!r}, which is derived. Only parameters can be fixed."
            )
        if not np.isnan(x).any():
            fixed_parameters |= target.validate_values({name: x}, "fixed", complete=False)
        elif (
            name in get_coordinate_maps(target) and get_coordinate_maps(target)[name].is_elementwise
        ):
            fixed_elements[name] = x
        else:
            raise InputError(
                f"The elements of {name!r} cannot be fixed individually. Fix all of them."
            )
    if kind == "likelihood":
        require_likelihood(target)
        for name in model.prior:
            if free := sorted(model.parents(name) & model.prior.keys() - fixed_parameters.keys()):
                raise InputError(
                    f"The prior of {name!r} depends on {format_names(free)}, but maximum "
                    f"likelihood ignores priors. Integrate {name!r} out with marginalize=, fix "
                    f"{format_names(free)} with fixed=, or use jb.sample."
                )
    return create_objective(target, kind, fixed_parameters), fixed_elements
