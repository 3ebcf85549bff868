"""A model's log likelihood or log posterior, as a function to be maximized."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import information
from jaxbayes._jaxpr.compilation import is_cpu_backend, jit_for_device
from jaxbayes.arrays import get_real_dtype
from jaxbayes.errors import InputError, format_names
from jaxbayes.information.chain import is_elementwise, second_order_log_prob
from jaxbayes.model import DensityArguments, LogDensity, Program, Trace, sufficient
from jaxbayes.model.failures import call_compiled
from jaxbayes.model.packing import pack, unpack
from jaxbayes.optimize.coordinates import get_constrained_mask, get_free_labels
from jaxbayes.optimize.flat_objective import FlatObjective
from jaxbayes.optimize.lbfgs import run_lbfgs
from jaxbayes.optimize.newton import NewtonResult, run_newton
from jaxbayes.optimize.term_classification import compute_smoothed_log_prob, find_nonsmooth_terms

type ObjectiveKind = Literal["likelihood", "posterior", "unconstrained"]

MAX_DIMENSION = 10_000
# The most numbers in one array of derivatives: observations times directions.
MAX_TANGENT_COUNT = 2**25
# On a CPU, the memory for arrays much larger than this is mapped anew on each call.
MAX_CACHED_TANGENT_COUNT = 2**19
# With fewer than this, sufficient statistics and the chain rule through a family save less time
# than they take to compile.
MIN_REDUCED_TANGENT_COUNT = 20_000
# Up to this size a whole Newton run is compiled. That takes longer once, but spares each step its
# dispatch, its allocations and the work on the data alone.
MAX_COMPILED_DIMENSION = 100


class ObjectiveArguments(NamedTuple):
    """What an objective takes besides the position.

    Attributes:
        density: The arguments of the program.
        fixed: The constrained values of parameters that are fixed.
        weights: For a bootstrap, how often each row of the observations counts.
        width: If set, the corners of Laplace densities are rounded over this many scales.
    """

    density: DensityArguments
    fixed: Mapping[str, Any]
    weights: Any
    width: Any = None


@dataclass(frozen=True)
class ObjectiveFunction:
    """The pure side of an objective. It holds no data, so compiled code may keep it."""

    program: Program
    kind: ObjectiveKind
    batch_size: int

    def trace(self, position: Array, arguments: ObjectiveArguments) -> Trace:
        return self.program.trace_unconstrained(position, arguments.density, arguments.fixed)

    def compute_value(
        self, position: Array, arguments: ObjectiveArguments, derivative_order: int = 2
    ) -> Array:
        """The objective. Only its derivatives up to `derivative_order` may be taken."""
        tangent_count = len(position) if derivative_order > 1 else 0
        return self.sum_trace(self.trace(position, arguments), arguments, tangent_count)

    def sum_trace(
        self, trace: Trace, arguments: ObjectiveArguments, tangent_count: int = 0
    ) -> Array:
        weights = arguments.weights

        def compute_weighted_terms(names: list[str]) -> dict[str, Array]:
            terms = _compute_terms(trace, tangent_count, arguments.width, names)
            if weights is None:
                return terms
            rows = {name: x.reshape(len(x), -1).sum(1) for name, x in terms.items()}
            return {name: jnp.where(weights > 0, weights * x, 0.0) for name, x in rows.items()}

        total = trace.sum_terms(trace.likelihood_names, compute_weighted_terms)
        if self.kind != "likelihood":
            compute_terms = partial(_compute_terms, trace, 0, arguments.width)
            total += trace.sum_terms(trace.model.prior, compute_terms)
        return total + trace.log_jacobian if self.kind == "unconstrained" else total

    def compute_derivatives(
        self, position: Array, arguments: ObjectiveArguments, basis: Array | None
    ) -> Any:
        value = partial(self.compute_value, arguments=arguments)
        return information.expansion(value, position, basis, self.batch_size)


@dataclass(frozen=True, eq=False)
class Objective:
    """A function of the unconstrained position of a target's continuous parameters.

    Attributes:
        target: The model and its data.
        kind: `"likelihood"`; `"posterior"`, the posterior density of the constrained values; or
            `"unconstrained"`, that of the position, which has the Jacobian in it.
        fixed: Constrained values of parameters that are fixed. Every discrete one must be.
        weights: For a bootstrap, how often each row of the observations counts.
    """

    target: LogDensity
    kind: ObjectiveKind = "likelihood"
    fixed: Mapping[str, np.ndarray] = field(default_factory=dict)
    weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        if discrete := [name for name in self.target.program.discrete if name not in self.fixed]:
            raise InputError(
                f"A maximum is found by derivatives, so the discrete {format_names(discrete)} "
                f"cannot be free. Fix it with fixed=, sum it out of the model, or use jb.sample."
            )
        if self.dimension > MAX_DIMENSION:
            raise InputError(
                f"The model has {self.dimension:,} free parameters, but the Hessian is dense, and "
                f"the limit is {MAX_DIMENSION:,}. Use jb.sample."
            )

    def __reduce__(self) -> tuple[object, ...]:
        """The cached properties hold compiled functions, which cannot be pickled."""
        return Objective, (self.target, self.kind, self.fixed, self.weights)

    @cached_property
    def dimension(self) -> int:
        return self.target.program.get_dimension(self.fixed)

    @cached_property
    def arguments(self) -> ObjectiveArguments:
        """Large arrays are put on the device once. Small ones are quicker to pass each time."""
        is_reduced = self.weights is None and self.tangent_count > MIN_REDUCED_TANGENT_COUNT
        density = sufficient.attach_statistics(self.target) if is_reduced else self.target.arguments
        arrays: Any = density.get_statistics()
        # An exact fit has no maximum, but the statistics would make a smooth one of its rounding.
        statistics = {name: x for name, x in arrays.items() if not x.is_exact_fit}
        arguments = ObjectiveArguments(
            density.replace(statistics=statistics or None), dict(self.fixed), self.weights
        )
        return jax.tree.map(lambda x: jax.device_put(x) if x.size > 20_000 else x, arguments)

    @cached_property
    def function(self) -> ObjectiveFunction:
        return ObjectiveFunction(
            self.target.program, self.kind, get_tangent_batch_size(self.target)
        )

    @cached_property
    def flat(self) -> FlatObjective:
        return self._build_flat(self.arguments)

    def build_smoothed(self, width: float) -> FlatObjective:
        """The objective with the corners of Laplace densities rounded."""
        return self._build_flat(self.arguments._replace(width=np.asarray(width, get_real_dtype())))

    def _build_flat(self, arguments: ObjectiveArguments) -> FlatObjective:
        is_constrained, compiled_newton = get_constrained_mask(self.target, self.fixed), None
        # A solver's derivatives cost far more than a dispatch, and take seconds to compile again.
        if 0 < self.dimension <= MAX_COMPILED_DIMENSION and not self.has_solvers:
            batch_size = get_tangent_batch_size(self.target, is_in_loop=True)
            compiled = self.get_compiled(
                _run_packed_newton, tuple(is_constrained.tolist()), batch_size
            )
            compiled_newton = partial(_call_packed_newton, compiled, arguments)
        return FlatObjective(
            partial(
                _call_packed_derivatives, self.get_compiled(_compute_packed_derivatives), arguments
            ),
            get_free_labels(self.target, self.fixed),
            is_constrained,
            "log likelihood" if self.kind == "likelihood" else "log posterior",
            compiled_newton,
        )

    @property
    def has_solvers(self) -> bool:
        replay = self.target.program.entries.replay
        return replay is not None and replay.has_solvers

    @property
    def tangent_count(self) -> int:
        """Roughly how many numbers go into one Hessian."""
        return (_count_rows(self.target) + self.dimension) * self.dimension

    def get_compiled(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """`function(self.function, *static, ...)` under `jit`, kept with the model."""

        def build() -> Callable[..., Any]:
            return self._compile(partial(function, self.function, *static))

        program = self.target.program
        compiled = program.get_or_build((function, self.kind, *static), build)
        return partial(call_compiled, program, self.target.arguments, compiled)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jit_for_device(function, long_sums=True)

    @property
    def searches_modes(self) -> bool:
        """Whether `maximize` without `init` looks for other maxima."""
        return True

    def call(self, function: Callable[..., Any], position: Any, *more: Any) -> Any:
        """`function(self.function, position, self.arguments, *more)`, compiled, as NumPy."""
        return jax.tree.map(
            np.asarray, self.get_compiled(function)(position, self.arguments, *more)
        )

    def run_lbfgs(self, start: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """A point nearer the maximum, by L-BFGS."""
        return self.call(_run_lbfgs, start, scale)


def _compute_terms(
    trace: Trace, dimension: int, width: Array | None, names: list[str]
) -> dict[str, Array]:
    terms, corners = {}, () if width is None else find_nonsmooth_terms(trace)
    for name in names:
        family, x = trace.distributions.get(name), trace.values.get(name, 0)
        if width is not None and name in corners:
            terms[name] = compute_smoothed_log_prob(family, x, width)
        elif (
            family
            and jnp.size(x) * dimension > MIN_REDUCED_TANGENT_COUNT
            and is_elementwise(family)
        ):
            terms[name] = second_order_log_prob(family, x)
    return terms | trace.compute_terms([name for name in names if name not in terms])


def get_tangent_batch_size(target: LogDensity, is_in_loop: bool = False) -> int:
    """How many derivatives of the whole model to take together.

    Each batch reads all the data, so there are no more than four unless memory is short. A compiled
    loop maps its memory only once, and so gains nothing from small batches.
    """
    rows = _count_rows(target)
    maximum = max(MAX_TANGENT_COUNT // rows, 1)
    fastest = max(MAX_CACHED_TANGENT_COUNT // rows, math.ceil(target.program.get_dimension() / 4))
    return min(maximum, fastest) if is_cpu_backend() and not is_in_loop else maximum


def _count_rows(target: LogDensity) -> int:
    observed = [target.data[n].size for n in target.model.likelihood if n in target.data]
    return max([1, *observed, *(len(x) for x in jax.tree.leaves(target.data) if x.ndim)])


def pad_basis(basis: np.ndarray) -> np.ndarray:
    """A basis with columns of zeros added, so that one compilation serves any number."""
    size, column_count = basis.shape
    if column_count == size:
        return basis
    return np.concatenate([basis, np.zeros((size, size - column_count), get_real_dtype())], 1)


def _compute_packed_derivatives(
    function: ObjectiveFunction, position: Array, arguments: Any, basis: Array
) -> Array:
    value, gradient, curvature = function.compute_derivatives(position, arguments, basis)
    return jnp.concatenate([value[None], gradient, curvature.ravel()])


def _call_packed_derivatives(
    compiled: Any, arguments: Any, position: np.ndarray, basis: np.ndarray
) -> Any:
    size, column_count = basis.shape
    packed = np.asarray(compiled(position, arguments, pad_basis(basis)))
    return (
        packed[0],
        packed[1 : 1 + column_count],
        packed[1 + size :].reshape(size, size)[:column_count, :column_count],
    )


def _run_packed_newton(
    function: ObjectiveFunction, is_constrained: Any, batch_size: int, start: Array, arguments: Any
) -> Array:
    """One array comes back from the device much sooner than a dozen."""

    def compute_derivatives(position: Array, basis: Array) -> Any:
        return replace(function, batch_size=batch_size).compute_derivatives(
            position, arguments, basis
        )

    return pack(
        run_newton(compute_derivatives, start, is_constrained=np.array(is_constrained))._asdict()
    )


def _call_packed_newton(compiled: Any, arguments: Any, start: np.ndarray) -> NewtonResult:
    template = NewtonResult.from_start(start, len(start))._asdict()
    arrays = unpack(np.asarray(compiled(start, arguments)), template)
    return NewtonResult(*(arrays[name].astype(x.dtype) for name, x in template.items()))


def _run_lbfgs(
    function: ObjectiveFunction, start: Array, arguments: ObjectiveArguments, scale: Array
) -> Array:
    return run_lbfgs(partial(function.compute_value, arguments=arguments), start, scale)
