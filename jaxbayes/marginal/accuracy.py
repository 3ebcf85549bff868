"""The error of an approximate integral, which no diagnostic of the other parameters can see.

Each effect is integrated along its own axis, with the others at their modes, by the rule in use
and by a finer one. The differences sum to an estimate of the error of the log integral, which is
exact for independent scalar effects. Its gradient gives the bias of the other parameters.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_large_program
from jaxbayes.errors import format_names
from jaxbayes.marginal.density import MarginalDensity
from jaxbayes.marginal.entries import MarginalEntries
from jaxbayes.marginal.laplace import Solution
from jaxbayes.marginal.rules import build_hermite_rule, map_nodes, sum_segments
from jaxbayes.model import DensityArguments, LogDensity, Program, Values

MIN_REFERENCE_NODE_COUNT = 5
MAX_CHECKED_DENSE_COUNT = 32
"""Each dense effect costs evaluations of the whole model, so an evenly spaced subset is used."""
DIFFERENCE_STEP = 0.01
"""In standard errors. The inner search then needs few steps."""
MAX_BIAS = 0.5
"""In standard errors. A bias of this size lowers the coverage of a 95% interval to 92%."""
MAX_LOG_EVIDENCE_ERROR = 1.0
"""Kass and Raftery (1995) call a smaller log Bayes factor not worth more than a bare mention."""


class IntegrationError(NamedTuple):
    """An estimate of what an approximate integral omits.

    Attributes:
        log_error: The true log likelihood less the approximate one.
        bias: The distance, in standard errors, by which that error moves the estimate.
    """

    log_error: float = 0.0
    bias: float = 0.0

    def describe(self, target: LogDensity, includes_evidence: bool = False) -> str:
        """The text of a `ConvergenceWarning`, or `""` if the error does not matter."""
        is_evidence_wrong = includes_evidence and not abs(self.log_error) <= MAX_LOG_EVIDENCE_ERROR
        if self.bias <= MAX_BIAS and not is_evidence_wrong:
            return ""
        assert isinstance(target, MarginalDensity)
        names = format_names(target.integrand.names)
        return (
            f"The integral over {target.method} is inaccurate: its error of about "
            f"{abs(self.log_error):.2g} in the log likelihood moves the other parameters by about "
            f"{self.bias:.2g} standard errors. If {names} form small independent blocks, raise "
            f"node_count in jb.marginalize_parameters; otherwise use jb.sample on the joint model."
        )


def estimate_integration_error(
    target: MarginalDensity,
    solve: Callable[[np.ndarray], Solution | None],
    position: np.ndarray,
    root: np.ndarray,
    fixed: Values,
) -> IntegrationError:
    """The error at a position whose covariance is `root @ root.T`.

    `solve` finds the conditional mode at a position.
    """
    function = partial(_compute_errors, target.program, target.entries)
    compiled = target.program.get_or_build(_compute_errors, lambda: jit_large_program(function))
    arguments = jax.device_put((target.arguments, dict(fixed)))

    def compute_errors(position: np.ndarray) -> np.ndarray:
        return np.asarray(compiled(position, *arguments, solve(position)))

    error, magnitude = compute_errors(position)
    if magnitude < MAX_BIAS:  # Over one standard error, it changes by less than its own size.
        return IntegrationError(float(error), float(magnitude))
    columns = root.T[np.isfinite(root).all(0)]
    changes = [compute_errors(position + DIFFERENCE_STEP * x)[0] - error for x in columns]
    return IntegrationError(float(error), float(np.linalg.norm(changes)) / DIFFERENCE_STEP)


def _compute_errors(
    program: Program,
    entries: MarginalEntries,
    position: Array,
    arguments: DensityArguments,
    fixed: Values,
    solution: Solution,
) -> Array:
    """The sum of the effects' errors, and the sum of their absolute values."""
    values = program.trace_unconstrained(position, arguments, fixed).parameters
    (rule, context), integrand = entries.bind_context(values, arguments), entries.integrand
    structure, size = rule.structure, integrand.size
    sd = jax.lax.rsqrt(solution.hessian.get_diagonal(structure))
    center = integrand.compute_terms(context, integrand.split_effects(solution.mode))
    used_nodes, used_weights = build_hermite_rule(rule.node_count)
    count = max(2 * rule.node_count + 1, MIN_REFERENCE_NODE_COUNT)
    finer_nodes, finer_weights = build_hermite_rule(count)
    nodes = np.concatenate([finer_nodes, used_nodes])

    def sum_errors(is_moved: Array, term_effects: Array) -> Array:
        def compute_log_ratios(node: Array) -> Array:
            effects = integrand.split_effects(solution.mode + node * is_moved * sd)
            change = integrand.compute_terms(context, effects) - center
            return sum_segments(change, term_effects, size) + node**2 / 2

        ratios = map_nodes(compute_log_ratios, len(center), nodes)
        finer = jax.nn.logsumexp(ratios[:count] + finer_weights[:, None], 0)
        used = jax.nn.logsumexp(ratios[count:] + used_weights[:, None], 0)
        errors = jnp.where(is_moved, finer - used, 0)
        return jnp.stack([errors, abs(errors)]).sum(1)

    def sum_dense_error(index: Array) -> Array:
        return sum_errors(jnp.arange(size) == index, jnp.full(len(center), index))

    total, term_count = jnp.zeros(2), len(nodes) * len(center)
    if structure.color_count:
        masks = structure.colors == np.arange(structure.color_count)[:, None]
        total += map_nodes(sum_errors, term_count, masks, structure.term_effects).sum(0)
    if len(dense := structure.dense_indices):
        checked = dense[:: -(-len(dense) // MAX_CHECKED_DENSE_COUNT)]
        total += len(dense) * map_nodes(sum_dense_error, term_count, checked).mean(0)
    return total
