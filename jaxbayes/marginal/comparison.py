"""Whether the likelihoods of two marginal densities are comparable."""

import numpy as np

from jaxbayes.arrays import Shape
from jaxbayes.errors import InputError, format_names
from jaxbayes.marginal.density import MarginalDensity
from jaxbayes.model import LogDensity, Trace
from jaxbayes.model.checks import iterate_components
from jaxbayes.model.imputation import get_missing_name


def require_same_improper_effects(first: LogDensity, second: LogDensity) -> None:
    """An integral over an improper prior, as in REML, has a constant that depends on the design.

    Raises:
        InputError: The effects with improper priors differ in shape, or the shared data differ.
    """
    shapes = _get_improper_effect_shapes(first), _get_improper_effect_shapes(second)
    if not any(shapes):
        return
    left, right = first.joint.data, second.joint.data
    has_same_data = all(
        np.array_equal(left[name], right[name], equal_nan=True)
        for name in left.keys() & right.keys()
    )
    if shapes[0] != shapes[1] or not has_same_data:
        raise InputError(
            f"An improper prior on {format_names(shapes[0] | shapes[1])} is integrated out, as in "
            f"REML. Such likelihoods are comparable only if both fits integrate out the same fixed "
            f"effects, with the same data. Fit both models without marginalizing them."
        )


def _get_improper_effect_shapes(target: LogDensity) -> dict[str, Shape]:
    """Imputed values are exempt, because the likelihood holds their density."""
    if not isinstance(target, MarginalDensity):
        return {}
    joint = target.joint
    exempt = {*target.model.prior, *map(get_missing_name, joint.model.likelihood)}
    names = (name for name in joint.inspect_trace(_list_improper_priors) if name not in exempt)
    return {name: joint.program.variables[name].shape for name in names}


def _list_improper_priors(trace: Trace) -> list[str]:
    return [
        name
        for name in trace.model.prior
        if not all(x.is_proper for x in iterate_components(trace.distributions[name]))
    ]
