"""A `Model` whose entries are found by tracing another library's model on the data."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.adapters import arguments as codec
from jaxbayes.adapters.entries import build_dims, build_entries, create_entry, find_observations
from jaxbayes.adapters.resizing import ArgumentShapes
from jaxbayes.adapters.sites import Adapter, Arguments
from jaxbayes.adapters.tracing import SiteTrace, Slice, trace_arguments
from jaxbayes.data.containers import is_table, read_entries
from jaxbayes.data.names import make_unique_name
from jaxbayes.distributions.factor import Factor
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import Model, Values
from jaxbayes.model.checks import Constraint
from jaxbayes.model.entries import EntryError
from jaxbayes.model.model import BoundModel

CONSTRAINTS = "_arguments"
"""The derived value that keeps every argument in the data, and guards those that are not traced."""


@dataclass(frozen=True)
class Source:
    """What converts a model again for other data.

    Attributes:
        changes: The arguments of each call of `replace`.
        constants: The last arguments that the data cannot hold.
        shapes: The shapes of the others.
        keys: The entry of the data that holds each of those.
        concrete: The arrays among them that the model reads outside JAX.
    """

    adapter: Adapter
    changes: tuple[dict[str, Any], ...] = ()
    constants: Arguments = field(default_factory=dict)
    shapes: ArgumentShapes = field(default_factory=ArgumentShapes)
    keys: Mapping[str, str] = field(default_factory=dict)
    concrete: frozenset[str] = frozenset()


class ConvertedModel(Model):
    """The result of `jb.convert_numpyro_model` and `jb.convert_pymc_model`.

    It has no entries until it is given data, as by `jb.build_log_density(model, data).source`.
    """

    source: Source

    def __init__(self, source: Source, model: Model | None = None) -> None:
        super().__init__({}, prepare=_BatchPreparer(source))
        vars(self).update(vars(model) if model else {}, source=source)

    def bind_data(self, data: Any, coords: Any) -> BoundModel:
        conversion = Conversion(self.source, data)
        model = conversion.build_model()
        for changes in self.source.changes:
            model = model.replace(**changes)
        source = replace(
            self.source,
            constants=conversion.constants,
            shapes=conversion.shapes,
            keys=conversion.keys,
            concrete=frozenset(conversion.arrays.keys() - conversion.trace.arguments.keys()),
        )
        data = conversion.build_data(conversion.arrays)
        if coords is None or isinstance(coords, Mapping):
            coords = conversion.get_coords() | dict(coords or {})
        return BoundModel(ConvertedModel(source, model), data, coords)

    def rename_new_data(self, data: Any) -> Any:
        """New rows under the names of the arguments, of which an outcome may be `None`."""
        source, entries = self.source, read_entries(data)
        present = {name: x for name, x in entries.items() if x is not None}
        for name in source.constants.keys() & present.keys():
            if present[name] is not source.constants[name]:
                raise InputError(
                    f"{name!r} cannot be replaced, since the fit had it as no plain array. Fit the "
                    f"model with a NumPy array that has no missing values."
                )
        for name in source.concrete - present.keys():
            raise InputError(f"The model reads {name!r} outside JAX, so the new data need it.")
        if is_table(data) and all(source.keys.get(name, name) == name for name in present):
            return data
        return {
            source.keys.get(name, name): x
            for name, x in present.items()
            if name in source.keys or not (is_table(data) or name in source.constants)
        }

    def replace(self, **changes: Any) -> "ConvertedModel":
        """A changed copy, as from `Model.replace`. The names are checked when it gets data."""
        source = replace(self.source, changes=(*self.source.changes, changes))
        return ConvertedModel(source, super().replace(**changes) if self.entries else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedModel, (self.source,)

    def __repr__(self) -> str:
        return super().__repr__() if self.entries else f"ConvertedModel({self.source.adapter})"


class Conversion:
    """One trace of a model, and the entries of the data that it takes.

    Attributes:
        arrays: The arguments that are arrays in the data, whether or not they are traced.
        integers: Those that are Python integers.
        constants: The rest.
        keys: The entry of the data that holds each of `arrays` and `integers`.
        computed: The observations that are not simply arguments.
    """

    def __init__(self, source: Source, data: Any) -> None:
        self.adapter = source.adapter
        given, self.stored, self.is_stored = codec.split_data(read_entries(data))
        self.absent = source.shapes.find_absent(given)
        given = source.shapes.add_placeholders({**source.constants, **given})
        try:
            arguments, self.trace = self._trace_new_rows(source.shapes, given, data)
        except EntryError as error:
            if names := source.shapes.find_stale_constants(given, source.constants):
                raise EntryError(
                    f"{error} These arguments still have the fitted length: {format_names(names)}. "
                    f"To predict, fit them as NumPy arrays that have no missing values."
                ) from error
            raise
        self.arrays = codec.read_plain_arrays(arguments)
        self.integers = {
            name: int(value)
            for name, value in arguments.items()
            if isinstance(value, int | np.integer) and not isinstance(value, bool)
        }
        stored_names = self.arrays.keys() | self.integers.keys()
        self.constants = {k: x for k, x in arguments.items() if k not in stored_names}
        self.observations = find_observations(self.trace)
        self.keys = _assign_keys([*self.arrays, *self.integers], self.trace)
        self.computed = {k: x for k, x in self.observations.items() if k not in self.keys.values()}
        self.entries = build_entries(self.trace, self.observations, self.keys)

    def _trace(self, arguments: Arguments, data: Any) -> tuple[dict[str, Any], SiteTrace]:
        completed = self.adapter.complete_arguments(arguments, is_table(data))
        return trace_arguments(self.adapter, completed, converts_all=is_table(data))

    def _trace_new_rows(
        self, shapes: ArgumentShapes, given: Arguments, data: Any
    ) -> tuple[dict[str, Any], SiteTrace]:
        """Resize the integer arguments if the model fails on them or broadcasts an observation."""
        resized = shapes.resize_integers(given)
        if any(resized[name] != given.get(name) for name in shapes.integers):
            with contextlib.suppress(EntryError):
                arguments, trace = self._trace(given, data)
                if shapes.observed <= _find_observed_arguments(trace).keys():
                    return arguments, trace
            given = resized
        return self._trace(given, data)

    @property
    def shapes(self) -> ArgumentShapes:
        return ArgumentShapes(
            {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in self.arrays.items()},
            self.integers,
            observed=frozenset(k for k in self.arrays if self.keys[k] in self.observations),
        )

    def build_data(self, arrays: Arguments) -> dict[str, Any]:
        """The entries of the data, for values of `arrays` that suit the trace."""
        present = {k: x for k, x in {**arrays, **self.integers}.items() if k not in self.absent}
        data = {self.keys[name]: value for name, value in present.items()}
        for name, observation in self.computed.items():
            site = self.trace.sites[name]
            is_factor = (
                isinstance(site.result, Factor) or observation.flat.outputs is not site.observed
            )
            if name in self.stored and not is_factor:
                data[name] = self.stored[name]
            elif is_factor or not self.is_stored:
                data[name] = np.asarray(observation.evaluate(arrays))
        digests = self._compute_digests()
        return data | digests | codec.create_markers(self.keys, [*self.computed, *digests])

    def _compute_digests(self) -> dict[str, np.ndarray]:
        digests = {f"_{k}_digest": codec.compute_digest(x) for k, x in self.constants.items()}
        return {name: digest for name, digest in digests.items() if digest is not None}

    def build_model(self) -> Model:
        digests = self._compute_digests()
        fixed = {self.keys[k]: x for k, x in self.arrays.items() if k not in self.trace.arguments}
        sources = {
            name: {self.keys[k]: self.arrays[k] for k in observation.needs}
            for name, observation in self.computed.items()
            if observation.needs
        }
        needs = [key for key in self.keys.values() if key not in self.observations]
        needs += [*digests, *codec.create_markers(self.keys, [*self.computed, *digests])]
        needs += {key for arrays in sources.values() for key in arrays}
        needs += [name for name in sources if name in self.stored or not self.is_stored]
        check = partial(_build_constraints, fixed | digests, sources, self.computed, self.keys)
        derived = self.entries["derived"] | {CONSTRAINTS: create_entry(check, needs)}
        dims = build_dims(self.trace.sites, self.keys.values())
        return Model(self.entries["prior"], self.entries["likelihood"], derived, dims)

    def get_coords(self) -> dict[str, Any]:
        """The model's own labels, for the dims that still have their length."""
        lengths = {
            dim: length
            for name, site in self.trace.sites.items()
            for dim, length in zip(site.dims, self.trace.value_types[name].shape, strict=False)
        }
        return {k: x for k, x in self.adapter.get_coords().items() if lengths.get(k) == len(x)}


