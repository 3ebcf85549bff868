"""`jb.Tempering`: parallel tempering as a method of `sample`."""

from dataclasses import dataclass

from jaxbayes.errors import InputError, format_names, validate_integer
from jaxbayes.kernels.base import Kernel
from jaxbayes.mcmc.method import TemperedMethod, WarmupRequest
from jaxbayes.mcmc.options import select_default_method
from jaxbayes.mcmc.tempering.density import find_unsupported_parameters
from jaxbayes.mcmc.warmup import WarmupPlan

MIN_REPLICA_COUNT, MAX_REPLICA_COUNT = 3, 1024
"""The posterior and two references are the fewest. A round trip takes at least as many transitions
as there are replicas, so a longer ladder would complete none in a run."""


@dataclass(frozen=True, kw_only=True)
class Tempering(TemperedMethod):
    """Non-reversible parallel tempering, for a posterior with several modes.

    Each chain is a ladder of replicas with two legs. One leads to the posterior from the prior, or
    from a wide t distribution if the prior is improper. The other leads to it from a mixture that
    is fitted to the modes. The default method's warm-up runs first, and starts that fit.
    `Draws.log_evidence` returns the estimate that the ladder gives.

    Args:
        replicas: The number of replicas in each chain. By default it is adapted, up to 48.
        kernel: A reversible kernel that moves the continuous parameters of each replica, such as
            `kernels.RandomWalk(moves=10)` for a model without gradients. It must have a field
            `metric` and report `"acceptance_rate"`. By default, HMC with a few leapfrog steps.
    """

    replicas: int | None = None
    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        if self.replicas is not None and (
            validate_integer("replicas", self.replicas, MIN_REPLICA_COUNT) > MAX_REPLICA_COUNT
        ):
            raise InputError(f"replicas must be at most {MAX_REPLICA_COUNT}, not {self.replicas}.")
        is_kernel = isinstance(self.kernel, Kernel) and hasattr(self.kernel, "metric")
        if self.kernel is not None and not is_kernel:
            raise InputError(
                f"kernel must have a field `metric`, as kernels.RandomWalk() has, not "
                f"{self.kernel!r}."
            )

    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        """Plan the untempered warm-up, after which `mcmc.tuning` starts the ladder."""
        if names := find_unsupported_parameters(request.target):
            raise InputError(
                f"jb.Tempering() cannot move the discrete {format_names(names)}. Each needs a "
                f"proper prior that can be sampled, and elements without a fixed total."
            )
        if self.kernel is None:
            return select_default_method(request.target, request.chain_count).plan_warmup(request)
        from jaxbayes.mcmc.slice import Slice

        return Slice().plan_warmup(request)  # The model may have no gradient.
