"""One model fitted to many data sets, a block at a time in one vectorized program.

Compiled Newton iterations solve the data sets that have a regular maximum. Each of the others gets
the full search and diagnosis of a single fit.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes._jaxpr.mapping import map_in_batches
from jaxbayes.errors import Error, InputError, validate_names
from jaxbayes.likelihood.delta import DeltaMethod, compute_variances
from jaxbayes.memory import require_memory
from jaxbayes.model import LogDensity
from jaxbayes.model.packing import flatten_values, pack, unpack
from jaxbayes.optimize import Objective, OptimizationResult, run_newton
from jaxbayes.optimize.driver import require_hessian_memory
from jaxbayes.optimize.nonsmooth import find_local_maximum
from jaxbayes.optimize.objective import MAX_TANGENT_COUNT, ObjectiveArguments, ObjectiveFunction
from jaxbayes.optimize.result import SUCCESS_STATUSES
from jaxbayes.optimize.screening import SharedCandidates, compare_starts
from jaxbayes.results.fit import Refits

MAX_REPLICATE_EVALUATIONS = 40
"""A replicate starts near its maximum, where Newton's method needs fewer than ten evaluations."""
REPLICATE_OVERHEAD_BYTES = 128
"""A replicate's key, index, objective value, status and message."""
CPU_BLOCK_TANGENTS = 2**18
"""A block of this many derivatives stays in a CPU's cache. An accelerator takes more."""
MIN_ROW_TANGENTS = 512
"""Bounds the block size where the state of the search outweighs the derivatives."""
MAX_SOLVER_BLOCK_SIZE = 16
"""A solver's cost is not in its rows, and every data set of a block waits for the slowest."""

type Columns = dict[str, np.ndarray]
"""Results by name, with a leading axis of data sets."""


class Variant(NamedTuple):
    """How one data set differs from the original: replaced data, and weights on the rows."""

    data: Mapping[str, Array]
    weights: Any = None


type BuildVariant = Callable[[ObjectiveFunction, ObjectiveArguments, Any, Any], Variant]
"""`build_variant(function, arguments, setting, row)`, traced for one row of the inputs."""


class Summarizer(Protocol):
    """What is kept of each maximum. It is hashable, because it selects the compiled program."""

    def summarize_regular(
        self,
        function: ObjectiveFunction,
        arguments: ObjectiveArguments,
        position: Array,
        root: Array,
    ) -> dict[str, Array]:
        """Traced. A false `"is_regular"` among the results sends the data set to the search."""

    def summarize_irregular(self, objective: Objective, maximum: OptimizationResult) -> Columns:
        """The same results on the host, for a maximum whose status is in `SUCCESS_STATUSES`."""


@dataclass(frozen=True)
class EstimateSummarizer:
    """The flattened estimates and observed standard errors of some recorded variables."""

    names: tuple[str, ...]

    def summarize_regular(
        self,
        function: ObjectiveFunction,
        arguments: ObjectiveArguments,
        position: Array,
        root: Array,
    ) -> dict[str, Array]:
        def compute_values(position: Array) -> Array:
            recorded = function.trace(position, arguments).recorded
            return pack({name: recorded[name] for name in self.names})

        variance = compute_variances(compute_values, position, root, function.batch_size)
        return {"estimate": compute_values(position), "stderr": jnp.sqrt(variance)}

    def summarize_irregular(self, objective: Objective, maximum: OptimizationResult) -> Columns:
        delta_method = DeltaMethod(objective, maximum)
        results = {
            "estimate": delta_method.values,
            "stderr": delta_method.compute_stderr(self.get_root(delta_method)),
        }
        return {key: flatten_values({n: x[n] for n in self.names}) for key, x in results.items()}

    def get_root(self, delta_method: DeltaMethod) -> np.ndarray:
        """A corner has no observed information, so use the expected one where that exists."""
        if delta_method.maximum.status == "corner":
            with contextlib.suppress(Error):
                return delta_method.compute_root("expected")
        return delta_method.maximum.root