def _find_observed_arguments(trace: SiteTrace) -> dict[str, str]:
    """The first site that observes each traced argument unchanged."""
    observers = {id(site.observed): name for name, site in reversed(trace.sites.items())}
    return {name: observers[id(x)] for name, x in trace.arguments.items() if id(x) in observers}


def _assign_keys(names: list[str], trace: SiteTrace) -> dict[str, str]:
    """An argument that is observed takes the name of its site. No other may have a site's name."""
    keys, used = _find_observed_arguments(trace), {*trace.sites, *names}
    return {
        name: keys.get(name)
        or (make_unique_name(f"{name}_argument", used) if name in trace.sites else name)
        for name in names
    }


def _build_constraints(
    fixed: Values,
    sources: Mapping[str, Values],
    computed: Mapping[str, Slice],
    keys: Mapping[str, str],
    values: Values,
) -> list[Constraint]:
    """The trace holds what the model read as concrete values, so those cannot be replaced."""
    remedy = "Build another density, or fit each data set separately"
    constraints = [
        Constraint(
            key,
            f"unchanged, as the model reads it outside JAX. {remedy}",
            values[key],
            values[key] == expected,
        )
        for key, expected in fixed.items()
    ]
    for name in sources.keys() & values.keys():
        expected = computed[name].evaluate({k: values[keys[k]] for k in computed[name].needs})
        is_consistent = jnp.isclose(expected, values[name], equal_nan=True).all()
        constraints += [
            Constraint(
                key,
                f"unchanged, as the observation {name!r} is computed from it. {remedy}",
                values[key],
                (values[key] == original) | is_consistent,
            )
            for key, original in sorted(sources[name].items())
        ]
    return constraints


class _BatchPreparer:
    """The `prepare` of a batch. Data sets that suit the last trace are not traced again."""

    def __init__(self, source: Source) -> None:
        self.source, self.last = source, list[tuple[Arguments, Conversion]]()

    def __call__(self, data: Any) -> dict[str, Any]:
        entries = read_entries(data)
        for previous, conversion in self.last:
            changed = [name for name in entries if entries[name] is not previous.get(name)]
            arrays = codec.convert_arrays(entries, changed)
            if entries.keys() == previous.keys() and conversion.trace.accepts(changed, arrays):
                return conversion.build_data(conversion.arrays | arrays) | conversion.constants
        conversion = Conversion(self.source, data)
        self.last = [(entries, conversion)]
        return conversion.build_data(conversion.arrays) | conversion.constants
