"""The choice of the density that predicts new rows: theirs alone, or that of all the rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.data.containers import get_row_count
from jaxbayes.errors import Error, InputError, validate_names
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.entries import EntryError
from jaxbayes.model.inputs import get_column_names
from jaxbayes.results.conditioning import Selection, add_history, exclude_factors
from jaxbayes.results.context import Context
from jaxbayes.results.prediction.checks import (
    describe_row_parameter,
    validate_continuation,
    validate_given_observations,
    validate_joint_model,
    validate_separability,
)
from jaxbayes.results.prediction.densities import build_joint_density, build_new_density
from jaxbayes.results.prediction.errors import AppendRequiredError, FittedRowsChangedError
from jaxbayes.results.prediction.inputs import NewData, read_new_data
from jaxbayes.results.prediction.joint import JointModel
from jaxbayes.results.prediction.layout import RowLayout, is_unchanged, iterate_layouts
from jaxbayes.results.prediction.preparation import prepare_new_data
from jaxbayes.results.reference import Arrays
from jaxbayes.results.variables import describe_variables


@dataclass(frozen=True)
class PredictionOptions:
    """The arguments that `Draws.predict` and `Fit.predict` share."""

    new_groups: bool = False
    append: bool = False
    include_derived: str | Collection[str] = ()
    coords: Mapping[str, Any] | None = None
    redraw: str | Collection[str] = ()


class PredictionPlan(NamedTuple):
    """What to evaluate at each value of the parameters.

    Attributes:
        target: The model on the new rows, or on the fitted and new rows together.
        context: The labels and data of the new rows.
        parameters: The parameters that keep their fitted elements.
        is_standalone: Whether `target` is the model on exactly the data of `context`.
        row_count: The length of each absent observation whose distribution has no batch shape.
    """

    target: LogDensity
    context: Context
    parameters: tuple[str, ...]
    selection: Selection
    is_standalone: bool = True
    row_count: int | None = None


def plan_prediction(
    fitted: LogDensity, points: Arrays, new_data: Any, options: PredictionOptions
) -> PredictionPlan:
    """Plan the prediction of `new_data`, or of the fitted rows if that is `None`.

    Args:
        fitted: The model on the fitted data.
        points: A few values of every parameter, along a leading axis.
        new_data: The new rows, as the user holds them.
        options: The options of the call.

    Raises:
        InputError: The fitted model does not define the distribution of the new rows.
    """
    model = fitted.source
    if not isinstance(model, Model) or not model.likelihood:
        raise Error("There is nothing to predict: that needs a jb.Model with a likelihood.")
    kept = _drop_redrawn(fitted.model, options.redraw)
    arrays = [name for name in model.derived if name in describe_variables(fitted)]
    hidden = validate_names("include_derived", options.include_derived, arrays, "derived array")
    derived = tuple(name for name in arrays if name in hidden or not name.startswith("_"))
    selection = exclude_factors(fitted, Selection(derived))
    if new_data is None:
        if options.coords or options.append:
            raise InputError("coords and append describe new rows, so they need new_data.")
        return PredictionPlan(fitted, Context.from_target(fitted), kept, selection)
    kept = tuple(name for name in kept if name in model.prior)  # Imputed values belong to old rows.
    prepared = prepare_new_data(fitted, model, model.rename_new_data(new_data), options.append)
    coords, row_count = options.coords or {}, get_row_count(new_data)
    new = read_new_data(fitted, model, prepared, row_count, kept, coords, options.new_groups)
    derived = tuple(x for x in derived if new.placeholders.isdisjoint(model.parents(x)))
    selection = Selection(derived, new.covariates | selection.covariates, new.placeholders)
    errors: list[InputError] = []
    for layout in iterate_layouts(fitted, new):
        # Once changed rows prove to be coupled, no other layout may treat them as a table.
        is_coupled = any(isinstance(error, FittedRowsChangedError) for error in errors)
        if is_coupled and _replaces_rows(fitted, new, layout):
            continue
        try:
            target = _build_joint_density(fitted, new, layout, kept)
            joint = JointModel(fitted, target, new, layout, points, kept)
            plan = _plan_layout(joint, selection, options.append)
        except AppendRequiredError:
            raise
        except InputError as error:
            errors.append(error)
        else:
            validate_given_observations(joint)
            return plan
    raise errors[0]


def _replaces_rows(fitted: LogDensity, new: NewData, layout: RowLayout) -> bool:
    """Whether `layout` reads a changed array that is as long as an observation as a table."""
    lengths = {n for name in new.model.likelihood for n in np.shape(fitted.data.get(name))[:1]}
    return any(
        lengths.intersection(np.shape(fitted.data.get(name)))
        and not is_unchanged(fitted, new, name)
        for name in new.arrays.keys() - layout.axes.keys()
    )


def _build_joint_density(
    fitted: LogDensity, new: NewData, layout: RowLayout, kept: tuple[str, ...]
) -> LogDensity:
    try:
        return build_joint_density(fitted, new, layout)
    except InputError as error:
        message = f"The model fails on the fitted and new rows together. {error}"
        for name in kept if isinstance(error, EntryError) else ():
            shape = fitted.program.variables[name].shape
            if name not in new.model.dims and layout.lengths.keys() & set(shape):
                raise InputError(f"{message} {describe_row_parameter(name)}") from error
        # An error in the new rows alone has their indices, so it comes first.
        build_new_density(fitted, new, layout)
        raise InputError(message) from error


def _build_new_density(joint: JointModel) -> LogDensity:
    try:
        return build_new_density(joint.fitted, joint.new, joint.layout)
    except InputError as error:
        if joint.new.arrays.keys() - joint.target.data.keys():
            raise  # It may concern an observation, which the joint data omit.
        raise InputError(f"{error} To predict after the fitted rows, pass append=True.") from None


def _plan_layout(joint: JointModel, selection: Selection, append: bool) -> PredictionPlan:
    fitted, new, model = joint.fitted, joint.new, joint.new.model
    validate_joint_model(joint)
    data = {name: x for name, x in new.arrays.items() if name not in new.placeholders}
    if not any(map(joint.find_row_axes, joint.prefix_lengths)):
        try:
            validate_separability(joint, alone := _build_new_density(joint))
        except InputError:
            if not append:
                raise
        else:
            context = Context.from_target(alone)
            context = replace(context, data=data) if new.placeholders else context
            # The fitted elements of a parameter for each row play no part in the new rows.
            ours, theirs = alone.program.variables, joint.target.program.variables
            shared = tuple(name for name in joint.kept if ours[name] == theirs[name])
            is_standalone = not new.placeholders
            return PredictionPlan(alone, context, shared, selection, is_standalone, new.row_count)
    validate_continuation(joint)
    observed, columns = tuple(model.likelihood), get_column_names(new.axes)
    return PredictionPlan(
        add_history(joint.target, joint.history),
        Context(new.dims, new.coords, data, observed, model.groups, columns),
        (*joint.kept, *(name for name in fitted.model.prior if name not in model.prior)),
        selection._replace(starts=tuple(joint.find_starts().items())),
        is_standalone=False,
    )


def _drop_redrawn(model: Model, redraw: str | Collection[str]) -> tuple[str, ...]:
    """The parameters that are not in `redraw`, and depend on none that is."""
    redrawn = set(validate_names("redraw", redraw, model.prior))
    for name in model.needs:
        if name in model.prior and redrawn & model.parents(name):
            redrawn.add(name)
    return tuple(name for name in model.prior if name not in redrawn)
