"""The log density of a model on its data: what every method works on."""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.arrays import Numbers, Shape, are_trees_equal, as_real, is_traced
from jaxbayes.data.axes import Axes
from jaxbayes.data.containers import is_dataset
from jaxbayes.errors import InputError, format_names, format_suggestion, validate_names
from jaxbayes.model.analysis import ModelAnalysis
from jaxbayes.model.density import Density, get_named_leaves
from jaxbayes.model.evaluation import UserEntries
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.model import Model
from jaxbayes.model.program import Program
from jaxbayes.model.trace import DensityArguments, Trace, Values
from jaxbayes.model.values import align_values, check_supports, convert_value


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogDensity:
    """The unnormalized log posterior density of a flat, unconstrained position.

    `jb.build_log_density` makes one. It is a pytree: the data and the numbers in the priors are
    leaves, and the traced program is static. So it works under `jit`, `vmap`, `grad` and `hessian`,
    both as a function and as an argument, and every top-level call takes it in place of
    `(model, data)`.

    A model's discrete parameters are not part of the position. Methods take their values as
    `discrete`, a dict by name.

    Attributes:
        coords: The labels along each dim that has them.
    """

    source: Model | Density
    """The model as the user gave it, with any dims that xarray data supply."""
    model: Model
    """The same as a `Model`, with a parameter for any imputed values."""
    analysis: ModelAnalysis
    arguments: DensityArguments
    coords: Mapping[str, np.ndarray]
    columns: Mapping[str, list[str]]
    """The column names of each matrix that was given as a frame."""
    axes: Mapping[str, Axes]
    """The dim names and labels of each entry of the data that had them, after alignment."""
    ambiguity_errors: Mapping[str, str]
    """For some parameters, why values that differ between elements would be ambiguous."""
    raw_data: Any = None
    """A copy of the data before `prepare`, for prediction. Files omit it."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __call__(self, position: Numbers, discrete: Values | None = None) -> Array:
        """The log density, with the Jacobian of the constraints and all normalizing constants."""
        return self._evaluate(Trace.compute_log_density, position, discrete)

    @property
    def dimension(self) -> int:
        """The length of a position."""
        return self.program.get_dimension()

    def compute_log_prior(self, position: Numbers, discrete: Values | None = None) -> Array:
        """The log prior density of a position, with the Jacobian."""
        return self._evaluate(_compute_unconstrained_log_prior, position, discrete)

    def compute_log_likelihood(self, position: Numbers, discrete: Values | None = None) -> Array:
        """The log likelihood. With `compute_log_prior` it sums to the log density."""
        return self._evaluate(Trace.compute_log_likelihood, position, discrete)

    def constrain_position(
        self, position: Numbers, discrete: Values | None = None
    ) -> dict[str, Array]:
        """The constrained value of each parameter, and each public derived value, by name."""
        values = self._evaluate(_get_recorded, position, discrete)
        return {name: values[name] for name in self.program.recorded}

    def unconstrain_values(self, values: Values) -> Array:
        """The position of constrained values of all the parameters. Derived values are ignored."""
        program, values = self.program, self.validate_values(values, "values")
        compiled = program.get_or_build(
            Program.unconstrain, lambda: jit_function(program.unconstrain)
        )
        position = compiled(values, self.arguments)
        if not is_traced(position) and not np.isfinite(position).all():
            slices = program.get_slices().items()
            names = [name for name, part in slices if not np.isfinite(position[part]).all()]
            raise InputError(
                f"In values, {format_names(names)} is on a bound of its support, which has no "
                f"finite position. Move it inside."
            )
        return position

    def replace_data(self, changes: Any) -> "LogDensity":
        """The density with other values, of the same shapes, for some entries of the data.

        It is traceable. Concrete values are validated, and groups take labels; traced values are
        not validated, and groups take codes. The model's `prepare` is not applied.
        """
        from jaxbayes.model.replacement import replace_data

        return replace_data(self, changes)

    @property
    def program(self) -> Program:
        return self.analysis.program

    @property
    def data(self) -> Any:
        return self.arguments.data

    @property
    def joint(self) -> "LogDensity":
        """The density with any marginalized parameters restored. Otherwise it is this one."""
        return self

    @property
    def bare_density(self) -> Density | None:
        return self.source if isinstance(self.source, Density) else None

    def rebuild(
        self, data: Any, coords: Mapping[str, Any] | None, *, needs_observations: bool = False
    ) -> "LogDensity":
        """The same model on prepared data of any shapes. Raises if the model has since changed."""
        from jaxbayes.model.replacement import rebuild_density

        return rebuild_density(self, data, coords, needs_observations)

    def verify_source(self) -> None:
        """Raise unless the model's functions still give this density. Call it before they run."""
        from jaxbayes.model.replacement import verify_source

        verify_source(self)

    def validate(self) -> "LogDensity":
        """The density with validated NumPy data. A JAX transformation may have replaced them."""
        if not self._cache.get(LogDensity.validate):
            from jaxbayes.model.replacement import validate_arguments

            validated = validate_arguments(self)
            validated._cache[LogDensity.validate] = True
            return validated
        return self

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """A value that depends on the data, cached with this density."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def inspect_trace[T](self, read: Callable[[Trace], T]) -> T:
        """What `read` learns from a trace in which only shapes are known, cached under `read`."""
        program, results = self.program, list[T]()

        def run(values: Values, arguments: DensityArguments) -> None:
            results.append(read(program.trace_constrained(values, arguments)))

        def build() -> T:
            jit_function(run).eval_shape(program.parameter_shapes, self.arguments)
            return results[0]

        return program.get_or_build(read, build)

    def get_labels(self, *names: str) -> list[str]:
        """A label for each element of recorded variables, such as `"a[Aitkin]"`, in C order."""
        recorded, dims = self.program.recorded, self.model.dims
        return [
            label
            for name in names
            for label in build_element_labels(
                name, recorded[name].shape, dims.get(name, ()), self.coords
            )
        ]

    def locate_element(self, key: Any, role: str) -> tuple[str, Any]:
        """The variable and the index that a name, or the label of an element, refers to."""
        recorded = self.program.recorded
        if key in recorded:
            return key, ...
        known = list(recorded)
        for name, x in recorded.items():
            if str(key).startswith(f"{name}["):
                known = self.get_labels(name)
                for normalize in (str, lambda label: label.replace(" ", "")):
                    if normalize(key) in (labels := list(map(normalize, known))):
                        return name, np.unravel_index(labels.index(normalize(key)), x.shape)
        hint = format_suggestion(key, known)
        raise InputError(f"{role} names {key!r}, which is no parameter. {hint}")

    def locate_scalar(self, key: Any, role: str) -> tuple[str, int]:
        """The same for a single element, with its flat index."""
        name, index = self.locate_element(key, role)
        recorded = self.program.recorded[name]
        flat = np.arange(recorded.size).reshape(recorded.shape)[index]
        if flat.size != 1:
            labels = format_names(self.get_labels(name))
            raise InputError(f"{role} takes one element of {name!r}: {labels}.")
        return name, flat.item()

    def validate_values(self, values: Any, role: str, *, complete: bool = True) -> dict[str, Any]:
        """Constrained values from a user, such as `at=` or `init=`, in their full shapes.

        Derived values among them are dropped. Complete, concrete values must lie in their supports.
        """
        variables = self.program.variables
        values = dict(values.data_vars) if is_dataset(values) else values
        if self.bare_density:
            values = get_named_leaves(values)
        if not isinstance(values, Mapping):
            raise InputError(f"{role} must be a dict of values by parameter name, not {values!r}.")
        validate_names(role, values.keys() - self.model.derived.keys(), variables)
        if complete and (missing := [name for name in variables if name not in values]):
            raise InputError(f"{role} has no value for {format_names(missing)}.")
        values = self.align_values({k: x for k, x in values.items() if k in variables})
        present = (name for name in variables if name in values)
        values = {k: convert_value(k, values[k], variables[k], role) for k in present}
        for name, message in self.ambiguity_errors.items() if complete else ():
            if not is_traced(values[name]) and (values[name] != values[name][0]).any():
                raise InputError(message)
        if complete and not is_traced(values, self.arguments):
            with jax.core.eval_context():
                check_supports(self.program, self.arguments, values, role)
        return values

    def align_values(self, values: Values) -> dict[str, Any]:
        """Values of variables by name, with labelled ones in the order of the model's labels."""
        return align_values(values, self.model.dims, self.coords, self.axes, self.model.groups)

    def get_initial_values(self, init: Any) -> dict[str, np.ndarray]:
        """The values where a search starts: those of `init=`, over those of a `Density`."""
        values = dict(self.bare_density.start) if self.bare_density else {}
        return (
            values if init is None else values | self.validate_values(init, "init", complete=False)
        )

    def _evaluate[T](self, read: Callable[[Trace], T], position: Any, discrete: Values | None) -> T:
        program = self.program
        position = position if isinstance(position, Array) else as_real(position)
        if position.shape != (self.dimension,):
            raise InputError(
                f"position must have shape ({self.dimension},), not {position.shape}. For a batch "
                f"of positions, use jax.vmap."
            )
        names = validate_names("discrete", discrete or (), program.discrete, "discrete parameter")
        if missing := [name for name in program.discrete if name not in names]:
            raise InputError(
                f"A position holds only continuous parameters. Give the discrete "
                f"{format_names(missing)} as in density(position, {{{missing[0]!r}: ...}})."
            )
        fixed = {
            name: convert_value(name, value, program.variables[name], "discrete")
            for name, value in self.align_values(discrete or {}).items()
        }

        def run(position: Array, arguments: DensityArguments, fixed: Values) -> T:
            return read(program.trace_unconstrained(jnp.asarray(position, float), arguments, fixed))

        if isinstance(program.entries, UserEntries):  # Under `jit`, its rules would leak tracers.
            return run(position, self.arguments, fixed)
        compiled = program.get_or_build((LogDensity, read), lambda: jit_function(run, inline=True))
        with attribute_errors(program, self.arguments):
            return compiled(position, self.arguments, fixed)

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxbayes.model.replacement import reduce_density

        return reduce_density(self)

    def __copy__(self) -> "LogDensity":
        return self

    def __deepcopy__(self, memo: Any) -> "LogDensity":
        return self

    def __repr__(self) -> str:
        return f"LogDensity(dimension={self.dimension}; {format_names(self.program.variables)})"


