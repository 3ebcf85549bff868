"""The method for Metropolis-Hastings sampling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbayes import kernels
from jaxbayes._jaxpr.capture import compute_trace_key
from jaxbayes.errors import InputError, format_suggestion
from jaxbayes.kernels.base import select
from jaxbayes.mcmc import adaptive_kernels
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel
from jaxbayes.mcmc.chain_mapping import select_chain_mapping
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.parameterizations import build_unconstrained_density
from jaxbayes.mcmc.single_kernel import SingleKernelMethod
from jaxbayes.model import LogDensity, Program
from jaxbayes.model.density import get_named_leaves
from jaxbayes.model.entries import annotate_errors
from jaxbayes.model.trace import Values
from jaxbayes.random import convert_to_threefry, describe_key

MIN_SCREENED_COST = 3000
"""A cheaper log density costs little more than the approximation that would screen it."""
USER_PROPOSAL_WINDOW_LENGTH = 300
"""An untuned proposal, with one candidate for each draw, mixes slowly."""


@dataclass(frozen=True)
class Metropolis(SingleKernelMethod):
    """Metropolis-Hastings sampling. It needs no gradient.

    By default it is a random walk on the unconstrained scale, which learns the posterior's
    covariance in warm-up, and tries as many candidates for each draw as there are parameters.
    A proposal of your own works on constrained values, held in a dict by name (for a `Density`, in
    a pytree like its `init`), and is not tuned.

    Args:
        propose: `propose(key, current)` draws a candidate. What it leaves out stays as it is.
        log_proposal: `log_proposal(to, given)` is the log density of proposing `to` from `given`.
        symmetric: Says that the proposal is symmetric, so that it needs no `log_proposal`.

    Example:
        ```python
        def propose(key, current):
            return {"rate": current["rate"] + 0.5 * jax.random.normal(key)}


        jb.sample(counts, data, seed=0, method=jb.Metropolis(propose, symmetric=True))
        ```
    """

    propose: Callable[[Array, Any], Any] | None = None
    log_proposal: Callable[[Any, Any], Any] | None = None
    symmetric: bool = False

    def __post_init__(self) -> None:
        if not all(f is None or callable(f) for f in (self.propose, self.log_proposal)):
            raise InputError("propose and log_proposal must be functions.")
        if self.propose is None and self.log_proposal is not None:
            raise InputError("log_proposal is the density of propose, which is missing.")
        if self.propose is not None and bool(self.symmetric) == (self.log_proposal is not None):
            raise InputError(
                "A proposal needs exactly one of log_proposal=, for the Hastings ratio, and "
                "symmetric=True, which says that the ratio is one."
            )

    @property
    def is_constrained(self) -> bool:
        return self.propose is not None

    def build_block_kernel(self, target: LogDensity, names: tuple[str, ...]) -> AdaptiveKernel:
        if self.propose is None:
            return adaptive_kernels.build_random_walk(
                adaptive_kernels.get_block_dimension(target, names)
            )
        program = target.program
        fresh = UserProposal(program, self.propose, self.log_proposal)
        current = {name: program.parameter_shapes[name] for name in names}
        trace_key = compute_trace_key(fresh.draw_with_density, describe_key(), current)
        proposal = program.get_or_build((UserProposal, self, trace_key), lambda: fresh)
        kernel = kernels.Metropolis(proposal.draw, None if self.symmetric else proposal.log_density)
        return AdaptiveKernel(
            "Metropolis-Hastings",
            kernel,
            window_length=USER_PROPOSAL_WINDOW_LENGTH,
            is_constrained=True,
        )

    def build_model_kernel(self, request: WarmupRequest) -> AdaptiveKernel:
        if self.propose is not None:
            return super().build_model_kernel(request)
        # Vectorized chains evaluate the density if any one of them needs it.
        is_costly = (
            build_unconstrained_density(request.target).parameterization.cost > MIN_SCREENED_COST
        )
        is_screened = is_costly and not select_chain_mapping(request.chain_count).is_vectorized
        return adaptive_kernels.build_random_walk(
            request.target.program.get_dimension(), is_screened
        )


@dataclass(frozen=True, eq=False)
class UserProposal:
    """A user's proposal, converted to and from the kernel's flat dict of values."""

    program: Program
    propose: Callable[[Array, Any], Any]
    log_proposal: Any

    def draw(self, key: Array, current: Values) -> Values:
        with annotate_errors("propose(key, current)"):
            proposed = self.propose(convert_to_threefry(key), self._nest_values(current))
        proposed = get_named_leaves(proposed) if self.program.parameter_tree else proposed
        if not isinstance(proposed, Mapping):
            raise InputError(
                f"propose must return a dict of values by name, like its argument, such as "
                f"{{{next(iter(current))!r}: ...}}."
            )
        candidate, is_integer = dict(current), jnp.array(True)
        for name, value in proposed.items():
            if name not in current:
                raise InputError(
                    f"propose cannot move {name!r} here. {format_suggestion(name, current)}"
                )
            if (shape := jnp.shape(value := jnp.asarray(value))) != current[name].shape:
                raise InputError(f"propose gave {name!r} shape {shape}, not {current[name].shape}.")
            candidate[name] = value.astype(current[name].dtype)
            if self.program.variables[name].is_discrete:
                is_integer &= jnp.all(candidate[name] == value)
        # A fraction has no probability. Rounding it would change the proposal, so it is rejected.
        return select(is_integer, candidate, dict(current))

    def log_density(self, to: Values, given: Values) -> Array:
        with annotate_errors("log_proposal(to, given)"):
            return jnp.sum(self.log_proposal(self._nest_values(to), self._nest_values(given)))

    def draw_with_density(self, key: Array, current: Values) -> tuple[Values, Array | None]:
        candidate = self.draw(key, current)
        return candidate, self.log_proposal and self.log_density(candidate, current)

    def _nest_values(self, values: Values) -> Any:
        density = self.program.parameter_tree
        return (
            density.nest(values) if density and len(values) == len(density.names) else dict(values)
        )
