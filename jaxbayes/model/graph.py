"""The dependency graph of a model, without its functions and distributions."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class ModelGraph:
    """The names of a model's entries, and what each one depends on."""

    prior: Mapping[str, Any]
    likelihood: Mapping[str, Any]
    derived: Mapping[str, Any]
    dims: Mapping[str, tuple[str, ...]]
    groups: tuple[str, ...]
    needs: Mapping[str, tuple[str, ...]]
    """The variables that each entry takes, in topological order with the observations last."""

    @cached_property
    def data_names(self) -> tuple[str, ...]:
        """The names that the data must supply."""
        names = dict.fromkeys([*self.likelihood, *self.groups, *self._users])
        return tuple(name for name in names if name not in self.prior and name not in self.derived)

    def parents(self, name: str) -> set[str]:
        """The parameters and data that an entry needs, directly or through derived values."""
        ancestors = self._find_ancestors(name, through=self.derived)
        return {other for other in ancestors if other not in self.derived}

    def users(self, name: str) -> list[str]:
        """The entries that name a variable among their arguments."""
        return list(self._users.get(name, ()))

    def needs_itself(self, name: str) -> bool:
        """Whether an observation's distribution depends on its own value, however indirectly."""
        return name in self._find_ancestors(name, through=self.needs)

    def _copy_graph(self) -> "ModelGraph":
        """A copy that keeps no user object alive."""
        prior, likelihood, derived = map(dict.fromkeys, (self.prior, self.likelihood, self.derived))
        dims, needs = dict(self.dims), dict(self.needs)
        return ModelGraph(prior, likelihood, derived, dims, self.groups, needs)

    def _get_key(self) -> Hashable:
        """A value that is equal for two models exactly if their graphs are."""
        names = tuple(self.prior), tuple(self.likelihood), tuple(self.derived)
        return names, frozenset(self.dims.items()), self.groups, tuple(self.needs.items())

    @cached_property
    def _users(self) -> dict[str, list[str]]:
        users: dict[str, list[str]] = {}
        for user, needs in self.needs.items():
            for name in dict.fromkeys(needs):
                users.setdefault(name, []).append(user)
        return users

    def _find_ancestors(self, name: str, through: Container[str]) -> set[str]:
        """What an entry needs, and transitively what those of them in `through` need."""
        ancestors, stack = set(), list(self.needs[name])
        while stack:
            if (other := stack.pop()) not in ancestors:
                ancestors.add(other)
                stack += self.needs[other] if other in through else ()
        return ancestors
