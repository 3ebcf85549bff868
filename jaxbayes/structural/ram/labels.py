"""Equality through shared labels, and the labels that definitions and constraints use."""

import graphlib
from collections.abc import Iterable, Sequence

from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.structural.ram.table import Row
from jaxbayes.structural.syntax.parser import Constraint, Definition


def tie_labelled_rows(rows: list[Row]) -> list[Row]:
    """The rows, with one label and one fixed value for each set that is to be equal."""
    return _share_fixed_values(_resolve_names(rows))


def sort_definitions(
    definitions: Iterable[Definition], rows: list[Row], constraints: Sequence[Constraint] = ()
) -> tuple[Definition, ...]:
    """The definitions in topological order. Raises if a formula uses an unknown label."""
    labels = {row.label for row in rows if row.label}
    by_name: dict[str, Definition] = {}
    for item in definitions:
        if item.name in labels or by_name.setdefault(item.name, item) is not item:
            raise InputError(f"Line {item.line}: the name {item.name!r} is taken. Choose another.")
    uses: list[tuple[Definition | Constraint, tuple[str, ...]]]
    uses = [(item, item.formula.names) for item in by_name.values()]
    uses += [(item, item.left.names + item.right.names) for item in constraints]
    for statement, names in uses:
        for name in set(names) - labels - by_name.keys():
            raise InputError(
                f"Line {statement.line}: '{statement}' uses {name!r}, which is not the label of "
                f"a parameter. {format_suggestion(name, sorted([*labels, *by_name]))}"
            )
    graph = {name: [x for x in one.formula.names if x in by_name] for name, one in by_name.items()}
    try:
        return tuple(by_name[name] for name in graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        item = by_name[error.args[1][0]]
        raise InputError(f"Line {item.line}: '{item}' is defined in terms of itself.") from None


def _resolve_names(rows: list[Row]) -> list[Row]:
    """`equal("f=~x2")` labels one parameter with the name of another."""
    labels = [row.label for row in rows if row.label and not set(row.label).isdisjoint("~|")]
    indices = {row.name.replace(" ", ""): k for k, row in enumerate(rows) if labels}
    for name in dict.fromkeys(labels):
        if name not in indices:
            raise InputError(
                f"equal() names {name!r}, no parameter. {format_suggestion(name, indices)}"
            )
        label = rows[indices[name]].label or name
        rows = [
            row._replace(label=label) if row.label == name or k == indices[name] else row
            for k, row in enumerate(rows)
        ]
    return rows


def _share_fixed_values(rows: list[Row]) -> list[Row]:
    """A parameter that shares its label with a fixed one is fixed too."""
    fixed: dict[str | None, Row] = {}
    for row in rows:
        if not row.label or row.value is None:
            continue
        if row.role == "derived":
            raise InputError(f"{row.name} follows from the other parameters, so it has no label.")
        if (first := fixed.setdefault(row.label, row)).value != row.value:
            raise InputError(
                f"{first.name} and {row.name} are constrained to be equal, but are fixed at "
                f"{first.value} and {row.value}."
            )
    return [
        row._replace(value=fixed[row.label].value) if row.label in fixed else row for row in rows
    ]
