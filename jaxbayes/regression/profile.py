"""Profile intervals of a regression's parameters."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from jaxbayes.likelihood.mle import mle
from jaxbayes.marginal import marginalize_parameters
from jaxbayes.regression.design import Design
from jaxbayes.regression.posterior import Names, build_posterior_model, get_effects_name
from jaxbayes.results.fit import Fit
from jaxbayes.results.intervals import Interval, compute_critical_value


class NamedProfileIntervals(Mapping[str, Interval]):
    """Each interval is computed on first access.

    They come from the model with named parameters, whose supports bound scales and correlations.
    """

    def __init__(self, fit: Fit, design: Design, node_count: int, level: float) -> None:
        compute_critical_value(level)
        self._fit, self._design, self._node_count, self._level = fit, design, node_count, level

    @cached_property
    def _intervals(self) -> Mapping[str, Interval]:
        design, model = self._design, build_posterior_model(self._design, None)
        if effects := [get_effects_name(x, block) for x in design.groups for block in x.blocks]:
            model = marginalize_parameters(model, effects, self._node_count)
        fit = mle(model, design.table.build_entries(), init=self._fit)
        return fit.interval(self._level, "profile")

    def __getitem__(self, name: str) -> Interval:
        if name not in self:
            raise KeyError(name)
        return self._intervals[Names(self._design).variables.get(name, name)]

    def __contains__(self, name: object) -> bool:
        return name in self._fit.estimate

    def __iter__(self) -> Iterator[str]:
        return iter(self._fit.estimate)

    def __len__(self) -> int:
        return len(self._fit.estimate)

    def __repr__(self) -> str:
        return repr(dict(self))
