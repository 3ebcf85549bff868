"""The argument and result types of the driver."""

from typing import Any, NamedTuple

import numpy as np

from jaxbayes.adaptation.snaper import SNAPERAdapter, SNAPERState
from jaxbayes.kernels.base import Info, Kernel
from jaxbayes.kernels.lockstep import LockStepHMC
from jaxbayes.results.mixing_screen import DrawSummary


class ChainKeys(NamedTuple):
    """The random keys of a run. Transition i of chain c has the key `fold_in(key_data[c], i)`.

    Attributes:
        key_data: A row for each chain. Rows beyond the number of chains that run are ignored.
        offset: The index of the next transition.
    """

    key_data: np.ndarray
    offset: int = 0

    def advance(self, transition_count: int) -> "ChainKeys":
        return ChainKeys(self.key_data, self.offset + transition_count)


class PerChainKernel(NamedTuple):
    """A different kernel for each chain. Every leaf of `kernels` has a leading chain axis."""

    kernels: Kernel


class CrossChainKernel(NamedTuple):
    """A shared kernel that `adapter` updates on the device after each transition of all chains."""

    kernel: LockStepHMC
    adapter: SNAPERAdapter
    state: SNAPERState


type DriverKernel = Kernel | PerChainKernel | CrossChainKernel


class Records(NamedTuple):
    """What `run_chains` has recorded. Arrays have the leading axes (chain, draw).

    Attributes:
        draws: The kernel's states, or a dict of the variables in `names`.
        info: The kernel's statistics, and with `names` also `"lp"`. Empty under cross-chain
            adaptation.
        gradient_count: The number of gradient evaluations, over all chains.
        adapted_kernel: The `CrossChainKernel` after the last transition, if one was run.
        summaries: The summary of each variable in `names`, if the device computed them.
    """

    draws: Any
    info: Info
    gradient_count: int
    adapted_kernel: CrossChainKernel | None = None
    summaries: dict[str, DrawSummary] | None = None
