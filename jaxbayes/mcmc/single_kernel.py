"""Methods that consist of one kernel, for a whole model or for a block of a Gibbs sweep."""

from abc import abstractmethod
from dataclasses import dataclass

from jaxbayes.kernels.base import Kernel
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel, get_block_dimension, wrap_user_kernel
from jaxbayes.mcmc.block_warmup import plan_block_warmup
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.gibbs import planner
from jaxbayes.mcmc.gibbs.method import Gibbs
from jaxbayes.mcmc.gibbs.plan import BlockMethod, Step
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.parameterizations import build_constrained_density, build_unconstrained_density
from jaxbayes.mcmc.warmup import WarmupPlan
from jaxbayes.model import LogDensity


class SingleKernelMethod(BlockMethod):
    """A method with one `AdaptiveKernel`. Gibbs updates any discrete parameters that it cannot."""

    @abstractmethod
    def build_block_kernel(self, target: LogDensity, names: tuple[str, ...]) -> AdaptiveKernel:
        """Return the kernel for the parameters in `names`."""

    def build_model_kernel(self, request: WarmupRequest) -> AdaptiveKernel:
        """Return the kernel for all the parameters."""
        return self.build_block_kernel(request.target, tuple(request.target.program.variables))

    @property
    def is_constrained(self) -> bool:
        """Whether the kernel moves constrained values."""
        return False

    def plan_steps(self, target: LogDensity, names: tuple[str, ...]) -> list[Step]:
        return [planner.plan_kernel_step(target, names, self.build_block_kernel(target, names))]

    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        target = request.target
        if target.program.discrete and not self.is_constrained:
            continuous = tuple(target.program.get_slices())
            return Gibbs({continuous: self} if continuous else None).plan_warmup(request)
        kernel = self.build_model_kernel(request)
        if kernel.is_constrained:
            density: ChainDensity = build_constrained_density(target)
        else:
            density = build_unconstrained_density(target, kernel.keeps_derivatives)
        return plan_block_warmup(request, density, [kernel], kernel.description)


@dataclass(frozen=True)
class UserKernelMethod(SingleKernelMethod):
    """A user's kernel, which runs unchanged on the unconstrained vector of the parameters."""

    kernel: Kernel

    def build_block_kernel(self, target: LogDensity, names: tuple[str, ...]) -> AdaptiveKernel:
        return wrap_user_kernel(self.kernel, get_block_dimension(target, names))
