"""The conditions under which a fit defines the distribution of new rows."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbayes.arrays import Shape
from jaxbayes.data.reading import Size
from jaxbayes.errors import InputError, format_names, warn
from jaxbayes.model import LogDensity
from jaxbayes.results.prediction.comparison import (
    Prober,
    compare_elements,
    find_differences,
    take_prefix,
    take_suffix,
)
from jaxbayes.results.prediction.densities import build_replaced_density
from jaxbayes.results.prediction.errors import AppendRequiredError, FittedRowsChangedError
from jaxbayes.results.prediction.joint import JointModel, is_prefix_shape, replace_arrays
from jaxbayes.results.prediction.labels import GroupLabels
from jaxbayes.results.prediction.layout import is_unchanged


def validate_joint_model(joint: JointModel) -> None:
    """Raise unless the joint model extends the fitted one."""
    _validate_shapes(joint)
    _validate_axis_labels(joint)
    _validate_fitted_rows(joint)
    for group in joint.new.groups:
        if (np.diff(group.order) < 0).any():
            _validate_label_order(joint, group)


def validate_separability(joint: JointModel, alone: LogDensity) -> None:
    """Raise unless the new rows `alone` have the distributions that they have after the old."""
    ours, theirs = ([x.length for x in each.program.lookups] for each in (alone, joint.target))
    if len(ours) == len(theirs) and ours != theirs:
        raise InputError("An array that a group indexes is as long as the rows. Give it dims=.")
    if subject := joint.describe_difference(
        alone, take_suffix, joint.take_values(alone, take_suffix)
    ):
        raise AppendRequiredError(subject)


def validate_continuation(joint: JointModel) -> None:
    """Raise unless the joint data are known, and hold the fitted rows followed by the new."""
    for name in (name for name, axes in joint.layout.axes.items() if len(axes) > 1):
        raise InputError(
            f"The new rows depend on the fitted ones, but {name!r} changes along several axes, so "
            f"its elements between old and new rows are unknown. Pass the inputs of each row, and "
            f"compute {name!r} from them in the model."
        )
    if joint.time_order is not None:
        raise InputError(
            "With a solver, append=True needs new times that follow the fitted ones. Give the "
            "solver a fixed initial time instead."
        )


def validate_given_observations(joint: JointModel) -> None:
    """Raise if a prediction needs new elements of a parameter conditional on a new observation.

    Those elements come from their prior. If the data hold every observation that depends on them,
    the call may be meant to score them jointly, so it only warns.
    """
    new, model = joint.new, joint.new.model
    grown = {k for k, (x, y) in joint.variables.items() if k in model.prior and x.shape != y.shape}
    through = grown | model.derived.keys()
    latent = {name: grown & model._find_ancestors(name, through) for name in model.likelihood}
    present = model.likelihood.keys() & new.arrays.keys() - new.placeholders
    given = {name for name in present if not np.isnan(new.arrays[name]).all()}
    pairs = itertools.product(sorted(given), sorted(model.likelihood.keys() - new.covariates))
    message = None
    for name, predicted in pairs:
        if name != predicted and (shared := sorted(latent[name] & latent[predicted])):
            message = (
                f"{predicted!r} is not predicted conditional on the new values of {name!r}: both "
                f"depend on new elements of {format_names(shared)}, which come from the prior. To "
                f"condition on {name!r}, add the new rows to the fit, with {predicted!r} missing "
                f"and in impute=. Otherwise omit {name!r} from the new data."
            )
            if predicted not in given or name in new.covariates:
                raise InputError(message)
    if message:
        warn(message, UserWarning)


def describe_row_parameter(name: str) -> str:
    return (
        f"{name!r} has a fixed size, and may have an element for each row. Take its shape from the "
        f"data, as with .expand(len(x)), or from dims=; or for as many rows as the fit had, pass "
        f"redraw=[{name!r}]."
    )


def _validate_shapes(joint: JointModel) -> None:
    model, layout = joint.new.model, joint.layout
    for name in [*joint.kept, *model.likelihood]:
        old, new = joint.variables[name]
        if name in model.prior and not is_prefix_shape(old.shape, new.shape):
            raise _describe_shape(name, old.shape, new.shape)
        axis = -len(old.event_shape)
        if old.event_shape != new.event_shape and not (
            new.has_prefix_conditional
            and is_prefix_shape(old.shape, new.shape)
            and np.array_equal(np.delete(old.shape, axis), np.delete(new.shape, axis))
        ):
            raise InputError(
                f"The distribution of {name!r} is joint across its rows or groups, and has no "
                f"conditional for new ones given the old. List new groups in coords= when fitting."
            )
    shapes = [[x.shape for x in joint.variables[name]] for name in model.likelihood]
    lacks_rows = joint.new.row_count not in {None, *(n for _, shape in shapes for n in shape)}
    if all(old == new for old, new in shapes) and (layout.lengths or lacks_rows):
        raise InputError(
            f"The distribution of {format_names(model.likelihood)} has a fixed number of rows. "
            f"Take that number from the data, as with len(x) or an integer in the new data."
        )


def _validate_axis_labels(joint: JointModel) -> None:
    """Raise if an unlabelled axis of a parameter may follow labels that have changed."""
    fitted, unlabelled = joint.fitted, dict[int, str]()
    for name in joint.kept:
        axes = itertools.zip_longest(
            joint.variables[name][0].shape, fitted.model.dims.get(name, ())
        )
        unlabelled |= {length: name for length, dim in axes if dim not in fitted.coords}
    for entry, new_axes in joint.new.axes.items():
        matched = (*joint.layout.axes.get(entry, ()), *[1] * (entry in fitted.columns))
        for k, (axis, old) in enumerate(zip(new_axes, fitted.axes.get(entry, ()), strict=False)):
            if k in matched or not (axis.has_keys and old.has_keys):
                continue
            length = fitted.data[entry].shape[k]
            is_indexed = length == len(axis.labels) and length in unlabelled
            if is_indexed and axis.compute_digest() != old.compute_digest():
                raise InputError(
                    f"{entry!r} has other labels, or the labels of the fit in another order, and "
                    f"{unlabelled[length]!r} may have an element for each. Restore them, or give "
                    f"{unlabelled[length]!r} labelled dims=."
                )


def _validate_fitted_rows(joint: JointModel) -> None:
    """Raise if appending the new rows changes the distribution of the fitted ones.

    A changed entry that holds no rows, such as a scalar, applies on both sides.
    """
    fitted, new, layout = joint.fitted, joint.new, joint.layout
    predicted = new.model.likelihood.keys() - new.covariates
    names = (new.arrays.keys() & fitted.data.keys()) - {*layout.axes, *layout.counts, *predicted}
    names = {name for name in names if np.shape(new.arrays[name]) == np.shape(fitted.data[name])}
    changes = {name: new.arrays[name] for name in names if not is_unchanged(fitted, new, name)}
    try:
        target = _apply_changes(joint, changes)
    except InputError:
        if not new.has_new_groups:
            raise
        # An integer may be the number of groups, which the fitted rows keep.
        target = _apply_changes(
            joint, {k: x for k, x in changes.items() if not isinstance(x, Size)}
        )
    values = joint.take_values(target, take_prefix)
    imputed = target.model.prior.keys() - new.model.prior.keys()
    values |= {name: x for name, x in joint.points.items() if name in imputed}
    if subject := joint.describe_difference(target, take_prefix, values):
        raise FittedRowsChangedError(subject)
    for name in sorted(changes):
        if isinstance(changes[name], np.ndarray) and changes[name].size > 1:
            _validate_table(joint, target, name, values)
            _validate_prior_input(joint, target, name, values)


def _apply_changes(joint: JointModel, changes: Mapping[str, Any]) -> LogDensity:
    target = build_replaced_density(joint.fitted, joint.new, changes)
    for name in joint.kept:
        shape, new_shape = (x.program.variables[name].shape for x in (joint.fitted, target))
        if shape != new_shape:
            raise _describe_shape(name, shape, new_shape)
    return target


def _validate_table(
    joint: JointModel, target: LogDensity, name: str, values: dict[str, np.ndarray]
) -> None:
    """A changed array that holds no new rows must enter each fitted row through one of its own.

    With half of them replaced, each distribution is then either the old one or the new one.
    """
    model, old, new = joint.new.model, joint.fitted.data[name], target.data[name]
    users = tuple(x for x in model.likelihood if name in model.parents(x))
    has_labels = name in model.dims or any(x.has_keys for x in joint.new.axes.get(name, ()))
    fixed_dims = joint.fitted.coords.keys() - joint.new.row_dims.keys() if has_labels else set()
    for user in (x for x in users if joint.variables[x][1].shape[:1] == old.shape[:1]):
        variable = joint.variables[user][1]
        if variable.has_prefix_conditional and variable.event_shape == variable.shape:
            raise InputError(f"{name!r} has changed, but {user!r} takes no rows after the fitted.")
        for parameter in model.parents(user).intersection(joint.kept):
            is_labelled = not fixed_dims.isdisjoint(model.dims.get(parameter, ()))
            if len(old) in joint.variables[parameter][0].shape and not is_labelled:
                raise InputError(f"{name!r} has changed, but {describe_row_parameter(parameter)}")
    prober = replace(joint.prober, names=users)
    mixed, *pure = (
        prober.evaluate(replace_arrays(target, {name: x}), values).signatures
        for x in (_mix_rows(old, new), old, new)
    )
    for user in users:
        for x, *others in zip(mixed[user], *(each[user] for each in pure), strict=True):
            if not np.any([compare_elements(x, y, joint.has_solvers) for y in others], 0).all():
                raise FittedRowsChangedError(f"the distribution of {user!r}, through {name!r},")


def _validate_prior_input(
    joint: JointModel, target: LogDensity, name: str, values: dict[str, np.ndarray]
) -> None:
    """Raise if a changed array gives another prior to fitted elements, one for each of its rows.

    Those elements belong to the old rows of the array, as a latent function's values to its inputs.
    """
    model, old, new = joint.new.model, joint.fitted.data[name], target.data[name]
    users = (x for x in joint.kept if name in model.parents(x))
    if not (names := tuple(x for x in users if len(old) in joint.variables[x][0].shape)):
        return
    prober = Prober(names, joint.new.covariates)
    # A stationary kernel is unchanged if all its inputs shift, but not if half of them do.
    before, *others = (
        prober.evaluate(replace_arrays(target, {name: x}), values)
        for x in (old, new, _mix_rows(old, new))
    )
    differences = (find_differences(before, x, take_prefix, joint.has_solvers) for x in others)
    for parameter in itertools.chain(*differences):
        raise InputError(
            f"{name!r} has changed, and with it the prior of {parameter!r}, whose draws belong to "
            f"the fitted {name!r}. To resample it, pass redraw=[{parameter!r}]."
        )


def _mix_rows(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The first half of the rows of `old`, followed by the second half of those of `new`."""
    return np.concatenate([old[: (half := (len(old) + 1) // 2)], new[half:]])


def _validate_label_order(joint: JointModel, group: GroupLabels) -> None:
    """A new label belongs between fitted ones: raise unless coding it so changes nothing."""
    model, target, lengths = joint.new.model, joint.target, (group.fitted_count, len(group.labels))

    def permute(
        array: np.ndarray, old_shape: Shape, row_axes: list[int], offset: int
    ) -> np.ndarray:
        for axis, pair in enumerate(zip(old_shape, array.shape[offset:], strict=False)):
            if pair == lengths and axis not in row_axes:
                array = array.take(group.order, axis + offset)
        return array

    tables = {
        k: x for k, x in target.data.items() if k in joint.fitted.data and isinstance(x, np.ndarray)
    }
    data = {
        name: permute(x, np.shape(joint.fitted.data[name]), [*joint.layout.axes.get(name, ())], 0)
        for name, x in tables.items()
        if name not in model.likelihood
    }
    data |= {
        k: np.argsort(group.order)[tables[k]] for k in {*group.dims} & {*model.groups} & {*tables}
    }
    values = dict(joint.probe.values)
    for name in model.prior:
        values[name] = permute(
            values[name], joint.variables[name][0].shape, joint.find_row_axes(name), 1
        )
    prober = replace(joint.prober, totals=tuple(x for x in joint.prober.names if x in model.prior))
    expected = prober.evaluate(target, joint.probe.values)
    actual = prober.evaluate(replace_arrays(target, data), values)
    for name in find_differences(expected, actual, take_prefix, joint.has_solvers):
        added = format_names(map(repr, group.labels[group.fitted_count :].tolist()))
        raise InputError(
            f"A new label of {group.dims[0]!r} ({added}) sorts before a fitted one, or the fitted "
            f"labels are not sorted, and the entry {name!r} depends on their order. List all of "
            f"them in coords= when fitting, or give the new ones as a Categorical of all labels."
        )


def _describe_shape(name: str, shape: Shape, new_shape: Shape) -> InputError:
    return InputError(
        f"{name!r} has shape {shape}, but the new data need {new_shape}. To add elements from its "
        f"prior, pass new_groups=True; to resample all of it, pass redraw=[{name!r}]."
    )
