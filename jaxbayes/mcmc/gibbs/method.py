"""The method for Gibbs sampling."""

from collections.abc import Mapping
from typing import Any

from jaxbayes import kernels
from jaxbayes.conjugacy import FactorGraph
from jaxbayes.conjugacy.proof import is_unbounded
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError, format_names, validate_names
from jaxbayes.kernels.base import Kernel
from jaxbayes.mcmc.adaptive_kernels import (
    AdaptiveKernel,
    build_hamiltonian,
    get_block_dimension,
    wrap_user_kernel,
)
from jaxbayes.mcmc.gibbs import planner
from jaxbayes.mcmc.gibbs.blocks import ExactBlock
from jaxbayes.mcmc.gibbs.interweaving import plan_interweaving_steps
from jaxbayes.mcmc.gibbs.joint_moves import plan_joint_moves
from jaxbayes.mcmc.gibbs.plan import USER_REASON, BlockMethod, Plan, Step
from jaxbayes.mcmc.gibbs.sweep import plan_sweep_warmup
from jaxbayes.mcmc.gibbs.user_conditional import UserConditional
from jaxbayes.mcmc.hamiltonian.methods import HMC, INITIAL_KERNEL, NUTS
from jaxbayes.mcmc.method import Method, WarmupRequest
from jaxbayes.mcmc.parameterizations import get_graph
from jaxbayes.mcmc.warmup import WarmupPlan
from jaxbayes.model import LogDensity, ModelLike, build_log_density
from jaxbayes.model.entries import Entry, as_entry


class Gibbs(Method):
    """Gibbs sampling, with an update for each parameter that is derived from the model.

    A parameter is drawn exactly where its full conditional is proved to be normal, gamma, inverse
    gamma, beta, Dirichlet, Wishart or inverse Wishart. One with few possible values is enumerated.
    The rest get slice sampling or NUTS.

    Args:
        blocks: Updates of your own choice, by name or by tuple of names. Each is a method, a
            kernel, or a function written like an entry that returns the full conditional. A
            conditional is checked against the joint density before the run.

    Example:
        ```python
        method = jb.Gibbs({"rate": lambda x: dist.Gamma(2 + x.sum(), 1 + len(x))})
        print(method.plan(counts, data))
        jb.sample(counts, data, seed=0, method=method)
        ```
    """

    def __init__(self, blocks: Mapping[Any, Any] | None = None) -> None:
        if not isinstance(blocks, Mapping | None):
            raise InputError(f"blocks must be a dict of updates by name, not {blocks!r}.")
        self.blocks = [
            (key if isinstance(key, tuple) and key else (key,), choice)
            for key, choice in (blocks or {}).items()
        ]

    def __repr__(self) -> str:
        return f"Gibbs({dict(self.blocks) or ''})"

    def plan(
        self, model: ModelLike, data: Any = None, *, coords: Mapping[str, Any] | None = None
    ) -> Plan:
        """Which variable gets which update, and why. Print it to see a table."""
        return self._build_plan(build_log_density(model, data, coords))

    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        return plan_sweep_warmup(request, self._build_plan(request.target))

    def _build_plan(self, target: LogDensity) -> Plan:
        remaining, steps = dict(target.program.variables), []
        for names, choice in self.blocks:
            for name in validate_names("blocks", names, target.program.variables):
                if remaining.pop(name, None) is None:
                    raise InputError(f"blocks names {name!r} twice. Give it one update.")
            steps += _plan_user_steps(target, names, choice)
        planned = tuple(name for name, variable in remaining.items() if 0 not in variable.shape)
        steps += planner.plan_default_steps(target, planned)
        graph = get_graph(target)
        depths = {name: depth for depth, name in enumerate(graph.terms)}
        steps.sort(key=lambda step: _get_sort_key(target, graph, depths, step))
        steps += plan_joint_moves(target, planned)
        return Plan((*steps, *plan_interweaving_steps(graph, planned)))


def _get_sort_key(
    target: LogDensity, graph: FactorGraph, depths: dict[str, int], step: Step
) -> tuple[bool, bool, int]:
    """Means, then scales, then labels; and among each, children before their parents.

    The first sweep then carries the data up the model.
    """
    name, depth = step.variables[0], max(depths[name] for name in step.variables)
    return target.program.variables[name].is_discrete, not is_unbounded(graph, name), -depth


def _plan_user_steps(target: LogDensity, names: tuple[str, ...], choice: Any) -> list[Step]:
    """The steps for one item of `blocks`."""
    if isinstance(choice, Gibbs) and not choice.blocks:
        return planner.plan_default_steps(target, names)
    if isinstance(choice, BlockMethod):
        return choice.plan_steps(target, names)
    if isinstance(choice, Kernel):
        kernel = wrap_user_kernel(choice, get_block_dimension(target, names))
        return [planner.plan_kernel_step(target, names, kernel)]
    if isinstance(choice, NUTS | HMC):
        return [
            planner.plan_kernel_step(
                target, names, _build_hamiltonian_kernel(choice, get_block_dimension(target, names))
            )
        ]
    if isinstance(choice, type) or not (
        callable(choice) or isinstance(choice, Distribution | Entry)
    ):
        raise InputError(
            f"The update of {format_names(names)} must be a method, such as jb.Slice(), or a "
            f"function that returns the full conditional, not {choice!r}."
        )
    if len(names) > 1:
        raise InputError(
            f"A conditional is for one variable: give one for each of {format_names(names)}."
        )
    program = target.program
    fresh = UserConditional(program, names[0], as_entry(names[0], choice))
    trace_key = fresh.compute_trace_key(target.arguments)
    conditional = program.get_or_build((UserConditional, *names, choice, trace_key), lambda: fresh)
    return [
        Step(
            names,
            "your conditional",
            USER_REASON,
            ExactBlock(conditional),
            validate=conditional.validate,
        )
    ]


def _build_hamiltonian_kernel(choice: NUTS | HMC, dimension: int) -> AdaptiveKernel:
    kernel: kernels.NUTS | kernels.HMC
    if isinstance(choice, NUTS):
        kernel = kernels.NUTS(planner.INITIAL_STEP_SIZE, max_depth=choice.max_depth)
    else:
        kernel = kernels.HMC(
            planner.INITIAL_STEP_SIZE, float(choice.length or INITIAL_KERNEL.length)
        )
    return build_hamiltonian(kernel, dimension, choice.target_accept, choice.metric != "diagonal")
