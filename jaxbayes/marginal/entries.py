"""The program of a marginal density: the remaining priors, and the integral as one factor."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.solvers import SolverReplay
from jaxbayes.arrays import is_traced
from jaxbayes.distributions import Distribution, Flat
from jaxbayes.errors import InputError
from jaxbayes.marginal.integrand import Context, Integrand
from jaxbayes.marginal.planning import Plan
from jaxbayes.model import DensityArguments, LogDensity, Model, Program, Values
from jaxbayes.model.analysis import ModelAnalysis
from jaxbayes.model.evaluation import Evaluator
from jaxbayes.model.trace import FACTOR, Constants
from jaxbayes.model.validation import DataValidator


def attach_plan(arguments: DensityArguments, plan: Plan) -> DensityArguments:
    """The plan travels as the last constant, so that every transformation keeps it."""
    scalars, arrays = arguments.constants
    return DensityArguments(arguments.data, Constants(scalars, (*arrays, plan)))


def detach_plan(arguments: DensityArguments) -> tuple[DensityArguments, Plan]:
    scalars, (*arrays, plan) = arguments.constants
    return DensityArguments(arguments.data, Constants(scalars, tuple(arrays))), plan


@dataclass(frozen=True, eq=False)
class MarginalEntries:
    """The entries of a model without the effects of `integrand`."""

    integrand: Integrand

    @property
    def replay(self) -> SolverReplay | None:
        return self.integrand.program.entries.replay

    def create_evaluator(self, arguments: DensityArguments, rejects_failures: bool) -> Evaluator:
        entries = self.integrand.program.entries
        base = entries.create_evaluator(detach_plan(arguments)[0], rejects_failures)
        return _MarginalEvaluator(self, arguments, base)

    def bind_context(self, values: Values, arguments: DensityArguments) -> tuple[Any, Context]:
        """The rule, and the integrand's context at constrained values of the other parameters."""
        base, plan = detach_plan(arguments)
        return jax.tree.map(jnp.asarray, plan.rule), self.integrand.bind_context(values, base)

    def integrate(
        self, values: Values, arguments: DensityArguments, previous: Any = None
    ) -> tuple[Array, Any]:
        """The log integral, which is NaN if traced data have invalidated the plan."""
        rule, context = self.bind_context(values, arguments)
        log_integral, solution = rule.integrate(self.integrand, context, previous)
        base, plan = detach_plan(arguments)
        return log_integral * jnp.where(plan.matches(base), 1, np.nan), solution


@dataclass(frozen=True, eq=False)
class _MarginalEvaluator:
    entries: MarginalEntries
    arguments: DensityArguments
    base: Evaluator

    def evaluate(self, name: str, values: Values) -> Any:
        integrand = self.entries.integrand
        if name not in integrand.dependents:
            return self.base.evaluate(name, values)

        def get_zeros(name: str, _: Distribution) -> Array:
            return jnp.zeros_like(integrand.program.recorded[name])

        # The density of this prior is in the integrand, so only its support is needed here.
        supports = []
        jax.eval_shape(
            lambda x: supports.append(
                integrand.program.run_entries(x, get_zeros).distributions[name].support
            ),
            detach_plan(self.arguments)[0],
        )
        if is_traced(supports):
            raise InputError(
                f"The prior of {name!r} depends on a marginalized parameter, and its support is "
                f"not constant. Marginalize {name!r} too."
            )
        return Flat(supports[0], integrand.program.variables[name].shape)

    def finish(self, values: Values) -> Any:
        return _LazyFactors(lambda: self.entries.integrate(values, self.arguments)[0])


class _LazyFactors(Mapping[str, Array]):
    """The integral takes long to trace, and many traces are read only for their values."""

    def __init__(self, compute: Callable[[], Array]) -> None:
        self._compute = compute

    @cached_property
    def _factors(self) -> dict[str, Array]:
        return {FACTOR: self._compute()}

    def __getitem__(self, name: str) -> Array:
        if name != FACTOR:
            raise KeyError(name)
        return self._factors[name]

    def __contains__(self, name: object) -> bool:
        return name == FACTOR

    def __iter__(self) -> Iterator[str]:
        return iter([FACTOR])

    def __len__(self) -> int:
        return 1

    def __ror__(self, other: dict[str, Any]) -> dict[str, Any]:
        return other | self._factors


def _unflatten_factors(_: None, children: Any) -> Any:
    return {FACTOR: children[0]}


jax.tree_util.register_pytree_node(_LazyFactors, lambda x: ([x[FACTOR]], None), _unflatten_factors)


class _MarginalValidator(DataValidator):
    def __init__(self, base: DataValidator) -> None:
        self.base, self.data, self.varying, self.names = base, base.data, base.varying, base.names

    def validate(self, arguments: DensityArguments) -> None:
        self.base.validate(detach_plan(arguments)[0])

    def find_violations(self, arguments: DensityArguments) -> Array:
        return self.base.find_violations(detach_plan(arguments)[0])


def reduce_model(model: Model, integrand: Integrand) -> Model:
    """The priors and the derived values that remain without the effects."""
    names = integrand.names
    prior = {k: Flat() if k in integrand.dependents else model.entries[k] for k in model.prior}
    return Model(
        {name: entry for name, entry in prior.items() if name not in names},
        derived={k: model.entries[k] for k in model.derived if model.parents(k).isdisjoint(names)},
        dims=model.dims,
        groups=model.groups,
    )


def build_analysis(base: LogDensity, model: Model, integrand: Integrand) -> ModelAnalysis:
    """The program of `model`, a result of `reduce_model`."""
    program = Program(
        model._copy_graph(),
        MarginalEntries(integrand),
        variables={k: x for k, x in base.program.variables.items() if k in model.prior},
        recorded={k: x for k, x in base.program.recorded.items() if k in model.entries},
        lookups=base.program.lookups,
    )
    validator = _MarginalValidator(base.analysis.validator)
    return replace(base.analysis, key=object(), program=program, validator=validator)
