"""`build_log_density`: from a model and a user's data to the density that every method takes."""

from collections.abc import Mapping
from typing import Any

from jaxbayes.data.appending import copy_raw_data
from jaxbayes.data.axes import Axes, LabelledArray
from jaxbayes.data.names import check_storable_names
from jaxbayes.data.trees import read_tree
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import groups, outcomes
from jaxbayes.model.density import Density
from jaxbayes.model.dim_separation import check_dim_separation
from jaxbayes.model.evaluation import UserEntries
from jaxbayes.model.imputation import impute_missing
from jaxbayes.model.inputs import (
    Labels,
    convert_entries,
    get_column_names,
    read_coords,
    read_inputs,
)
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.model import Model
from jaxbayes.model.specialization import Specialization, specialize_model
from jaxbayes.model.trace import DensityArguments


def build_log_density(
    model: Model | Density | LogDensity,
    data: Any = None,
    coords: Mapping[str, Any] | None = None,
    *,
    needs_observations: bool = True,
    is_prepared: bool = False,
) -> LogDensity:
    """The log posterior density of a model, as a JAX function of one unconstrained vector.

    The data are validated and copied, and the entries are traced with the present values of any
    outer variables. Models with the same trace share their compiled programs.

    Args:
        model: A `Model` or a `Density`. A `LogDensity` is validated and returned.
        data: A dict, a pandas, polars or Arrow frame, or an xarray Dataset.
        coords: Labels for dims. Those of a group fix how its labels are coded.
        needs_observations: False when observations are to be simulated, and so may be absent.
        is_prepared: True when the model's `prepare` has already been applied to the data.

    Raises:
        InputError: If the model or its data are not valid.

    Example:
        ```python
        density = jb.build_log_density(counts, data)
        value, gradient = jax.value_and_grad(density)(jnp.zeros(density.dimension))
        draws = jb.sample(density, seed=0)
        ```
    """
    if isinstance(model, LogDensity):
        return _validate_prebuilt(model, data, coords, needs_observations)
    if isinstance(model, Model) and model.joint is not model:
        options = {"needs_observations": needs_observations, "is_prepared": is_prepared}
        return model.transform_density(build_log_density(model.joint, data, coords, **options))
    if not isinstance(model, Model | Density):
        raise InputError(
            f"Expected a jb.Model, a jb.Density or a jb.LogDensity, not {type(model).__name__}."
        )
    if isinstance(model, Model):
        model, data, coords = model.bind_data(data, coords)
    density, graph = (model, model.model) if isinstance(model, Density) else (None, model)
    raw_data = None
    if graph.prepare and not is_prepared:
        raw_data, data = copy_raw_data(data), graph.prepare(data)
    if density:
        entries, declared = dict[str, LabelledArray](), read_coords(graph, coords)
    else:
        graph, entries, declared = read_inputs(graph, data, coords, needs_observations)

    def specialize(labels: Labels) -> tuple[Model, Labels, dict[str, Axes], Specialization]:
        arrays, axes = (
            read_tree("data", data) if density else convert_entries(graph, entries, labels)
        )
        expanded = impute_missing(graph, arrays, labels)
        sizes = {dim: len(values) for dim, values in labels.items()}
        result = specialize_model(UserEntries(expanded, density, sizes), arrays)
        return expanded, labels, axes, result

    expanded, labels, axes, result = specialize(dict(declared))
    lookups = result.analysis.program.lookups
    changes = outcomes.find_unobserved_categories(lookups, entries, labels, declared)
    changes |= groups.find_common_labels(lookups, labels | changes, declared)
    if changes:
        expanded, labels, axes, result = specialize(declared | changes)
    analysis, constants, arrays = result
    check_storable_names(analysis.validator.names)
    outcomes.check_category_order(analysis.program.lookups, entries, labels, declared)
    ambiguity_errors = groups.check_lengths(analysis.program.lookups, labels, declared, arrays)
    check_dim_separation(graph, density, arrays, axes, labels)
    return LogDensity(
        source=density or graph,
        model=expanded,
        analysis=analysis,
        arguments=DensityArguments(analysis.convert_data(arrays), constants),
        coords=labels,
        columns=get_column_names(axes),
        axes=axes,
        ambiguity_errors=ambiguity_errors,
        raw_data=raw_data,
    ).validate()


def _validate_prebuilt(
    density: LogDensity, data: Any, coords: Any, needs_observations: bool
) -> LogDensity:
    if (data is not None and not (isinstance(data, Mapping) and not data)) or coords:
        raise InputError(
            "A LogDensity already holds its data and coords, so leave both out. To change the "
            "data, use density.replace_data(...) or build another density."
        )
    absent = [name for name in density.model.likelihood if name not in density.data]
    if needs_observations and absent:
        raise InputError(f"The log density was built without the data {format_names(absent)}.")
    return density.validate()
