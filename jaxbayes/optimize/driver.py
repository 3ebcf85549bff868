"""From a user's starting values to the checked maximum of an objective."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.pool import submit_task
from jaxbayes.arrays import get_real_dtype
from jaxbayes.errors import InputError, describe_first_nonfinite, format_first_index
from jaxbayes.memory import require_memory
from jaxbayes.model.unconstrain import set_constrained_values
from jaxbayes.model.values import describe_invalid_parameter
from jaxbayes.optimize.candidates import generate_fallback_starts
from jaxbayes.optimize.concavity import is_unimodal
from jaxbayes.optimize.modes import ModeSearch, find_modes, find_objective_modes
from jaxbayes.optimize.nonsmooth import find_local_maximum
from jaxbayes.optimize.objective import Objective, ObjectiveArguments, ObjectiveFunction
from jaxbayes.optimize.result import OptimizationResult, Status
from jaxbayes.optimize.rivals import add_notes, select_heaviest, select_highest

HESSIAN_COPY_COUNT = 9
"""The peak memory of a fit was 8.9 times that of its Hessian, for 2,500 parameters."""


def require_hessian_memory(objective: Objective) -> None:
    """Raise unless the dense matrices of one search fit in memory."""
    require_memory(
        HESSIAN_COPY_COUNT * objective.dimension**2 * get_real_dtype().itemsize,
        f"the dense Hessian of {objective.dimension:,} parameters",
        "Use jb.sample.",
    )


def maximize(
    objective: Objective,
    init: Any = None,
    fixed_elements: Mapping[str, np.ndarray] | None = None,
    *,
    by_mass: bool = False,
) -> OptimizationResult:
    """Find and classify the maximum of an objective.

    The status of the result is `"converged"`, `"boundary"`, `"corner"` or `"not converged"`.

    Args:
        objective: What to maximize.
        init: Constrained initial values, from a user, for some or all of the parameters. With
            them there is no search for other modes.
        fixed_elements: For each parameter an array, with NaN at its free elements.
        by_mass: Choose the mode with the most posterior mass, rather than the highest.

    Raises:
        NoMaximumError: The objective keeps rising as some parameters diverge.
        NotIdentifiedError: It is flat in some direction.
    """
    require_hessian_memory(objective)
    values, fixed_elements = objective.target.get_initial_values(init), fixed_elements or {}
    for name, x in fixed_elements.items():
        values[name] = np.where(np.isnan(x), values.get(name, np.nan), x)
    start, is_free = (
        unconstrain_values(objective, values),
        ~build_value_mask(objective, fixed_elements),
    )

    def refine(position: np.ndarray) -> OptimizationResult | None:
        position = np.where(is_free, position, start).astype(start.dtype)
        return find_local_maximum(objective, position, is_free, objective.run_lbfgs)

    searches = init is None and objective.searches_modes
    pending = _submit_search(objective, start, is_free, by_mass) if searches else None
    starts = generate_fallback_starts(start, ~build_value_mask(objective, values))
    best = next(filter(None, map(refine, starts)), None)
    if search := pending and pending.result():
        best = best or next(filter(None, (refine(mode.position) for mode in search.modes)), None)
        select = select_heaviest if by_mass else partial(select_highest, objective)
        best = best and select(search, best, refine)
        if best and search.failure:
            best = add_notes(best, [search.failure], has_rival=True)
    if best is None or best.status != Status.CONVERGED:
        _check_neighborhood(objective, best.position if best else start)
    if best is None:
        raise InputError(
            f"No starting point was found at which the {objective.flat.name} and its derivatives "
            f"are finite: {_describe_nonfinite_term(objective, start)}. Check the model, or give "
            f"values with init=."
        )
    return best.require_maximum()


def _submit_search(
    objective: Objective, start: np.ndarray, is_free: np.ndarray, by_mass: bool
) -> Future[ModeSearch] | None:
    """Search for modes in a thread, so that its program compiles beside that of Newton's method."""
    target, fixed = objective.target, objective.fixed
    if not is_free.any() or is_unimodal(
        target, "unconstrained" if by_mass else objective.kind, fixed
    ):
        return None
    rng = np.random.default_rng(0)
    if by_mass:
        return submit_task(partial(find_modes, target, rng, fixed))
    objective.arguments  # noqa: B018 (both threads would otherwise compute this cached property)
    return submit_task(partial(find_objective_modes, objective, rng, start, is_free))


def _check_neighborhood(objective: Objective, position: np.ndarray) -> None:
    """Raise if a solver fails beside a point, or if the model is invalid all around it."""
    target, step = objective.target, np.random.default_rng(0).uniform(1e-4, 1e-3, len(position))
    points = position + step, position - step
    if invalid := [point for point in points if objective.flat.compute_value(point) == -np.inf]:
        arguments = target.program, target.arguments, invalid[0], objective.fixed
        if (cause := describe_invalid_parameter(*arguments)) and len(invalid) == len(points):
            raise InputError(f"{cause} Check that entry of the model.")


def unconstrain_values(objective: Objective, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The position of constrained values. It is zero where they are absent or NaN."""
    if not values and not objective.fixed:
        return np.zeros(objective.dimension, get_real_dtype())
    position, is_outside = objective.call(_unconstrain, dict(values))
    for name, is_bad in is_outside.items():
        if is_bad.any():
            raise InputError(
                f"The value given for {format_first_index(name, is_bad)} is outside its support."
            )
    if not np.isfinite(position).all():
        raise InputError(
            f"The value given for {objective.flat.format_labels(~np.isfinite(position))} is "
            f"at an end of its support. Move it inside."
        )
    return position


def _unconstrain(
    function: ObjectiveFunction, values: Mapping[str, Array], arguments: ObjectiveArguments
) -> Any:
    program, fixed = function.program, arguments.fixed
    origin = jnp.zeros(program.get_dimension(fixed))
    position, trace = set_constrained_values(
        program, origin, arguments.density, values, fixed, lambda k, _: fixed[k]
    )
    distributions = trace.distributions
    return position, {
        name: ~distributions[name].support.contains(x) for name, x in trace.parameters.items()
    }


def build_value_mask(objective: Objective, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The coordinates for which there is a value."""
    has_value = np.zeros(objective.dimension, bool)
    for name, part in objective.target.program.get_slices(objective.fixed).items():
        if name in values:
            is_number = ~np.isnan(values[name]).ravel()
            has_value[part] = is_number.all() or is_number
    return has_value


def _describe_nonfinite_term(objective: Objective, position: np.ndarray) -> str:
    if term := describe_first_nonfinite(objective.call(_compute_terms, position)):
        return term
    _, gradient, curvature = objective.flat.compute_derivatives(position, np.eye(len(position)))
    is_bad = ~np.isfinite(gradient if not np.isfinite(gradient).all() else curvature.diagonal())
    labels = objective.flat.format_labels(is_bad | ~is_bad.any())
    return f"a derivative with respect to {labels} is not"


def _compute_terms(
    function: ObjectiveFunction, position: Array, arguments: ObjectiveArguments
) -> dict[str, Array]:
    trace = function.trace(position, arguments)
    priors = () if function.kind == "likelihood" else trace.model.prior
    return trace.compute_terms([*priors, *trace.likelihood_names])