def _compute_unconstrained_log_prior(trace: Trace) -> Array:
    return trace.compute_log_prior() + trace.log_jacobian


def _get_recorded(trace: Trace) -> dict[str, Array]:
    return trace.recorded


class _StaticFields:
    """All of a density but its arrays. JAX compiles once for densities whose fields are equal.

    A jitted function that returns a density gives it the fields of its first call. So equality
    covers all that a model holds besides its entries, which `verify_source` checks.
    """

    def __init__(self, density: LogDensity) -> None:
        names = (x.name for x in fields(density) if x.init and x.name != "arguments")
        self.fields = {name: getattr(density, name) for name in names}
        start = density.bare_density and density.bare_density.start
        self.values = density.coords, density.columns, density.ambiguity_errors, start
        self.key = density.analysis, density.model.prepare

    def __hash__(self) -> int:
        return id(self.key[0])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _StaticFields)
            and all(map(operator.is_, self.key, other.key))
            and all(
                ours is theirs or are_trees_equal(ours, theirs)
                for ours, theirs in zip(self.values, other.values, strict=True)
            )
        )


def register_density[D: LogDensity](cls: type[D]) -> type[D]:
    """Make `LogDensity`, or a subclass, a pytree whose leaves are those of `arguments`."""
    jax.tree_util.register_pytree_node(
        cls,
        lambda density: ((density.arguments,), _StaticFields(density)),
        lambda static, children: cls(arguments=children[0], **static.fields),
    )
    return cls


register_density(LogDensity)


def build_element_labels(
    name: str, shape: Shape, dims: tuple[str, ...], coords: Mapping[str, Any]
) -> list[str]:
    """The label of each element of an array, from coordinates where its dims have them."""
    if not shape:
        return [name]
    axes = [coords.get(dim, range(n)) for n, dim in itertools.zip_longest(shape, dims)]
    return [f"{name}[{', '.join(map(str, index))}]" for index in itertools.product(*axes)]
