"""From a model and its arrays to a program: trace it, in the dtypes that it needs."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxbayes._jaxpr.capture import NotCapturableError
from jaxbayes.arrays import are_trees_equal
from jaxbayes.errors import InputError
from jaxbayes.model.analysis import ModelAnalysis, analyze_program
from jaxbayes.model.cache import get_or_analyze
from jaxbayes.model.capture import CapturedEntries, capture_entries
from jaxbayes.model.dtypes import Dtypes, apply_dtype_changes, infer_dtypes
from jaxbayes.model.evaluation import UserEntries
from jaxbayes.model.program import Program
from jaxbayes.model.trace import Constants, DensityArguments


class Specialization(NamedTuple):
    """A program, the constants that were lifted from it, and the data that it takes."""

    analysis: ModelAnalysis
    constants: Constants
    data: Any


def specialize_model(entries: UserEntries, data: Any) -> Specialization:
    """The cached program for the present trace of a model on data of these shapes.

    The entries of a `Density`'s data that it never reads are dropped, so they are never saved.
    """
    trace = partial(_trace_model, entries, data)
    dtypes, result = infer_dtypes(trace, jax.tree.leaves(data))
    result = apply_dtype_changes(trace, dtypes, result, result.analysis.preferred_dtypes)[1]
    captured = result.analysis.program.entries
    if not (entries.density and isinstance(captured, CapturedEntries)):
        return result
    if unread := captured.get_unread_keys():
        # The function may still need the shape of such an entry, or test whether it is there.
        with suppress(InputError):
            lean = specialize_model(entries, {k: x for k, x in data.items() if k not in unread})
            is_same = captured.has_same_operations(lean.analysis.program.entries)
            return lean if is_same and are_trees_equal(lean.constants, result.constants) else result
    return result


def _trace_model(entries: UserEntries, data: Any, dtypes: Dtypes) -> Specialization:
    leaves, structure = jax.tree.flatten(data)
    avals = tuple(
        jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(dtype))
        for leaf, dtype in zip(leaves, dtypes, strict=True)
    )
    shapes = jax.tree.unflatten(structure, avals)
    program = Program.from_model(entries.model, entries.sizes, entries.density)
    try:
        captured, constants = capture_entries(entries, shapes)
    except NotCapturableError:  # It keeps calling the user's functions, and is never shared.
        analysis = analyze_program(object(), program, entries.sizes, DensityArguments(shapes))
        return Specialization(analysis, Constants(), data)
    program.entries = captured
    key = (
        captured.get_key(),
        program.model._get_key(),
        program.parameter_tree,
        (structure, tuple((x.shape, x.dtype) for x in avals)),
        frozenset(entries.sizes.items()),
    )
    arguments = DensityArguments(shapes, constants)
    analysis = get_or_analyze(key, partial(analyze_program, key, program, entries.sizes, arguments))
    return Specialization(analysis, constants, data)
