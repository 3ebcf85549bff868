"""Parameters under lavaan's names, which may be written with any spacing."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from jaxbayes.errors import format_suggestion
from jaxbayes.results.draws import UnknownNameError
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.syntax.parser import COVARIANCE


class NameResolver:
    """Finds a parameter's name from any way of writing it: `x2~~x1` is `x1 ~~ x2`."""

    def __init__(self, table: Table) -> None:
        self._table = table

    @cached_property
    def _names(self) -> dict[str, str]:
        names = dict(self._table.aliases)
        for row in reversed(self._table.rows):
            if row.role != "hidden":
                mirror = row._replace(left=row.right, right=row.left)
                aliases = [mirror.name] if row.op == COVARIANCE else []
                aliases += [row.name + ".g1" * (row.group == 0), row.label or row.name, row.name]
                names |= dict.fromkeys(aliases, row.name)
        names |= {one.name: one.name for one in self._table.definitions}
        return {_remove_whitespace(alias): name for alias, name in names.items()}

    def resolve_name(self, name: Any, among: Collection[str]) -> str:
        resolved = name if name in among else self._names.get(_remove_whitespace(str(name)))
        if resolved not in among:
            raise UnknownNameError(
                f"There is no parameter {name!r}. {format_suggestion(name, among)}"
            )
        return str(resolved)


class NamedValues[T](dict[str, T]):
    """A value for each parameter. Spacing does not matter in a name, and a label will do."""

    def __init__(self, names: NameResolver, keys: Iterable[str], values: Iterable[T]) -> None:
        super().__init__(zip(keys, values, strict=True))
        self._names = names

    def __missing__(self, name: str) -> T:
        return self[self._names.resolve_name(name, self)]


def _remove_whitespace(name: str) -> str:
    return "".join(name.split())
