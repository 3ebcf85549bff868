"""A log density on other data: of the same shapes from its trace, or of any from its model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._jaxpr.capture import is_wider
from jaxbayes._jaxpr.mapping import jit_with_one_output
from jaxbayes.arrays import are_trees_equal, get_epsilon, is_random_key, is_traced
from jaxbayes.data.alignment import match_columns
from jaxbayes.data.axes import Axes, Axis
from jaxbayes.data.containers import is_table, read_entries, read_labelled
from jaxbayes.data.reading import as_array, unwrap_data
from jaxbayes.data.trees import read_tree
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error, InputError, validate_names
from jaxbayes.model.build import build_log_density
from jaxbayes.model.capture import CapturedEntries, capture_entries
from jaxbayes.model.density import Density
from jaxbayes.model.evaluation import UserEntries
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.imputation import update_imputed_data
from jaxbayes.model.inputs import convert_entries
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.model import Model
from jaxbayes.model.raw_data import select_required_raw_data
from jaxbayes.model.trace import DensityArguments

PROBE_SCALES = (0.0, 0.3, 1.0)
"""The distances from the origin at which two densities are compared, in unconstrained units."""


def replace_data(density: LogDensity, changes: Any) -> LogDensity:
    """The work of `LogDensity.replace_data`."""
    old, labels = density.data, dict(density.coords)
    if isinstance(source := density.source, Density):
        names = read_entries(changes) if isinstance(changes, Mapping) or is_table(changes) else old
        fixed_axes = _get_fixed_axes(density, names)
        new, axes = read_tree("data", changes, fixed_axes)
        if isinstance(old, dict) and isinstance(new, dict):
            new = {k: x for k, x in new.items() if k in old} if is_table(changes) else new
            new = old | {k: new[k] for k in validate_names("replace_data", new, old, "data entry")}
    else:
        known, present = [name for name in source.data_names if name in old], read_entries(changes)
        names = [name for name in present if name in known or not is_table(changes)]
        names = validate_names("replace_data", names, known, "data entry")
        entries = {name: read_labelled(name, present[name]) for name in names}
        entries = {k: match_columns(k, x, density.columns.get(k)) for k, x in entries.items()}
        fixed_axes = _get_fixed_axes(density, names)
        arrays, axes = convert_entries(density.model, entries, labels, fixed_axes)
        _check_shapes(old, new := old | arrays)
        for name in (name for name in source.impute if name in names):
            update_imputed_data(name, new, labels)
    _check_shapes(old, new)
    arguments = density.arguments.replace(data=new, statistics=None)
    axes = fixed_axes | axes
    return replace(density, arguments=arguments, coords=labels, axes=axes, raw_data=None).validate()


def _get_fixed_axes(density: LogDensity, replaced: Any) -> dict[str, Axes]:
    """The old axes that new entries must follow: those as long as an axis of a remaining entry."""
    if not (density.axes and isinstance(density.data, dict)):
        return {}
    kept = [x for name, x in density.data.items() if name not in replaced]
    arrays = jax.tree.leaves(kept, lambda node: hasattr(node, "shape"))
    lengths = {length for array in arrays for length in array.shape}

    def release_rows(axes: Axes) -> Axes:
        rows = axes[0]
        is_free = rows.labels is not None and len(rows.labels) not in lengths
        return (Axis(rows.dim), *axes[1:]) if is_free else axes

    return {name: release_rows(x) for name, x in density.axes.items() if name in density.data}


def _check_shapes(old: Any, new: Any) -> None:
    if jax.tree.structure(old) != jax.tree.structure(new):  # type: ignore[operator]
        raise InputError(
            "replace_data cannot change the nesting of the data, the shape or sparsity of a "
            "matrix, or an entry that was given as a Python integer, which is part of the trace. "
            "Build another density, with np.array(n) for an integer that is to vary."
        )
    pairs = zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True)
    for (path, before), after in pairs:
        if before.shape != after.shape:
            raise InputError(
                f"In replace_data, {jax.tree_util.keystr(path, simple=True, separator='.')!r} has "
                f"shape {after.shape}, not {before.shape}. For other shapes, build another density."
            )


def validate_arguments(density: LogDensity) -> LogDensity:
    """A density whose concrete leaves are validated NumPy arrays of the dtypes that were traced."""
    analysis, arguments = density.analysis, density.arguments
    leaves, structure = jax.tree.flatten(arguments.data)
    nodes, entries = jax.tree.leaves(analysis.validator.data), density.program.entries
    names, needs_trace = analysis.validator.names, False
    for index, (name, node, leaf) in enumerate(zip(names, nodes, leaves, strict=True)):
        if jnp.shape(leaf) != node.shape:
            raise InputError(
                f"In this LogDensity, {name!r} has shape {jnp.shape(leaf)}, not {node.shape}. Use "
                f"a stack of densities under jax.vmap only."
            )
        leaves[index] = leaf = leaf if type(leaf) is np.ndarray else as_array(name, leaf)
        if is_wider(leaf.dtype, node.dtype):
            if not is_traced(leaf):
                with np.errstate(invalid="ignore"):
                    needs_trace |= not np.array_equal(leaf, leaf.astype(node.dtype))
            elif isinstance(entries, CapturedEntries) and not entries.accepts_dtype(
                index, leaf.dtype
            ):
                raise InputError(
                    f"{name!r} was traced as {node.dtype}, so traced values of {leaf.dtype} cannot "
                    f"replace it. Convert them, or build the density with that dtype."
                )
    data = jax.tree.unflatten(structure, leaves)
    if needs_trace:  # The integers of the first data were an accident of their values.
        return density.rebuild(
            decode_data(data, density.model.groups, density.coords), density.coords
        )
    constants = jax.tree.map(
        lambda x: x if is_traced(x) or is_random_key(x) else np.asarray(x), arguments.constants
    )
    arguments = DensityArguments(analysis.convert_data(data), constants)
    with attribute_errors(analysis.program, arguments):
        analysis.validator.validate(arguments)
    return replace(density, arguments=arguments)


def rebuild_density(
    density: LogDensity, data: Any, coords: Mapping[str, Any] | None, needs_observations: bool
) -> LogDensity:
    """The work of `LogDensity.rebuild`."""
    verify_source(density)
    return build_log_density(
        density.source, data, coords, needs_observations=needs_observations, is_prepared=True
    )


def verify_source(density: LogDensity) -> None:
    """Compare a new trace with the density's own, or values where traces cannot be compared."""
    expected = density.program.entries
    if isinstance(expected, CapturedEntries):
        sizes = {dim: len(labels) for dim, labels in density.coords.items()}
        entries = UserEntries(density.model, density.bare_density, sizes)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), density.analysis.validator.data
        )
        actual, constants = capture_entries(entries, shapes)
        has_same_constants = are_trees_equal(constants, density.arguments.constants)
        if has_same_constants and actual.get_key() == expected.get_key():
            return
        is_reproducible = actual.get_key() == capture_entries(entries, shapes)[0].get_key()
        if is_reproducible or not has_same_constants:
            raise _describe_change("the density")
    _check_probes(_compute_probes(density), _build_prepared(density.source, *_get_inputs(density)))