@dataclass(frozen=True, eq=False)
class Refitter:
    """What all the data sets share.

    Attributes:
        objective: The objective of the original data.
        is_free: The coordinates that are optimized.
        build_variant: Makes a data set from a row of the inputs. If `None`, the row is the data.
        setting: Arrays that `build_variant` takes.
        names: The recorded variables that `refit_replicates` keeps.
        candidates: Further starts. A data set in which they reach another maximum is searched.
    """

    objective: Objective
    is_free: np.ndarray
    build_variant: BuildVariant | None = None
    setting: Any = None
    names: tuple[str, ...] = ()
    candidates: SharedCandidates | None = None

    def refit_replicates(self, start: np.ndarray, rows: Any) -> Refits:
        """Fit one replicate for each of `rows`, as in `run`, from the position `start`."""
        shapes = {name: self.objective.target.program.recorded[name] for name in self.names}
        results = self.run(
            np.broadcast_to(start, (len(jax.tree.leaves(rows)[0]), len(start))),
            rows,
            EstimateSummarizer(self.names),
            lambda _, objective: find_local_maximum(objective, start, self.is_free),
            MAX_REPLICATE_EVALUATIONS,
        )
        estimate, stderr = (unpack(results[key], shapes) for key in ("estimate", "stderr"))
        return Refits(estimate, stderr, results["status"].astype(str))

    def run(
        self,
        starts: np.ndarray,
        rows: Any,
        summarizer: Summarizer,
        search: Callable[[int, Objective], OptimizationResult | None],
        max_evaluations: int,
        needs_search: np.ndarray | None = None,
    ) -> Columns:
        """Fit every data set.

        Args:
            starts: The initial position of each data set.
            rows: A pytree of arrays with a leading axis of data sets.
            summarizer: What to compute at each maximum.
            search: The full search, given the index and the objective of a data set.
            max_evaluations: The bound on the compiled Newton iterations.
            needs_search: A mask of the data sets for which a regular maximum does not suffice.

        Returns:
            The results of `summarizer`, and `position`, `value`, `status` and `message`. The
            numbers are NaN unless the status is in `SUCCESS_STATUSES`.
        """
        require_hessian_memory(objective := self.objective)
        compiled = objective.get_compiled(_fit_block, self.build_variant, summarizer)
        basis = np.eye(starts.shape[1], dtype=starts.dtype)[:, self.is_free]
        constants = basis, objective.flat.is_constrained, np.int32(max_evaluations)

        def fit_block(block: tuple[np.ndarray, np.ndarray, Any]) -> Columns:
            indices, starts, rows = block
            results, is_regular, variants = compiled(
                objective.arguments, *constants, self.candidates, self.setting, starts, rows
            )
            results = {key: np.array(x) for key, x in results.items()}
            results["status"] = np.full(len(indices), "converged", object)
            results["message"] = np.full(len(indices), "", object)
            is_regular = np.asarray(is_regular) & (needs_search is None or ~needs_search[indices])
            is_padding = np.diff(indices, prepend=-1) == 0
            for k in np.flatnonzero(~is_regular & ~is_padding):
                variant = jax.tree.map(
                    lambda x, k=k: np.asarray(x)[k, ...], variants or Variant(rows)
                )
                variant_objective = self._get_objective(variant)
                maximum = search(int(indices[k]), variant_objective)
                summary = _summarize_search(variant_objective, maximum, summarizer)
                for key, column in results.items():
                    column[k] = summary.get(key, np.nan)
            return results

        tangents = CPU_BLOCK_TANGENTS if is_cpu_backend() else MAX_TANGENT_COUNT
        size = max(tangents // max(objective.tangent_count, MIN_ROW_TANGENTS), 1)
        if is_cpu_backend() and objective.has_solvers:
            size = min(size, len(starts), MAX_SOLVER_BLOCK_SIZE)
        return map_in_batches(fit_block, (np.arange(len(starts)), starts, rows), size, True)

    def _get_objective(self, variant: Variant) -> Objective:
        target = self.objective.target
        target = replace(target, arguments=target.arguments.replace_data(variant.data))
        return replace(self.objective, target=target, weights=variant.weights)


def require_replicate_memory(count: int, dimension: int, value_count: int) -> None:
    """Raise unless each replicate's position, and its kept values with their errors, fit."""
    require_memory(
        count * (8 * (dimension + 2 * value_count) + REPLICATE_OVERHEAD_BYTES),
        f"{count:,} replicates of {value_count:,} values",
        "Request fewer replicates, or name the variables that you need with keep=.",
    )


def select_names(target: LogDensity, keep: str | Iterable[str] | None) -> tuple[str, ...]:
    """The validated names in `keep=`. By default, every parameter and derived value."""
    recorded = target.program.recorded
    names = validate_names("keep", recorded if keep is None else keep, recorded, "variable")
    if not names:
        raise InputError("keep must name at least one variable.")
    return tuple(dict.fromkeys(names))


def _summarize_search(
    objective: Objective, maximum: OptimizationResult | None, summarizer: Summarizer
) -> Mapping[str, object]:
    if maximum is None:
        return {"status": "not converged", "message": "The objective is not finite at the start."}
    summary = {"status": str(maximum.status), "message": maximum.message}
    if maximum.status not in SUCCESS_STATUSES or np.isnan(maximum.value):
        return summary
    results = summarizer.summarize_irregular(objective, maximum)
    return {**summary, "position": maximum.position, "value": maximum.value, **results}


def _fit_block(
    function: ObjectiveFunction,
    build_variant: BuildVariant | None,
    summarizer: Summarizer,
    arguments: ObjectiveArguments,
    basis: Array,
    is_constrained: Array,
    max_evaluations: Array,
    candidates: SharedCandidates | None,
    setting: Any,
    starts: Array,
    rows: Any,
) -> tuple[dict[str, Array], Array, Variant | None]:
    def fit_one(start: Array, row: Any) -> tuple[dict[str, Array], Array, Variant | None]:
        variant = build_variant(function, arguments, setting, row) if build_variant else None
        data, weights = variant or Variant(row)
        variant_arguments = ObjectiveArguments(
            arguments.density.replace_data(data), arguments.fixed, weights
        )

        def expand(position: Array, basis: Array) -> tuple[Array, Array, Array]:
            return function.compute_derivatives(position, variant_arguments, basis)

        maximize = partial(run_newton, expand, basis=basis, is_constrained=is_constrained)
        if candidates is None:
            optimum = maximize(start, max_evaluations=max_evaluations)
            is_regular = optimum.is_regular
        else:
            others = candidates.select_starts(function, variant_arguments, start)
            optimum, is_regular = compare_starts(maximize, start, others, max_evaluations)
        results = summarizer.summarize_regular(
            function, variant_arguments, optimum.position, basis @ optimum.root
        )
        is_regular &= results.pop("is_regular", True)
        return results | {"position": optimum.position, "value": optimum.value}, is_regular, variant

    return jax.vmap(fit_one)(starts, rows)
