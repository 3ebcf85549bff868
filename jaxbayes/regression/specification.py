"""The validated arguments of a regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxbayes.errors import InputError, format_names, validate_choice, validate_integer
from jaxbayes.regression.expressions import Expression
from jaxbayes.regression.families import FAMILIES, ZERO_INFLATED_FAMILIES
from jaxbayes.regression.formula import Formula, parse_formula
from jaxbayes.regression.table import list_columns


@dataclass(frozen=True)
class Specification:
    """The arguments of `Regression`, and in `dot_columns` the columns that `.` stands for."""

    formula: str
    family: str
    link: str
    trials: str | int | None
    weights: str | None
    zero_inflation: str | None
    dot_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        family = FAMILIES[validate_choice("family", self.family, FAMILIES)]
        validate_choice(f"With family={self.family!r}, link", self.link, family.links)
        if not isinstance(self.weights, str | None):
            raise InputError(f"weights must name a column, not {type(self.weights).__name__}.")
        if not isinstance(self.trials, str | None):
            vars(self).update(trials=validate_integer("trials, if not a column,", self.trials))
        has_failures = len(self.outcomes) == 2
        if (has_failures or self.trials is not None) and self.family != "binomial":
            raise InputError('trials= and cbind(successes, failures) need family="binomial".')
        if has_failures and self.trials is not None:
            raise InputError("Give either trials= or cbind(successes, failures), not both.")
        if self.zero_inflation is not None and self.family not in ZERO_INFLATED_FAMILIES:
            raise InputError(
                f"zero_inflation needs one of the families {format_names(ZERO_INFLATED_FAMILIES)}, "
                f"not {self.family}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Specification, tuple(self.get_arguments().values())

    @cached_property
    def formulas(self) -> tuple[Formula, ...]:
        """That of the mean, and then that of any zero inflation."""
        formulas = [parse_formula(self.formula, True, self.dot_columns)]
        if self.zero_inflation is not None:
            formulas.append(parse_formula(self.zero_inflation, False, self.dot_columns))
        return tuple(formulas)

    @cached_property
    def outcomes(self) -> list[Expression]:
        """The response, or the successes and the failures."""
        response = self.formulas[0].response
        assert response is not None
        return response.get_arguments("cbind") or [response]

    @property
    def is_linear(self) -> bool:
        return (self.family, self.link) == ("normal", "identity")

    @property
    def trial_columns(self) -> list[str]:
        if len(self.outcomes) == 2:
            return [name for outcome in self.outcomes for name in outcome.columns]
        return [self.trials] if isinstance(self.trials, str) else []

    def list_predictor_columns(self, has_groups: bool = True) -> list[str]:
        """The columns that a prediction reads."""
        names = [
            name
            for x in self.formulas
            for name in x.predictor_columns + x.offset_columns + x.group_columns * has_groups
        ]
        return list(dict.fromkeys(names))

    def list_response_columns(self) -> list[str]:
        weights = [] if self.weights is None else [self.weights]
        return list(dict.fromkeys([*self.outcomes[0].columns, *self.trial_columns, *weights]))

    def resolve_dot(self, data: Any) -> "Specification":
        """The specification in which `.` stands for the columns that have no other role."""
        if not any(formula.has_dot for formula in self.formulas):
            return self
        used = set(self.list_response_columns())
        used.update(*(x.group_columns + x.offset_columns for x in self.formulas))
        columns = [name for name in list_columns(data) if name not in used]
        arguments: dict[str, Any] = self.get_arguments() | {"dot_columns": columns}
        return Specification(**arguments)

    def get_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}
