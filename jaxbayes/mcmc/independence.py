"""The method for the independence sampler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes import kernels
from jaxbayes.arrays import Numbers
from jaxbayes.conjugacy.graph import Term
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error, InputError, format_names
from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction
from jaxbayes.kernels.metrics import DenseMetric, Metric
from jaxbayes.kernels.step_size import StepSizeTuning, TuningState
from jaxbayes.mcmc import adaptive_kernels
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel
from jaxbayes.mcmc.gibbs.user_conditional import expand_to_shape
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.parameterizations import build_constrained_density, get_graph
from jaxbayes.mcmc.single_kernel import SingleKernelMethod
from jaxbayes.model import LogDensity
from jaxbayes.model.trace import Values
from jaxbayes.pytree import Pytree
from jaxbayes.results.fit import resolve_init
from jaxbayes.variates import standard

DEGREES_OF_FREEDOM = 3.0
"""The heaviest tails with a finite variance, which keep the importance weights bounded."""


@dataclass(frozen=True, eq=False)
class Independence(SingleKernelMethod):
    """The independence sampler: Metropolis-Hastings with a proposal that ignores the current value.

    Args:
        proposal: A distribution for each parameter by name, or just the distribution if there is
            one parameter. It is on the constrained scale, and must cover the prior's support. By
            default it is a Student t on the unconstrained scale, with the mode and the curvature
            of the posterior.

    Example:
        ```python
        jb.sample(counts, data, seed=0, method=jb.Independence(dist.Gamma(4, 1)))
        ```
    """

    proposal: Distribution | Mapping[str, Distribution] | None = None

    @property
    def is_constrained(self) -> bool:
        return self.proposal is not None

    def build_block_kernel(self, target: LogDensity, names: tuple[str, ...]) -> AdaptiveKernel:
        if self.proposal is None:
            return _build_adaptive_independence(adaptive_kernels.get_block_dimension(target, names))
        kernel = kernels.Independence(_build_product_proposal(self.proposal, target, names))
        return AdaptiveKernel("independence", kernel, is_constrained=True)

    def build_model_kernel(self, request: WarmupRequest) -> AdaptiveKernel:
        from jaxbayes.optimize import Objective, maximize

        if self.proposal is not None:
            return super().build_model_kernel(request)
        start = resolve_init(request.target, request.init)
        start = dict(start) if isinstance(start, Mapping) else None
        mode = maximize(Objective(request.target, "unconstrained"), start)
        if mode.status != "converged":
            raise Error(
                f"jb.Independence() needs a mode to fit its proposal at. {mode.message} Or give it "
                f"a proposal, or use another method."
            )
        proposal = StudentTProposal(mode.position, DenseMetric(mode.root, np.linalg.inv(mode.root)))
        return AdaptiveKernel("independence, from a t at the mode", kernels.Independence(proposal))


class StudentTProposal(Pytree):
    """A multivariate t, up to its constant, given by its center and the map that whitens it."""

    center: Numbers
    metric: Metric

    def sample(self, key: Array) -> Array:
        normal_key, radius_key = jax.random.split(key)
        radius = standard.chi_squared_factor(radius_key, DEGREES_OF_FREEDOM, ())
        return self.center + radius * self.metric.colour(
            standard.normal(normal_key, self.center.shape)
        )

    def log_prob(self, x: Array) -> Array:
        z, df = self.metric.whiten(x - self.center), DEGREES_OF_FREEDOM
        return -(df + len(z)) / 2 * jnp.log1p(z @ z / df)


class ProductProposal(Pytree):
    """Independent distributions by name."""

    distributions: dict[str, Distribution]

    def sample(self, key: Array) -> Values:
        distributions = enumerate(self.distributions.items())
        return {
            name: distribution.sample(jax.random.fold_in(key, k))
            for k, (name, distribution) in distributions
        }

    def log_prob(self, values: Values) -> Array:
        return jnp.stack(
            [
                distribution.log_prob(values[name]).sum()
                for name, distribution in self.distributions.items()
            ]
        ).sum()


def _build_product_proposal(
    proposal: Any, target: LogDensity, names: tuple[str, ...]
) -> ProductProposal:
    distributions = dict(proposal) if isinstance(proposal, Mapping) else {names[0]: proposal}
    if distributions.keys() != set(names) or not all(
        isinstance(x, Distribution) for x in distributions.values()
    ):
        raise InputError(
            f"proposal must be a dict with a distribution for each of {format_names(names)}."
        )
    for name, distribution in distributions.items():
        variable, prior = (
            target.program.variables[name],
            get_graph(target).terms[name],
        )
        if not _covers_support(distribution.support, prior.support, _get_bounds(target, prior)):
            raise InputError(
                f"The proposal for {name!r} gives only values that are {distribution.support}, so "
                f"the chain would miss part of the posterior. It must cover the support of the "
                f"prior."
            )
        distributions[name] = expand_to_shape(
            distribution, variable.shape, f"The proposal for {name!r}"
        )
    return ProductProposal(distributions)


def _get_bounds(target: LogDensity, prior: Term) -> list[Any]:
    """The bounds of a parameter's elements, each `None` if it depends on other parameters."""
    support: Any = getattr(prior.support, "element", prior.support)
    if not hasattr(support, "low"):
        return [None, None]
    graph, arguments = get_graph(target), build_constrained_density(target).arguments
    varying = graph.get_dependents(target.program.variables)
    return [
        x if isinstance(x, float) else None if x in varying else graph.evaluate(x, {}, arguments)
        for x in (support.low, support.high)
    ]


