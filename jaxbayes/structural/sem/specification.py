"""From parsed syntax to the full parameter table, with the defaults of lavaan's `sem`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxbayes.errors import InputError, format_names, format_suggestion
from jaxbayes.structural.ram.labels import sort_definitions, tie_labelled_rows
from jaxbayes.structural.ram.table import DERIVED_PLACEHOLDER, Row, Table, build_exogenous_rows
from jaxbayes.structural.sem.variables import VariableRoles
from jaxbayes.structural.syntax.parser import (
    COVARIANCE,
    INTERCEPT,
    LOADING,
    REGRESSION,
    SCALE,
    THRESHOLD,
    Syntax,
    Term,
)

PARAMETER_KINDS = (
    "loadings",
    "intercepts",
    "thresholds",
    "means",
    "regressions",
    "residuals",
    "residual.covariances",
    "lv.variances",
    "lv.covariances",
)


class DataShape(NamedTuple):
    """The properties of the data that the parameter table depends on.

    Attributes:
        threshold_counts: Each ordinal variable, with its category count less one.
    """

    group_count: int = 1
    has_means: bool = False
    has_fixed_predictors: bool = True
    threshold_counts: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Specification:
    """The syntax, and the options that change its defaults."""

    syntax: Syntax
    std_lv: bool = False
    equal: tuple[str, ...] = ()
    partial: tuple[Term, ...] = ()
    growth: bool = False
    orthogonal: bool = False
    is_delta: bool = True

    def __post_init__(self) -> None:
        for kind in set(self.equal) - set(PARAMETER_KINDS):
            hint = format_suggestion(kind, PARAMETER_KINDS)
            raise InputError(f"equal names {kind!r}, no kind of parameter. {hint}")
        for label, roles in zip(self.syntax.block_labels, self._block_roles, strict=False):
            self.roles.validate_same_variables(roles, label)
        self.roles.validate()

    @property
    def roles(self) -> VariableRoles:
        """The roles in the first block. Every block has the same variables and predictors."""
        return self._block_roles[0]

    @cached_property
    def stated_counts(self) -> dict[str, int]:
        """The variables that the syntax itself makes ordinal, with their highest threshold."""
        counts: dict[str, int] = {}
        for term in self.syntax.terms:
            if term.op in (THRESHOLD, SCALE) and term.left in self.roles.observed:
                number = int(term.right[1:]) if term.op == THRESHOLD else 1
                counts[term.left] = max(counts.get(term.left, 1), number)
        return counts

    def validate_block_order(self, labels: Sequence[object]) -> None:
        """As in lavaan, blocks match groups by position. Raise if their labels say otherwise."""
        blocks, groups = list(self.syntax.block_labels), ["".join(str(x).split()) for x in labels]
        is_numbered = blocks == [str(k + 1) for k in range(len(blocks))]
        if not is_numbered and blocks != groups and sorted(blocks) == sorted(groups):
            raise InputError(
                f"The group: blocks are in the order {format_names(blocks)}, but the groups appear "
                f"in the data in the order {format_names(labels)}. Reorder the blocks to match."
            )

    def build_table(self, shape: DataShape) -> Table:
        """An intercept in the syntax, a growth model or an ordinal item adds the mean structure."""
        syntax, counts = self.syntax, dict(shape.threshold_counts)
        if syntax.block_labels and len(syntax.blocks) != shape.group_count:
            raise InputError(
                f"The syntax has {len(syntax.blocks)} group: blocks, but the data have "
                f"{shape.group_count} groups. Name the column of groups with group=."
            )
        has_means = shape.has_means or self.growth or bool(counts)
        has_means |= any(term.op == INTERCEPT for term in syntax.terms)
        rows: list[Row] = []
        for group in range(shape.group_count):
            roles = self._block_roles[group % len(syntax.blocks)]
            defaults = self._generate_defaults(roles, group, has_means, counts)
            by_key = {_get_key(row): row for row in defaults}
            for term in roles.terms:
                if term.right or term.op != LOADING:
                    default = by_key.pop(_get_key(term), None)
                    rows.append(self._build_stated_row(roles, term, default, group, shape))
            rows += by_key.values()
            is_fixed = shape.has_fixed_predictors
            rows += build_exogenous_rows(self.roles.predictors, group, has_means, is_fixed)
        rows = tie_labelled_rows(self._label_equal_rows(rows) if shape.group_count > 1 else rows)
        definitions = sort_definitions(syntax.definitions, rows, syntax.constraints)
        observed, latent = self.roles.observed, self.roles.latent
        return Table(observed, latent, tuple(rows), definitions, constraints=syntax.constraints)

    @cached_property
    def _block_roles(self) -> list[VariableRoles]:
        return list(map(VariableRoles, self.syntax.blocks))

    def _is_linked(self, group: int, kind: str) -> bool:
        """Whether equal parameters of this kind carry the first group's metric to `group`.

        As in lavaan, a `group:` block has the defaults of a first group.
        """
        return group > 0 and kind in self.equal and not self.syntax.block_labels

    def _generate_defaults(
        self, roles: VariableRoles, group: int, has_means: bool, counts: Mapping[str, int]
    ) -> Iterator[Row]:
        for name, count in counts.items():
            yield from (Row(name, THRESHOLD, f"t{k + 1}", group) for k in range(count))
        scales = []
        for name in roles.endogenous:
            row = Row(name, COVARIANCE, name, group, 0.0 if name in roles.sole_indicators else None)
            if name in counts:
                row, scale = self._build_metric_rows(name, counts[name], group)
                scales.append(scale)
            yield row
        has_unit_variance = self.std_lv and not self._is_linked(group, "loadings")
        for name in roles.latent:
            yield Row(name, COVARIANCE, name, group, 1.0 if has_unit_variance else None)
        for names in roles.generate_covarying_sets():
            for pair in itertools.combinations(names, 2):
                is_zero = self.orthogonal and set(pair) <= roles.indicators.keys()
                yield Row(pair[0], COVARIANCE, pair[1], group, 0.0 if is_zero else None)
        yield from scales
        if not has_means:
            return
        for name in roles.endogenous:
            is_free = not self.growth and (
                name not in counts or self._is_linked(group, "thresholds")
            )
            yield Row(name, INTERCEPT, "", group, None if is_free else 0.0)
        is_free = self.growth or self._is_linked(group, "intercepts")
        yield from (Row(x, INTERCEPT, "", group, None if is_free else 0.0) for x in roles.latent)

    def _build_metric_rows(self, name: str, threshold_count: int, group: int) -> tuple[Row, Row]:
        """An item's residual variance and scale factor. One of the two is derived."""
        value = None if threshold_count > 1 and self._is_linked(group, "thresholds") else 1.0
        variance, scale = (Row(name, op, name, group, value) for op in (COVARIANCE, SCALE))
        if self.is_delta:
            return variance._replace(value=DERIVED_PLACEHOLDER, role="derived"), scale
        return variance, scale._replace(value=DERIVED_PLACEHOLDER, role="derived")

    def _build_stated_row(
        self, roles: VariableRoles, term: Term, default: Row | None, group: int, shape: DataShape
    ) -> Row:
        self._validate_term(term, default, 1 if self.syntax.block_labels else shape.group_count)
        value, label, start, lower, upper = term.modifiers[group % len(term.modifiers)]
        row = Row(term.left, term.op, term.right, group, None, label, start, lower, upper)
        if isinstance(value, float):
            if (row.is_variance and value < 0) or (row.op == SCALE and value <= 0):
                kind = "a variance below zero" if row.is_variance else f"a scale factor at {value}"
                raise InputError(f"Line {term.line}: '{term}' fixes {kind}.")
            return row._replace(value=value)
        if value is None and self.std_lv:
            is_unit = row.is_variance and term.left in roles.indicators
        else:
            # With equal loadings, a later group's marker is fixed only through that equality.
            is_unit = value is None and term.op == LOADING
            is_unit = is_unit and roles.indicators[term.left][0] == term.right
            is_unit = is_unit and not self._is_linked(group, "loadings")
            if is_unit and group and "loadings" in self.equal:
                is_unit = _get_key(term) not in map(_get_key, self.partial)
        return row._replace(value=1.0) if is_unit else row

    def _validate_term(self, term: Term, default: Row | None, group_count: int) -> None:
        if len(term.modifiers) not in (1, group_count):
            reason = (
                f"is written for {len(term.modifiers)} groups, not {group_count}. Name the column "
                f"of groups with group=."
            )
        elif default is None and term.op in (THRESHOLD, SCALE):
            reason = f"needs {term.left!r} to be an observed ordinal variable"
            reason += f" with over {term.right[1:]} categories." if term.op == THRESHOLD else "."
        elif default is not None and default.role == "derived":
            own, other = ("delta", "theta") if self.is_delta else ("theta", "delta")
            reason = (
                f"is not a parameter of the {own} parameterization, where it follows from the "
                f"others. Remove it, or pass parameterization={other!r}."
            )
        else:
            return
        raise InputError(f"Line {term.line}: '{term}' {reason}")

    def _label_equal_rows(self, rows: list[Row]) -> list[Row]:
        """Give one label to each parameter that is equal across groups and has no label."""
        numbers = {key: k for k, key in enumerate(dict.fromkeys(map(_get_key, rows)))}
        for term in self.partial:
            if _get_key(term) not in numbers:
                raise InputError(f"partial names '{term}', which is no parameter of the model.")
        exempt = set(map(_get_key, self.partial))
        for row in (x for x in rows if x.role == "derived" and _get_key(x) not in exempt):
            if self._get_kind(row) in self.equal:
                raise InputError(
                    f"equal='residuals' cannot restrict '{row.name}', which is not a parameter of "
                    f"the delta parameterization. Pass parameterization='theta', or list it in "
                    f"partial=."
                )

        def is_equated(row: Row) -> bool:
            is_eligible = row.role == "parameter" and row.left not in self.roles.predictors
            is_eligible &= not row.label and _get_key(row) not in exempt
            return is_eligible and self._get_kind(row) in self.equal

        # The space keeps these labels apart from all that the syntax can hold.
        return [
            row._replace(label=f"equal {numbers[_get_key(row)]}") if is_equated(row) else row
            for row in rows
        ]

    def _get_kind(self, row: Row) -> str | None:
        is_latent = row.left in self.roles.indicators
        if row.is_variance:
            return "lv.variances" if is_latent else "residuals"
        if row.op == COVARIANCE:
            return "lv.covariances" if is_latent else "residual.covariances"
        if row.op == INTERCEPT:
            return "means" if is_latent else "intercepts"
        return {LOADING: "loadings", REGRESSION: "regressions", THRESHOLD: "thresholds"}.get(row.op)


def _get_key(row: Row | Term) -> object:
    sides = (row.left, row.right)
    return row.op, frozenset(sides) if row.op == COVARIANCE else sides
