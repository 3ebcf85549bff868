"""The role of each variable in a model: latent, indicator, outcome or exogenous predictor."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from jaxbayes.errors import InputError, format_names
from jaxbayes.structural.ram.table import MAX_VARIABLE_COUNT
from jaxbayes.structural.syntax.parser import LOADING, REGRESSION, Term


@dataclass(frozen=True)
class VariableRoles:
    """The variables of one block of terms."""

    terms: tuple[Term, ...]

    @cached_property
    def indicators(self) -> dict[str, list[str]]:
        """The indicators of each latent variable. A phantom variable has none."""
        indicators: dict[str, list[str]] = {}
        for term in self._select_terms(LOADING):
            indicators.setdefault(term.left, []).extend(term.variables[1:])
        return indicators

    @cached_property
    def latent(self) -> tuple[str, ...]:
        return tuple(self.indicators)

    @cached_property
    def observed(self) -> tuple[str, ...]:
        """Indicators, then outcomes, then the rest."""
        names = self._loading_targets + [term.left for term in self._select_terms(REGRESSION)]
        names += [name for term in self.terms for name in term.variables]
        return tuple(name for name in dict.fromkeys(names) if name not in self.indicators)

    @cached_property
    def predictors(self) -> list[str]:
        """Observed variables that occur only on the right of ~.

        As in lavaan, an interaction is not exogenous if one of its factors has a cause.
        """
        modelled = {term.left for term in self.terms}
        modelled |= {x for term in self.terms if term.op != REGRESSION for x in term.variables}
        caused = {*self._loading_targets, *(x.left for x in self._select_terms(REGRESSION))}
        return [x for x in self.observed if x not in modelled and caused.isdisjoint(x.split(":"))]

    @cached_property
    def endogenous(self) -> list[str]:
        """The observed variables whose distribution is modelled."""
        return [name for name in self.observed if name not in self.predictors]

    @cached_property
    def sole_indicators(self) -> set[str]:
        """Variables that are the only indicator of a latent variable, and load on no other."""
        first = (names[0] for names in self.indicators.values() if len(names) == 1)
        return {name for name in first if self._loading_targets.count(name) == 1}

    def generate_covarying_sets(self) -> Iterator[list[str]]:
        """Latent variables with no cause covary, and so do outcomes that predict nothing."""
        outcomes = {term.left for term in self._select_terms(REGRESSION)}
        causes = {term.right for term in self._select_terms(REGRESSION)}
        indicators = set(self._loading_targets)
        yield [name for name in self.latent if name not in outcomes | indicators]
        terminal = outcomes - causes - indicators
        yield [name for name in self.latent + self.observed if name in terminal]

    def validate(self) -> None:
        if (count := len(self.observed) + len(self.latent)) > MAX_VARIABLE_COUNT:
            raise InputError(f"The model has {count} variables; the limit is {MAX_VARIABLE_COUNT}.")
        if not self.endogenous:
            raise InputError("The model explains no observed variable. Give it an indicator.")
        measured = {*self.observed, *(x for x, names in self.indicators.items() if not names)}
        for _ in self.latent:
            measured |= {x for x, names in self.indicators.items() if measured.intersection(names)}
        if unmeasured := [name for name in self.latent if name not in measured]:
            raise InputError(
                f"No observed variable measures {format_names(unmeasured)}. Give it one."
            )
        for term in self.terms:
            for name in (x for x in term.variables if x not in self.indicators):
                if not self.indicators.keys().isdisjoint(name.split(":")):
                    raise InputError(
                        f"Line {term.line}: '{term}' has an interaction with a latent variable, "
                        f"which is not supported."
                    )

    def validate_same_variables(self, other: "VariableRoles", label: str) -> None:
        for role in ("observed", "latent", "predictors"):
            if differing := set(getattr(self, role)) ^ set(getattr(other, role)):
                raise InputError(
                    f"Line {other.terms[0].line}: the block 'group: {label}' differs from the "
                    f"first in the role of {format_names(sorted(differing))}. Every block needs "
                    f"the same observed, latent and exogenous variables; drop a path with 0*."
                )

    @cached_property
    def _loading_targets(self) -> list[str]:
        return [term.right for term in self._select_terms(LOADING) if term.right]

    def _select_terms(self, op: str) -> list[Term]:
        return [term for term in self.terms if term.op == op]