def _covers_support(proposed: Any, required: Any, required_bounds: list[Any]) -> bool:
    if proposed.is_discrete != required.is_discrete:
        return False
    if type(proposed) is type(required) and proposed.event_ndim:
        return True
    proposed, (low, high) = getattr(proposed, "element", proposed), required_bounds
    if not hasattr(proposed, "low"):
        return False
    return bool(
        (low is None or np.all(proposed.low <= low))
        and (high is None or np.all(proposed.high >= high))
    )


class AdaptiveIndependence(Kernel[TuningState]):
    """A random walk while it is tuned, and then an independence sampler fitted to its draws."""

    walk: StepSizeTuning
    center: Numbers

    def init(self, log_density: LogDensityFunction, position: Array) -> TuningState:
        return self.walk.init(log_density, position)

    def step(
        self, key: Array, log_density: LogDensityFunction, state: TuningState
    ) -> tuple[TuningState, Info]:
        def run_independence() -> tuple[TuningState, Array]:
            kernel = kernels.Independence(StudentTProposal(self.center, self.walk.kernel.metric))
            after, info = kernel.step(key, log_density, kernel.init(log_density, state.position))
            return state._replace(inner=kernels.Point(*after[:2])), info["acceptance_rate"]

        def run_walk() -> tuple[TuningState, Array]:
            after, info = self.walk.step(key, log_density, state)
            return after, info["acceptance_rate"]

        after, acceptance_rate = lax.cond(self.walk.gain > 0, run_walk, run_independence)
        return after, {"acceptance_rate": acceptance_rate}


def _build_adaptive_independence(dimension: int) -> AdaptiveKernel:
    """The mode of a Gibbs block moves with the other blocks, so its draws are fitted instead."""
    walk = adaptive_kernels.build_random_walk(dimension)
    kernel = AdaptiveIndependence(walk.kernel, np.zeros(dimension))  # type: ignore[arg-type]
    description = "independence, from a t fitted in warm-up"
    return AdaptiveKernel(description, kernel, _update_kernel, walk.window_length)


def _update_kernel(kernel: AdaptiveIndependence, draws: TuningState) -> tuple[Kernel, Numbers]:
    walk = adaptive_kernels.update_step_size(kernel.walk, draws)
    walk, has_converged = adaptive_kernels.update_walk(walk, draws)
    return AdaptiveIndependence(walk, draws.position.mean((0, 1))), has_converged
