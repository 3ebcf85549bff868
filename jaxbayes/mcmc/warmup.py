"""The warm-up loop, which runs any schedule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes.adaptation.schedule import Phase
from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import ChainState, Kernel
from jaxbayes.mcmc.chain_mapping import REPLICATED, select_chain_mapping
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.driver import run_chains
from jaxbayes.mcmc.loops import LoopSignature
from jaxbayes.mcmc.monitor import Monitor
from jaxbayes.mcmc.records import ChainKeys, DriverKernel, Records
from jaxbayes.pytree import Pytree


class WarmupState[S: ChainState, A](NamedTuple):
    """Everything that one window passes to the next.

    Attributes:
        chains: The kernel's states, with a leading chain axis.
        adaptation: The states of the phase's adapters.
        probe_count: The gradients that updates have evaluated outside the chains.
        is_done: Whether the last update found that the phase has converged.
    """

    density: ChainDensity
    chains: S
    adaptation: A
    probe_count: Numbers = 0
    is_done: Numbers = False


class Window(NamedTuple):
    """The position of a window in the schedule. The fields are traced under `jit`.

    Attributes:
        number: Its index in its phase.
        start: The number of transitions before it.
        is_last: Whether its phase has no window after it.
    """

    number: Numbers
    start: Numbers
    length: Numbers
    is_last: Numbers


class PhaseAdapter[S: ChainState, A](Pytree, ABC):
    """The configuration of a phase, composed of the adapters in `jaxbayes.adaptation`.

    `init_state`, `build_kernel` and `update_state` are pure, and have no Python branch on a value.
    The `get_` methods choose shapes, so they run on the host.

    Attributes:
        allows_thinning: Whether `update_state` may be given draws that are not consecutive.
    """

    allows_thinning: ClassVar[bool] = False

    def init_state(self, previous: WarmupState[Any, Any]) -> WarmupState[S, A]:
        """Convert the state of the previous phase. This may remap the chains."""
        return previous

    def get_window_length(self, adaptation: A) -> int | None:
        """Return a length that replaces the scheduled one. 0 ends the phase."""
        return None

    def get_record_shape(self, adaptation: A, length: int) -> tuple[int, int]:
        """Return how many draws to record at the end of a window, and the transitions for each."""
        return length, 1

    @abstractmethod
    def build_kernel(self, state: WarmupState[S, A], window: Window) -> DriverKernel:
        """Return the kernel for `window`."""

    @abstractmethod
    def update_state(
        self, state: WarmupState[S, A], window: Window, chains: S, records: Records
    ) -> WarmupState[S, A]:
        """Adapt to `window`, which has moved `state.chains` to `chains`."""


type Schedule = Sequence[Phase[PhaseAdapter[Any, Any]]]


class AdaptationResult(NamedTuple):
    """The sampler that a warm-up has tuned.

    Attributes:
        description: The text of `draws.attrs["method"]`.
        transitions_per_draw: The thinning that is applied before the user's own.
    """

    kernel: Kernel
    description: str
    transitions_per_draw: int = 1


class WarmupPlan(NamedTuple):
    """A method's warm-up for one call.

    Attributes:
        signatures: The loops to compile in the background. The last is that of sampling.
        initialize: Finds the initial positions, and returns the state before the first phase.
        finalize: Returns the sampler for the state after the last phase.
        batch: The same warm-up for `batch=`, if it needs no changes.
    """

    density: ChainDensity
    signatures: Sequence[LoopSignature]
    initialize: Callable[[], WarmupState[Any, Any]]
    schedule: Schedule
    finalize: Callable[[WarmupState[Any, Any]], AdaptationResult]
    batch: "BatchWarmupPlan | None" = None


class BatchWarmupPlan(NamedTuple):
    """A method's warm-up for one data set, in a form that `vmap` can apply to many.

    Attributes:
        stack_arguments: Given `density.arguments` and data with a leading axis of data sets,
            returns arguments in which every leaf that differs between data sets has that axis.
        init_state: `init_state(density, positions, discrete)` is pure. It returns the state before
            the first phase, and whether each chain can start there.
        build_kernel: `build_kernel(adaptation)` is pure. It returns the kernel for sampling.
        validate: Checks the chains of one data set after initialization, on the host.
    """

    density: ChainDensity
    stack_arguments: Callable[[Any, dict[str, np.ndarray]], Any]
    init_state: Partial
    schedule: Schedule
    build_kernel: Partial
    description: str
    validate: Callable[[ChainDensity, Any], None] = lambda density, chains: None


@np.errstate(all="ignore")
def run_warmup(
    schedule: Schedule,
    state: WarmupState[Any, Any],
    keys: ChainKeys,
    monitor: Monitor | None = None,
) -> tuple[WarmupState[Any, Any], ChainKeys, int]:
    """Run each window of each phase, and adapt after it.

    Returns:
        The final state, the advanced keys, and the number of gradients that the chains evaluated.
    """
    gradient_count = 0
    for phase in schedule:
        adapter, number = phase.adapter, 0
        state = adapter.init_state(state)
        while length := phase.get_window_length(
            number, keys.offset, adapter.get_window_length(state.adaptation)
        ):
            is_last = not phase.get_window_length(number + 1, keys.offset + length)
            window = Window(number, keys.offset, length, is_last)
            kernel, chains = adapter.build_kernel(state, window), state.chains
            count, thin = adapter.get_record_shape(state.adaptation, length)
            skipped = length - count * thin
            for count, thin in [(1, skipped)] * bool(skipped) + [(count, thin)]:  # noqa: B020
                chains, records = run_chains(
                    kernel, state.density, chains, keys, count, thin=thin, monitor=monitor
                )
                kernel, keys = records.adapted_kernel or kernel, keys.advance(count * thin)
                gradient_count += records.gradient_count
            is_resident = isinstance(chains.log_density, jax.Array)
            update = _update_on_device if is_resident else type(adapter).update_state
            state, number = update(adapter, state, window, chains, records), number + 1
            if phase.stops_early and np.all(state.is_done):
                break
    return state, keys, gradient_count


def _update_on_device[S: ChainState, A](
    adapter: PhaseAdapter[S, A],
    state: WarmupState[S, A],
    window: Window,
    chains: S,
    records: Records,
) -> WarmupState[S, A]:
    """Run `adapter.update_state` as one compiled call, on records that the driver left there."""
    mapping = select_chain_mapping(len(chains.log_density))
    update = state.density.get_or_build(
        (_update_on_device, type(adapter), mapping),
        lambda: jit_for_device(
            type(adapter).update_state, out_shardings=mapping.get_sharding(REPLICATED)
        ),
    )
    return update(*mapping.put((adapter, state, window, chains, records), REPLICATED))
