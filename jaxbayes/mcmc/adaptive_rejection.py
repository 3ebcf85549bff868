"""The method for Gibbs updates by adaptive rejection."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes import supports
from jaxbayes.errors import Error, InputError
from jaxbayes.kernels.base import Info
from jaxbayes.kernels.gibbs import Block, Values
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.gibbs.method import Gibbs
from jaxbayes.mcmc.gibbs.plan import USER_REASON, BlockMethod, Step
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.parameterizations import JointDensity, get_graph
from jaxbayes.mcmc.warmup import WarmupPlan
from jaxbayes.model import LogDensity
from jaxbayes.pytree import static
from jaxbayes.variates.adaptive import adaptive_draw


@dataclass(frozen=True)
class AdaptiveRejection(BlockMethod):
    """Exact draws from each element's full conditional in turn (Gilks and Wild 1992).

    Each conditional must be log-concave on the constrained scale. One that is found not to be is an
    error.

    Example:
        ```python
        jb.sample(pumps, data, seed=0, method=jb.Gibbs({"alpha": jb.AdaptiveRejection()}))
        ```
    """

    def plan_steps(self, target: LogDensity, names: tuple[str, ...]) -> list[Step]:
        terms, blocks = get_graph(target).terms, map(AdaptiveRejectionBlock, names)
        for name in names:
            if not isinstance(terms[name].support, supports.Interval):
                raise InputError(
                    f"Adaptive rejection draws real numbers from an interval, which does not suit "
                    f"{name!r}. Leave it out of blocks."
                )
        return [
            Step((x.name,), "adaptive rejection", USER_REASON, x, validate=x.validate_draws)
            for x in blocks
        ]

    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        continuous = tuple(request.target.program.get_slices())
        return Gibbs({continuous: self} if continuous else None).plan_warmup(request)


class AdaptiveRejectionBlock(Block):
    """A draw that fails is NaN, and so is every draw after it."""

    name: str = static()

    def update(
        self, key: Array, log_density: JointDensity, values: Values, memory: Any
    ) -> tuple[Values, Any, Info]:
        program, data, name = log_density.program, log_density.arguments, self.name
        support, shape = (
            program.trace_constrained(values, data).distributions[name].support,
            values[name].shape,
        )
        low, high = (jnp.broadcast_to(end, shape).ravel() for end in (support.low, support.high))

        def update_element(k: Array, x: Array) -> Array:
            def compute_conditional(element: Array) -> Array:
                changed = x.at[k].set(element).reshape(shape)
                return log_density.sum_blanket(
                    [name],
                    program.trace_constrained(
                        values | {name: changed}, data, rejects_failures=True
                    ),
                )

            draw, _ = adaptive_draw(
                jax.random.fold_in(key, k), compute_conditional, x[k], low[k], high[k]
            )
            return x.at[k].set(draw)

        return (
            {name: lax.fori_loop(0, len(low), update_element, values[name].ravel()).reshape(shape)},
            None,
            {},
        )

    def validate_draws(self, density: ChainDensity, values: Values) -> None:
        if np.isnan(values[self.name]).any():
            raise Error(
                f"Adaptive rejection failed for {self.name!r}: a full conditional is not "
                f"log-concave, or is improper. Use jb.Slice(), which needs no concavity."
            )