def reduce_density(density: LogDensity) -> tuple[Any, ...]:
    """A pickle holds the model, the data that it reads, and values that it must reproduce."""
    verify_source(density)
    raw_data = density.get_or_build(
        select_required_raw_data, lambda: select_required_raw_data(density)
    )
    metadata = {"columns": density.columns, "axes": density.axes, "raw_data": raw_data}
    probes = density.get_or_build(_compute_probes, lambda: _compute_probes(density))
    return restore_density, (density.source, *_get_inputs(density), metadata, probes)


def restore_density(
    source: Model | Density, data: Any, coords: Any, metadata: Mapping[str, Any], probes: Any
) -> LogDensity:
    """Pickles name this function, so it keeps its name and its arguments."""
    density = _build_prepared(source, data, coords)
    _check_probes(probes, density)
    return replace(density, **metadata).validate()


def _build_prepared(source: Model | Density, data: Any, coords: Any) -> LogDensity:
    return build_log_density(source, data, coords, needs_observations=False, is_prepared=True)


def _get_inputs(density: LogDensity) -> tuple[Any, dict[str, np.ndarray]]:
    return decode_data(density.data, density.model.groups, density.coords), dict(density.coords)


def decode_data(data: Any, groups: Iterable[str], coords: Mapping[str, np.ndarray]) -> Any:
    """Prepared data as `build_log_density` takes them, with labels in place of codes."""
    data = unwrap_data(data)
    labels = {name: coords[name][data[name]] for name in groups if name in data and name in coords}
    return data | labels if labels else data


def _compute_probes(density: LogDensity) -> dict[str, np.ndarray]:
    """Each term and each recorded value, at a few fixed positions."""
    program = density.program

    def evaluate(scale: jax.Array, arguments: DensityArguments) -> dict[str, jax.Array]:
        def get_value(name: str, prior: Distribution) -> jax.Array:
            shape, unconstrained = program.variables[name]
            if unconstrained is None:
                point = prior.support.interior_point(prior.event_shape)
                return jnp.broadcast_to(jnp.asarray(point, int), shape)
            return prior.support.constrain(scale * rng.normal(size=unconstrained))[0]

        rng = np.random.default_rng(0)
        trace = program.run_entries(arguments, get_value)
        observed = [*(k for k in trace.distributions if k in trace.values), *trace.factors]
        terms = {
            f"the log density of {k!r}": jnp.sum(x)
            for k, x in trace.compute_terms(observed).items()
        }
        return terms | {f"the value of {name!r}": x for name, x in trace.recorded.items()}

    compiled = program.get_or_build(_compute_probes, lambda: jit_with_one_output(evaluate))
    each = [compiled(np.asarray(scale), density.arguments) for scale in PROBE_SCALES]
    return {name: np.stack([values[name] for values in each]) for name in each[0]}


def _check_probes(expected: Mapping[str, np.ndarray], density: LogDensity) -> None:
    actual, tolerance = _compute_probes(density), get_epsilon() ** 0.6
    for name in dict.fromkeys([*expected, *actual]):
        is_comparable = (
            name in expected and name in actual and actual[name].shape == expected[name].shape
        )
        if not (
            is_comparable and np.allclose(actual[name], expected[name], tolerance, tolerance, True)
        ):
            raise _describe_change(name)


def _describe_change(subject: str) -> Error:
    return Error(
        f"The model no longer gives {subject} that it gave when this result was made: its "
        f"functions read an outer variable that has changed since. Restore that variable, or pass "
        f"it in the data and fit again. (A density that a jitted function returns keeps the model "
        f"of that function's first call.)"
    )
