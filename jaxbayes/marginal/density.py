"""The log density of a model without some of its parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxbayes.arrays import is_traced
from jaxbayes.errors import InputError, format_names
from jaxbayes.marginal.entries import (
    MarginalEntries,
    attach_plan,
    build_analysis,
    detach_plan,
    reduce_model,
)
from jaxbayes.marginal.integrand import Integrand
from jaxbayes.marginal.model import MarginalModel
from jaxbayes.marginal.planning import get_plan
from jaxbayes.marginal.rules import ContinuousRule, DiscreteRule
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.log_density import register_density


@register_density
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarginalDensity(LogDensity):
    """A `LogDensity` whose likelihood is one integral over the effects.

    Discrete effects are summed inside the integral over continuous ones, so with both kinds `base`
    is a `MarginalDensity` too.
    """

    source: MarginalModel
    template: LogDensity
    """`base`, without its arguments."""

    @property
    def base(self) -> LogDensity:
        """The density that is integrated."""
        return replace(self.template, arguments=detach_plan(self.arguments)[0], **self._labels)

    @property
    def joint(self) -> LogDensity:
        return self.base.joint

    @property
    def entries(self) -> MarginalEntries:
        entries = self.program.entries
        assert isinstance(entries, MarginalEntries)
        return entries

    @property
    def integrand(self) -> Integrand:
        return self.entries.integrand

    @property
    def rule(self) -> ContinuousRule | DiscreteRule:
        return detach_plan(self.arguments)[1].rule

    @property
    def method(self) -> str:
        """Which parameters are integrated out, and how."""
        text = f"{format_names(self.integrand.names)} by {self.rule.describe(self.integrand)}"
        return f"{base.method}; {text}" if isinstance(base := self.base, MarginalDensity) else text

    @property
    def is_exact(self) -> bool:
        return self.integrand.is_discrete or self.integrand.is_quadratic

    @property
    def centered(self) -> "MarginalDensity":
        """The same density, integrated in the effects' own unconstrained coordinates."""
        if not self.integrand.standardized:
            return self
        source = MarginalModel(self.source.joint, self.source.names, 1)
        return self.get_or_build(
            MarginalDensity, lambda: _integrate_out(self.base, self.integrand.names, source, True)
        )

    def replace_data(self, changes: Any) -> LogDensity:
        return self._replace_base(self.base.replace_data(changes))

    def validate(self) -> LogDensity:
        if self._cache.get(LogDensity.validate):
            return self
        return self._replace_base(self.base.validate())

    def validate_values(self, values: Any, role: str, *, complete: bool = True) -> dict[str, Any]:
        """Initial values may include the effects, and what is derived from them."""
        if role == "init" and isinstance(values, Mapping):
            removed = self.joint.program.recorded.keys() - self.program.recorded.keys()
            values = {name: x for name, x in values.items() if name not in removed}
        return super().validate_values(values, role, complete=complete)

    def verify_source(self) -> None:
        self.joint.verify_source()

    def rebuild(
        self, data: Any, coords: Mapping[str, Any] | None, *, needs_observations: bool = False
    ) -> LogDensity:
        joint = self.joint.rebuild(data, coords, needs_observations=needs_observations)
        return self.source.transform_density(joint)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name `marginalize_density`, so it keeps its name and its arguments."""
        return marginalize_density, (self.joint, self.source.names, self.source.node_count)

    @property
    def _labels(self) -> dict[str, Any]:
        return {"coords": self.coords, "columns": self.columns, "axes": self.axes}

    def _replace_base(self, base: LogDensity) -> LogDensity:
        """Traced data keep the plan, which gives NaN if they change the groups."""
        if not is_traced(base.arguments):
            return self.source.transform_density(base.joint)
        arguments = attach_plan(base.arguments, detach_plan(self.arguments)[1])
        return replace(self, arguments=arguments, coords=base.coords, axes=base.axes)


def marginalize_density(
    joint: LogDensity, names: Iterable[str], node_count: int | None
) -> LogDensity:
    """The density without some parameters. It is `joint` itself if there is nothing to integrate.

    That is so if nothing is missing for `impute=`, or if the observations are absent, as they are
    in simulation.
    """
    names, variables = tuple(names), joint.program.variables
    if not joint.model.likelihood.keys() <= joint.data.keys():
        return joint
    assert isinstance(joint.source, Model)
    present = [name for name in variables if name in names]
    discrete = tuple(name for name in present if variables[name].is_discrete)
    continuous = tuple(name for name in present if name not in discrete)
    density = joint
    if discrete:
        source = MarginalModel(joint.source, discrete if continuous else names, node_count)
        density = _integrate_out(density, discrete, source)
    if continuous:
        source = MarginalModel(joint.source, names, node_count)
        density = _integrate_out(density, continuous, source)
    return density


def _integrate_out(
    base: LogDensity, names: tuple[str, ...], source: MarginalModel, is_centered: bool = False
) -> "MarginalDensity":
    program = base.program
    integrand = program.get_or_build(
        (Integrand, names, is_centered), lambda: Integrand(base, names, is_centered)
    )
    if not integrand.size:
        raise InputError(f"{format_names(names)} has no elements to integrate out.")
    plan, model = (
        get_plan(integrand, base.arguments, source.node_count),
        reduce_model(base.model, integrand),
    )
    leaves, structure = jax.tree.flatten(plan)
    key = MarginalDensity, integrand, structure, tuple(x.shape for x in leaves)
    density = MarginalDensity(
        source=source,
        model=model,
        analysis=program.get_or_build(key, lambda: build_analysis(base, model, integrand)),
        arguments=attach_plan(base.arguments, plan),
        coords=base.coords,
        columns=base.columns,
        axes=base.axes,
        ambiguity_errors={k: x for k, x in base.ambiguity_errors.items() if k in model.prior},
        template=replace(base, arguments=None),  # type: ignore[arg-type]
    )
    density._cache[LogDensity.validate] = True
    return density
