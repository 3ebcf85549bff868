"""Beta and Dirichlet conditionals: every term counts successes, failures or categories."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes.conjugacy.base import Conditional, Slots, find_uses
from jaxbayes.conjugacy.graph import FactorGraph
from jaxbayes.model.trace import Values


def _encode_one_hot(slots: Slots) -> Array:
    return jnp.asarray(slots["value"])[..., None] == jnp.arange(slots["probs"].shape[-1])


type Rules = dict[tuple[type, str], Callable[[Slots], tuple[Any, Any]]]

# As a function of the slot θ, each log density is A · log θ + B · log(1 − θ). A rule gives (A, B).
CATEGORY_RULES: Rules = {
    (dist.Dirichlet, "value"): lambda s: (s["concentration"] - 1, 0),
    (dist.Categorical, "probs"): lambda s: (_encode_one_hot(s), 0),
    (dist.Multinomial, "probs"): lambda s: (s["value"], 0),
}
BETA_RULES: Rules = CATEGORY_RULES | {
    (dist.Beta, "value"): lambda s: (s["alpha"] - 1, s["beta"] - 1),
    (dist.Uniform, "value"): lambda s: (0, 0),
    (dist.Bernoulli, "probs"): lambda s: (s["value"], 1 - s["value"]),
    (dist.Binomial, "probs"): lambda s: (s["value"], s["trials"] - s["value"]),
    (dist.Geometric, "probs"): lambda s: (1, s["value"]),
}


@dataclass(frozen=True, eq=False)
class BetaConditional(Conditional):
    """Each θ is x or 1 − x. The sign of its derivative assigns the counts to alpha and beta."""

    @property
    def family(self) -> str:
        return "beta"

    def compute_distribution(self, values: Values, data: Any) -> dist.Distribution:
        alpha = beta = ones = jnp.ones(self.shape)
        for use in self.uses:
            slots, apply_jacobian, apply_transpose = self.linearize_slot(
                use, ones / 2, values, data
            )
            (A, B), is_identity = use.get_rule(BETA_RULES)(slots), apply_jacobian(ones) > 0
            alpha = alpha + apply_transpose(jnp.where(is_identity, A, -1.0 * B))
            beta = beta + apply_transpose(jnp.where(is_identity, B, -1.0 * A))
        return dist.Beta(alpha, beta)


@dataclass(frozen=True, eq=False)
class DirichletConditional(Conditional):
    """Each θ is c · xⱼ, so that the derivative of A log θ at x = 1 is the count for xⱼ."""

    @property
    def family(self) -> str:
        return "Dirichlet"

    def compute_distribution(self, values: Values, data: Any) -> dist.Distribution:
        concentration = ones = jnp.ones(self.shape)
        for use in self.uses:
            slots, _, apply_transpose = self.linearize_slot(use, ones, values, data)
            (counts, _), theta = use.get_rule(CATEGORY_RULES)(slots), slots[use.slot]
            concentration = concentration + apply_transpose(
                counts / jnp.where(theta == 0, 1, theta)
            )
        return dist.Dirichlet(concentration)


def prove_beta(graph: FactorGraph, name: str) -> BetaConditional:
    """The conditional of a parameter on the unit interval."""
    uses = find_uses(graph, [name])
    for use in uses:
        use.get_rule(BETA_RULES)
        use.require(use.form.is_copy, "the variable itself, or one minus it")
    return BetaConditional(graph, (name,), uses)


def prove_dirichlet(graph: FactorGraph, name: str) -> DirichletConditional:
    """The conditional of a parameter on the simplex."""
    uses = find_uses(graph, [name])
    for use in uses:
        use.get_rule(CATEGORY_RULES)
        use.require(use.form.power == 1, "made of its elements")
    return DirichletConditional(graph, (name,), uses)
