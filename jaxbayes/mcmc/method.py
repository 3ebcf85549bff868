"""The interface between `sample` and its `method=`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.kernels.base import Kernel
from jaxbayes.mcmc.warmup import BatchWarmupPlan, WarmupPlan
from jaxbayes.model import LogDensity
from jaxbayes.optimize.modes import ModeSearch


class WarmupRequest(NamedTuple):
    """The arguments of `sample` that a method needs.

    Attributes:
        init: The user's `init=`.
        budget: The exact number of warm-up transitions, or `None` to let the method decide.
        rng: The generator of the initial positions.
        get_search: Returns the search for modes, or `None` if it is off. Its first call runs it.
    """

    target: LogDensity
    chain_count: int
    init: Any
    budget: int | None
    rng: np.random.Generator
    get_search: Callable[[], ModeSearch | None] = lambda: None


class Method(ABC):
    """A sampling algorithm and its options, independent of any model.

    Attributes:
        needs_many_chains: Whether the default is many chains on every device.
        vectorizes_well: Whether it is so on an accelerator, where each chain waits for the slowest.
        turns_to_tempering: Whether tempering replaces it where it cannot mix between modes.
    """

    needs_many_chains: ClassVar[bool] = False
    vectorizes_well: ClassVar[bool] = True
    turns_to_tempering: ClassVar[bool] = False

    @abstractmethod
    def plan_warmup(self, request: WarmupRequest) -> WarmupPlan:
        """Select the parameterization, the kernel and the warm-up schedule for a model."""

    def plan_batch_warmup(self, request: WarmupRequest) -> BatchWarmupPlan:
        """Plan the warm-up of each data set of a batch. `request.target` is one of them."""
        if self.needs_many_chains or (plan := self.plan_warmup(request).batch) is None:
            raise InputError(f"method={self!r} cannot be combined with batch=. Omit method=.")
        return plan


class TemperingOptions(NamedTuple):
    """The user's options, or the limits under which the default method turns to tempering.

    Attributes:
        transition_count: The transitions of each chain after warm-up, before automatic thinning.
        max_gradient_count: The gradients that warm-up and sampling may evaluate in all.
    """

    replica_count: int | None = None
    kernel: Kernel | None = None
    transition_count: int = 1
    max_gradient_count: float = math.inf


class TemperedMethod(Method):
    """A method whose own warm-up is followed by that of parallel tempering, with these options."""

    replicas: int | None
    kernel: Kernel | None


def is_per_chain_init(init: Any) -> bool:
    """Return whether `init=` is a list with a dict of values for each chain."""
    return (
        isinstance(init, Sequence) and len(init) > 0 and all(isinstance(x, Mapping) for x in init)
    )
