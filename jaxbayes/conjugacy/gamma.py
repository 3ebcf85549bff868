"""Gamma conditionals: every term is a · log x + b · x^q, with one power q for all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.conjugacy.base import (
    Conditional,
    NotConjugateError,
    Slots,
    Use,
    compute_precision,
    compute_residual,
    find_uses,
    mask_missing,
)
from jaxbayes.conjugacy.graph import FactorGraph, Term
from jaxbayes.model.trace import Values

type Rule = tuple[float, Callable[[Term, Slots], tuple[Any, Any]]]


def _get_normal_coefficients(term: Term, slots: Slots) -> tuple[Any, Any]:
    return -slots.get("count", 1), -0.5 * compute_residual(term, slots) ** 2


# As a function of the slot θ, each log density is A · log θ + B · θ^m. The rule is m, then (A, B).
RULES: dict[tuple[type, str], Rule] = {
    (dist.Gamma, "value"): (1, lambda _, s: (s["shape"] - 1, -s["rate"])),
    (dist.Exponential, "value"): (1, lambda _, s: (0, -s["rate"])),
    (dist.ChiSquared, "value"): (1, lambda _, s: (s["df"] / 2 - 1, -0.5)),
    (dist.InverseGamma, "value"): (-1, lambda _, s: (-s["shape"] - 1, -s["scale"])),
    (dist.HalfNormal, "value"): (2, lambda _, s: (0, -0.5 / s["scale"] ** 2)),
    (dist.Poisson, "rate"): (1, lambda _, s: (s["value"], -1)),
    (dist.Exponential, "rate"): (1, lambda _, s: (1, -s["value"])),
    (dist.Gamma, "rate"): (1, lambda _, s: (s["shape"], -s["value"])),
    (dist.InverseGamma, "scale"): (1, lambda _, s: (s["shape"], -1 / s["value"])),
    (dist.Normal, "scale"): (-2, _get_normal_coefficients),
    (dist.LogNormal, "scale"): (-2, _get_normal_coefficients),
    (dist.HalfNormal, "scale"): (-2, lambda _, s: (-1, -0.5 * s["value"] ** 2)),
    (dist.Laplace, "scale"): (-1, lambda term, s: (-1, -abs(compute_residual(term, s)))),
}

# The precision of a multivariate normal is this power of the matrix that it was given.
MATRIX_POWERS = {"precision": 1, "cov": -1, "chol": -2}


@dataclass(frozen=True, eq=False)
class GammaConditional(Conditional):
    """A density ∝ x^a exp(b · x^q) makes x^q gamma, with shape (a + 1)/q and rate −b.

    So q = 1 is the gamma distribution, q = −1 the inverse gamma, and q = −2 belongs to a standard
    deviation with a flat prior. Each element has its own a and b, which are read at x = 1.
    """

    power: float

    @property
    def family(self) -> str:
        names = {1.0: "gamma", -1.0: "inverse gamma"}
        return names.get(self.power, f"gamma in {self.names[0]}^{self.power:g}")

    def compute_distribution(self, values: Values, data: Any) -> dist.Distribution:
        shape, rate = self.compute_shape_and_rate(values, data)
        return dist.InverseGamma(shape, rate) if self.power == -1 else dist.Gamma(shape, rate)

    def unpack_values(self, draw: Array) -> dict[str, Array]:
        return super().unpack_values(draw if abs(self.power) == 1 else draw ** (1 / self.power))

    def compute_shape_and_rate(self, values: Values, data: Any) -> tuple[Array, Array]:
        """The parameters of the gamma distribution of x^q."""
        a = b = jnp.zeros(self.shape)
        for use in self.uses:
            is_matrix = use.term.family is dist.MultivariateNormal
            coefficients = (
                self._compute_matrix_coefficients
                if is_matrix
                else self._compute_element_coefficients
            )(use, values, data)
            a, b = a + coefficients[0], b + coefficients[1]
        return (a + 1) / self.power, -b

    def _compute_element_coefficients(
        self, use: Use, values: Values, data: Any
    ) -> tuple[Array, Array]:
        """The derivatives of A log θ(x) and of B θ(x)^m at x = 1 are a and q · b."""
        slots, _, apply_transpose = self.linearize_slot(use, jnp.ones(self.shape), values, data)
        m, rule = use.get_rule(RULES)
        (A, B), theta = rule(use.term, slots), slots[use.slot]
        a = apply_transpose(A / jnp.where(theta == 0, 1, theta))
        return a, apply_transpose(B * m * theta ** int(m - 1)) / self.power

    def _compute_matrix_coefficients(
        self, use: Use, values: Values, data: Any
    ) -> tuple[Array, Array]:
        unit_values = {**values, self.names[0]: jnp.ones(self.shape)}
        slots = self.graph.evaluate(use.term.slots, unit_values, data)
        r = compute_residual(use.term, slots)
        count = mask_missing(slots, jnp.ones(r.shape), 1).sum()
        return self.power * count / 2, -0.5 * jnp.sum(
            r * special.apply(compute_precision(slots), r)
        )


def get_term_power(use: Use, is_scalar: bool) -> float:
    """The power q that a term has."""
    if use.term.family is dist.MultivariateNormal and use.slot in MATRIX_POWERS:
        use.require(is_scalar and use.form.is_pure, "a power of it times a fixed matrix")
        m: float = MATRIX_POWERS[use.slot]
    else:
        m, _ = use.get_rule(RULES)
    use.require(use.form.power, "a multiple of a power of it")
    return m * (use.form.power or 0)


def prove_gamma(graph: FactorGraph, name: str) -> GammaConditional:
    """The conditional of a positive parameter."""
    uses, is_scalar = find_uses(graph, [name]), set(graph.parameters[name].shape) <= {1}
    if not uses:
        raise NotConjugateError("its prior is flat, and nothing depends on it")
    first, *others = powers = [get_term_power(use, is_scalar) for use in uses]
    if any(power != first for power in others):
        mismatched = next(use for use, power in zip(uses, powers, strict=True) if power != first)
        source = "its prior" if uses[0].term.name == name else uses[0].term.name
        raise NotConjugateError(
            f"{source} does not suit the {mismatched.slot} of {mismatched.term.name}"
        )
    return GammaConditional(graph, (name,), uses, first)
