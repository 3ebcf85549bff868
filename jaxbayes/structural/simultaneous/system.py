"""Simultaneous equations as a parameter table, and the conditions that identify them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxbayes.errors import InputError, NotIdentifiedError, format_names
from jaxbayes.structural.estimation.identification import (
    generate_generic_values,
    validate_identification,
)
from jaxbayes.structural.ram.labels import sort_definitions, tie_labelled_rows
from jaxbayes.structural.ram.table import Row, Table, build_exogenous_rows
from jaxbayes.structural.simultaneous.equations import Equation, Equations, Identity
from jaxbayes.structural.syntax.parser import COVARIANCE, INTERCEPT, REGRESSION, Term


@dataclass(frozen=True, eq=False)
class System:
    """Γ y = B x + u, with as many equations and identities as there are endogenous variables.

    Each is assigned to one endogenous variable in the table. An identity's variable is latent
    there, with no error. A variable that is left over gets a regression on all the instruments,
    which makes the likelihood of a single equation that of LIML.
    """

    parsed: Equations
    named_instruments: list[str] | None

    @cached_property
    def variables(self) -> list[str]:
        names = []
        for equation in self.parsed.equations:
            names += [equation.left, *(term.right for term in equation.terms)]
        names += [name for one in self.parsed.identities for name in (one.left, *one.weights)]
        return [name for name in dict.fromkeys(names) if name]

    @cached_property
    def instruments(self) -> list[str]:
        lefts = {one.left for one in self.parsed.equations}
        lefts |= {one.left for one in self.parsed.identities}
        if self.named_instruments is None:
            return [name for name in self.variables if name not in lefts]
        for name in sorted(lefts.intersection(self.named_instruments)):
            raise InputError(f"{name!r} is on the left of an equation, so it is no instrument.")
        return self.named_instruments

    @cached_property
    def endogenous(self) -> list[str]:
        return [name for name in self.variables if name not in self.instruments]

    @cached_property
    def assignments(self) -> dict[str, Equation | Identity]:
        """The equation or identity of each endogenous variable: its own, where that can be."""
        from scipy.optimize import linear_sum_assignment

        parts: list[Equation | Identity] = [*self.parsed.equations, *self.parsed.identities]
        costs = np.array(
            [[_get_assignment_cost(part, name) for name in self.endogenous] for part in parts]
        )
        try:
            matched = linear_sum_assignment(costs)[1]
        except ValueError:
            matched = np.zeros(0)
        if len(matched) < len(parts):
            raise InputError(
                f"The {len(parts)} equations and identities overdetermine the endogenous variables "
                f"{format_names(self.endogenous)}. List only the exogenous ones in instruments=."
            )
        assignments = {self.endogenous[k]: part for k, part in zip(matched, parts, strict=True)}
        for name in self.endogenous:
            slopes = [Term(name, REGRESSION, z) for z in self.instruments]
            assignments.setdefault(name, Equation(name, name, (Term(name, INTERCEPT, ""), *slopes)))
        return assignments

    @cached_property
    def equations(self) -> dict[str, Equation]:
        return {
            variable: part
            for variable, part in self.assignments.items()
            if isinstance(part, Equation)
        }

    @cached_property
    def table(self) -> Table:
        rows = list(self._list_coefficient_rows())
        for a, b in itertools.combinations_with_replacement(self.equations, 2):
            rows += [
                Row(
                    a,
                    COVARIANCE,
                    b,
                    title=f"{self._get_display_name(a)} {COVARIANCE} {self._get_display_name(b)}",
                )
            ]
        rows += self._generate_identity_rows()
        used = [name for name in self.instruments if any(row.right == name for row in rows)]
        rows += build_exogenous_rows(used, 0, means=True)
        rows = tie_labelled_rows(rows)
        latent = tuple(variable for variable in self.assignments if variable not in self.equations)
        units = {variable: part.left for variable, part in self.assignments.items()}
        definitions = sort_definitions(self.parsed.definitions, rows)
        observed = (*self.equations, *used)
        return Table(observed, latent, tuple(rows), definitions, units, self._build_aliases())

    def validate_identifiability(self) -> None:
        """The order and rank conditions, equation by equation; then the system as a whole."""
        table, values = self.table, generate_generic_values(self.table)
        paths, matrix = table.matrix_indices[0].paths, np.eye(len(table.variables))
        np.subtract.at(matrix, (paths.i, paths.j), values[paths.rows])
        inside = [table.variables[name] for name in self.endogenous]
        if np.linalg.matrix_rank(matrix[inside][:, inside]) < len(inside):
            raise InputError("The system cannot be solved: an identity follows from the others.")
        is_tied = table.row_jacobian @ table.row_jacobian.sum(0) > 1
        for variable, equation in self.equations.items():
            own = (paths.i == table.variables[variable]) & (table.parameter_index[paths.rows] >= 0)
            if not is_tied[paths.rows[own]].any():
                included = {list(table.variables)[j] for j in paths.j[own]}
                self._validate_order_condition(equation, included)
                excluded = np.delete(matrix[inside], paths.j[own], axis=1)
                if np.linalg.matrix_rank(excluded) < len(inside):
                    raise NotIdentifiedError(
                        f"The equation {equation.name!r} fails the rank condition: the variables "
                        f"that it leaves out do not move its endogenous regressors independently, "
                        f"so a mixture of the other equations looks just like it."
                    )
        if is_tied.any():
            validate_identification(table)

    def _validate_order_condition(self, equation: Equation, included: set[str]) -> None:
        regressors = [name for name in self.endogenous if name in included]
        excluded = [name for name in self.instruments if name not in included]
        if len(excluded) < len(regressors):
            raise NotIdentifiedError(
                f"The equation {equation.name!r} fails the order condition: it needs to leave out "
                f"an instrument for each endogenous regressor ({format_names(regressors)}), but "
                f"leaves out {format_names(excluded) or 'none'}. instruments= must list all that "
                f"are exogenous."
            )

    def _get_display_name(self, variable: str) -> str:
        """An equation is named by its left side, unless another has the same."""
        equation, lefts = self.equations[variable], [one.left for one in self.equations.values()]
        return equation.left if lefts.count(equation.left) == 1 else equation.name

    def _list_coefficient_rows(self) -> Iterator[Row]:
        for variable, equation in self.equations.items():
            for term in equation.terms:
                value, label, start, *_ = term.modifiers[0]
                title = f"{self._get_display_name(variable)} {term.op} {term.right}".rstrip()
                fixed = value if isinstance(value, float) else None
                yield Row(variable, term.op, term.right, 0, fixed, label, start, title=title)

    def _generate_identity_rows(self) -> Iterator[Row]:
        """left = ... is written for another variable v as v = v − left + ..."""
        for variable, part in self.assignments.items():
            weights = list(part.weights.items()) if isinstance(part, Identity) else []
            weights += [(variable, 1.0), (part.left, -1.0)] * (variable != part.left)
            for name, weight in weights:
                op = REGRESSION if name else INTERCEPT
                title = f"({variable} {op} {name})"
                yield Row(variable, op, name, value=weight, role="hidden", title=title)

    def _build_aliases(self) -> dict[str, str]:
        """`demand ~ price`, `demand: q ~ price` and `demand.price` are one coefficient."""
        aliases: dict[str, str] = {}
        for variable, (name, left, terms) in self.equations.items():
            for term in terms:
                tail = f"{term.op} {term.right}".rstrip()
                dotted = f"{name}.{term.right or 'const'}"
                forms = f"{name} {tail}", f"{name}: {left} {tail}", dotted
                aliases |= dict.fromkeys(forms, f"{self._get_display_name(variable)} {tail}")
        return aliases


def _get_assignment_cost(part: Equation | Identity, name: str) -> float:
    """0 for the left side, 1 for a variable on the right, and otherwise infinite."""
    rights = part.weights if isinstance(part, Identity) else [term.right for term in part.terms]
    return 0.0 if name == part.left else 1.0 if name in rights else np.inf
