"""The method for slice sampling."""

from dataclasses import dataclass

from jaxbayes.mcmc import adaptive_kernels
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel
from jaxbayes.mcmc.gibbs import planner
from jaxbayes.mcmc.gibbs.plan import Step
from jaxbayes.mcmc.single_kernel import SingleKernelMethod
from jaxbayes.model import LogDensity


@dataclass(frozen=True)
class Slice(SingleKernelMethod):
    """Slice sampling, with stepping out and shrinkage (Neal 2003). It needs no gradient.

    Warm-up adapts the widths, and rotates the axes until they are uncorrelated. A transition costs
    about six evaluations of the density for each coordinate.

    Example:
        ```python
        jb.sample(model, data, seed=0, method=jb.Slice())
        ```
    """

    def plan_steps(self, target: LogDensity, names: tuple[str, ...]) -> list[Step]:
        variables = target.program.variables
        groups = [(name,) for name in names if variables[name].is_discrete]
        real = tuple(name for name in names if not variables[name].is_discrete)
        return [
            planner.plan_slice_step(target, group[0])
            if planner.is_elementwise(target, group)
            else planner.plan_kernel_step(target, group, self.build_block_kernel(target, group))
            for group in [real, *groups]
            if group
        ]

    def build_block_kernel(self, target: LogDensity, names: tuple[str, ...]) -> AdaptiveKernel:
        return adaptive_kernels.build_slice(adaptive_kernels.get_block_dimension(target, names))
