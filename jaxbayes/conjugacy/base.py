"""What the conjugate families share: reading the terms that depend on a variable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.conjugacy.forms import Form, get_constant, infer_forms
from jaxbayes.conjugacy.graph import FactorGraph, Term
from jaxbayes.model.trace import Values
from jaxbayes.supports import IntegerInterval, Interval

type Slots = dict[str, Array]


class NotConjugateError(Exception):
    """A conditional is not proved to be of a standard family. The message says why."""


class Use(NamedTuple):
    """A term that depends on a variable, and the form of each slot through which it does."""

    term: Term
    forms: dict[str, Form]

    @property
    def slot(self) -> str:
        """The one slot that the variable enters."""
        if len(self.forms) > 1:
            raise NotConjugateError(
                f"it enters both the {' and the '.join(self.forms)} of {self.term.name}"
            )
        return next(iter(self.forms))

    @property
    def form(self) -> Form:
        return self.forms[self.slot]

    def require(self, is_proved: Any, description: str) -> None:
        if not is_proved:
            raise NotConjugateError(
                f"the {' or '.join(self.forms)} of {self.term.name} is not {description}"
            )

    def get_rule[T](self, table: dict[tuple[type, str], T]) -> T:
        """The rule for this family and slot."""
        if (self.term.family, self.slot) not in table:
            raise self.build_mismatch_error()
        return table[self.term.family, self.slot]  # type: ignore[index]

    def build_mismatch_error(self) -> NotConjugateError:
        family = getattr(self.term.family, "__name__", "")
        return NotConjugateError(
            f"the {' and '.join(self.forms)} of the {family} {self.term.name} is not conjugate"
        )


def find_uses(graph: FactorGraph, names: Collection[str]) -> list[Use]:
    """The terms that depend on some parameters. Their flat priors are omitted."""
    forms, uses = infer_forms(graph.jaxpr, [graph.parameters[name] for name in names]), []
    for term in graph.get_markov_blanket(names):
        if term.name in names and term.family is dist.Flat:
            continue
        if term.family not in FAMILIES:
            kind = f"is {term.family.__name__}" if term.family else "is a bare function"
            raise NotConjugateError(f"{term.name} {kind}, which is conjugate to nothing")
        uses.append(Use(term, {slot: forms[x] for slot, x in term.slots.items() if x in forms}))
    return uses


# Families whose density depends on nothing but its slots, and that have a rule.
FAMILIES = {
    *(dist.Normal, dist.LogNormal, dist.HalfNormal, dist.MultivariateNormal, dist.Laplace),
    *(dist.Gamma, dist.InverseGamma, dist.Exponential, dist.ChiSquared, dist.Poisson),
    *(dist.Beta, dist.Uniform, dist.Bernoulli, dist.Binomial, dist.Geometric),
    *(dist.Dirichlet, dist.Categorical, dist.Multinomial, dist.Wishart, dist.InverseWishart),
}


@dataclass(frozen=True, eq=False)
class Conditional(ABC):
    """The full conditional of some parameters, proved to be of a standard family."""

    graph: FactorGraph
    names: tuple[str, ...]
    uses: list[Use]

    @property
    @abstractmethod
    def family(self) -> str:
        """The name of the family, for messages."""

    @abstractmethod
    def compute_distribution(self, values: Values, data: Any) -> dist.Distribution:
        """The conditional distribution, whose values `unpack_values` splits by parameter."""

    def sample(self, key: Array, values: Values, data: Any) -> dict[str, Array]:
        """New values of the parameters, given the others."""
        return self.unpack_values(self.compute_distribution(values, data).sample(key))

    def unpack_values(self, draw: Array) -> dict[str, Array]:
        """The values of the parameters, from a value of `compute_distribution`."""
        return {self.names[0]: draw}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.graph.parameters[self.names[0]].shape

    def linearize_slot(
        self, use: Use, point: Array, values: Values, data: Any
    ) -> tuple[Slots, Callable[[Array], Array], Callable[[Array], Array]]:
        """A term's slots at a point, the Jacobian J of the slot in use, and its transpose.

        Jᵀ sums the contributions of the term's elements for each element of x, through any
        indexing between them. It omits masked elements.
        """
        compute_slots = self.graph.build_function(use.term.slots, self.names, values, data)
        slots = compute_slots({self.names[0]: point})
        event = slots[use.slot].shape[-1:] if use.term.family in VECTOR_FAMILIES else ()

        def compute_slot(x: Array) -> Array:
            value = compute_slots({self.names[0]: x})[use.slot]
            return jnp.broadcast_to(value, use.term.log_prob.shape + event)

        def apply_jacobian(direction: Array) -> Array:
            return jax.jvp(compute_slot, (point,), (direction,))[1]

        def apply_transpose(terms: Array) -> Array:
            result, transpose = jax.vjp(compute_slot, point)
            return transpose(
                mask_missing(slots, jnp.broadcast_to(terms, result.shape), len(event))
            )[0]

        return slots, apply_jacobian, apply_transpose


VECTOR_FAMILIES = (dist.Categorical, dist.Multinomial, dist.Dirichlet)


def mask_missing(slots: Slots, terms: Any, event_ndim: int = 0) -> Array:
    """Real numbers for each element of a term, with zero for those that are masked."""
    terms = jnp.asarray(terms, float)
    if "observed" not in slots:
        return terms
    return jnp.where(jnp.expand_dims(slots["observed"], tuple(range(-event_ndim, 0))), terms, 0.0)


def compute_residual(term: Term, slots: Slots) -> Array:
    """The value of a normal, log-normal or Laplace term, less its location."""
    value = jnp.log(slots["value"]) if term.family is dist.LogNormal else slots["value"]
    return mask_missing(slots, value - slots["loc"], term.family is dist.MultivariateNormal)


def compute_precision(slots: Slots) -> Array:
    """The precision matrix of a multivariate normal term, whichever form it was given in."""
    if "precision" in slots:
        return slots["precision"]
    factor = slots["chol"] if "chol" in slots else jnp.linalg.cholesky(slots["cov"])
    return special.inverse_from_factor(jnp.asarray(factor))


def invert_matrix(matrix: Array) -> Array:
    """The inverse of a positive definite matrix."""
    return compute_precision({"cov": matrix})


def get_bounds(term: Term) -> tuple[float | None, float | None]:
    """The bounds of a parameter's elements, each `None` unless it is a constant."""
    support = getattr(term.support, "element", term.support)
    if not isinstance(support, Interval | IntegerInterval):
        return None, None
    low, high = (
        bound if isinstance(bound, float) else get_constant(bound)
        for bound in (support.low, support.high)
    )
    return low, high
