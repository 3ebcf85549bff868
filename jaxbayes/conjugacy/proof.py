"""The support of a parameter selects the candidate family of its conditional."""

import math

from jaxbayes import supports
from jaxbayes.conjugacy.base import Conditional, NotConjugateError, get_bounds
from jaxbayes.conjugacy.beta import prove_beta, prove_dirichlet
from jaxbayes.conjugacy.gamma import prove_gamma
from jaxbayes.conjugacy.graph import FactorGraph
from jaxbayes.conjugacy.normal import prove_normal
from jaxbayes.conjugacy.wishart import prove_wishart


def prove_conjugacy(graph: FactorGraph, *names: str) -> Conditional:
    """The full conditional of one parameter, or the joint one of several that are normal.

    Raises:
        NotConjugateError: If it is not of a standard family, or cannot be proved to be.
    """
    if all(is_unbounded(graph, name) for name in names):
        return prove_normal(graph, names)
    if len(names) > 1:
        raise NotConjugateError("they depend on each other, and are not jointly normal")
    prior = graph.terms[names[0]]
    is_real = isinstance(prior.support, supports.Interval)
    if is_real and get_bounds(prior) == (0, math.inf):
        return prove_gamma(graph, prior.name)
    if is_real and get_bounds(prior) == (0, 1):
        return prove_beta(graph, prior.name)
    if isinstance(prior.support, supports.Simplex):
        return prove_dirichlet(graph, prior.name)
    if isinstance(prior.support, supports.PositiveDefinite):
        return prove_wishart(graph, prior.name)
    raise NotConjugateError("no conjugate family has its support")


def is_unbounded(graph: FactorGraph, name: str) -> bool:
    """Whether every element of a parameter ranges over the real line."""
    prior = graph.terms[name]
    is_plain = isinstance(prior.support, supports.Interval | supports.Elementwise)
    return is_plain and get_bounds(prior) == (-math.inf, math.inf)
