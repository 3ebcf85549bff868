"""The parts of a variable that are independent given everything else, and the density of each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.flat import Node
from jaxbayes.conjugacy.axes import Index, find_batch_dependence, find_index_dependence
from jaxbayes.conjugacy.graph import FactorGraph
from jaxbayes.model.trace import Values


@dataclass(frozen=True, eq=False)
class IndependentBlocks:
    """A variable as the rows of a matrix, such that no term of the density depends on two rows.

    Attributes:
        name: The variable.
        shape: Its shape.
        axes: The axes that index the rows. The others run along each row.
        term_indices: For each term's log density, its `Index` along each of `axes`.
    """

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    term_indices: dict[Node, tuple[Index, ...]]

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def column_count(self) -> int:
        return math.prod(n for axis, n in enumerate(self.shape) if axis not in self.axes)

    def to_rows(self, x: Any) -> Array:
        ordered = jnp.transpose(jnp.broadcast_to(x, self.shape), self._order)
        return ordered.reshape(self.row_count, self.column_count)

    def from_rows(self, rows: Array) -> Array:
        ordered = rows.reshape([self.shape[axis] for axis in self._order])
        return jnp.transpose(ordered, np.argsort(self._order).tolist())

    def build_log_density(
        self, graph: FactorGraph, values: Values, data: Any, has_switches: bool = False
    ) -> Callable[[Array], Array]:
        """The log conditional density of each row, up to a constant, given the rows."""
        terms = graph.build_function(
            list(self.term_indices), [self.name], values, data, True, has_switches
        )
        term_indices = [
            [Index(i.axes, graph.evaluate(i.lookups, values, data)) for i in indices]
            for indices in self.term_indices.values()
        ]

        def compute_row_densities(rows: Array) -> Array:
            results = terms({self.name: self.from_rows(rows)})
            return sum(map(self._sum_by_row, results, term_indices), jnp.zeros(self.row_count))

        return compute_row_densities

    @property
    def _order(self) -> list[int]:
        return [*self.axes, *(a for a in range(len(self.shape)) if a not in self.axes)]

    def _sum_by_row(self, term: Array, indices: list[Index]) -> Array:
        direct_axes = [index.axes[0] for index in indices if not index.lookups]
        if len(set(direct_axes)) == len(indices):
            return (
                jnp.moveaxis(term, direct_axes, range(len(direct_axes)))
                .reshape(self.row_count, -1)
                .sum(-1)
            )
        positions = tuple(_broadcast_index(index, term.shape) for index in indices)
        totals = jnp.zeros([self.shape[axis] for axis in self.axes])
        return totals.at[positions].add(term, mode="clip").ravel()


def find_independent_blocks(graph: FactorGraph, name: str) -> IndependentBlocks:
    """The finest split of a parameter into independent parts that can be proved."""
    variable = graph.parameters[name]
    results = find_index_dependence(graph.jaxpr, variable)
    terms = {
        term.log_prob: find_batch_dependence(term.arguments, len(term.log_prob.shape), results)
        for term in graph.get_markov_blanket([name])
        if term.log_prob in results
    }
    axes = tuple(axis for axis in results[variable] if all(axis in x for x in terms.values()))
    term_indices = {term: tuple(indices[axis] for axis in axes) for term, indices in terms.items()}
    return IndependentBlocks(name, variable.shape, axes, term_indices)


def _broadcast_index(index: Index, shape: tuple[int, ...]) -> Array:
    """The index of each element of an array of this shape."""
    sizes = [shape[axis] for axis in index.axes]
    positions = jnp.arange(math.prod(sizes))
    for lookup in reversed(index.lookups):
        positions = jnp.take(jnp.ravel(lookup), positions, mode="clip")  # type: ignore[arg-type]
    ordered = positions.reshape(sizes).transpose(np.argsort(index.axes).tolist())
    return jax.lax.broadcast_in_dim(ordered, shape, sorted(index.axes))
