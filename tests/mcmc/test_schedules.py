"""Warm-up schedules are values, so these tests draw nothing."""

import numpy as np
import pytest

from jaxbayes import adaptation, kernels
from jaxbayes.mcmc import adaptive_kernels, block_warmup
from jaxbayes.mcmc.hamiltonian import initial_phase, lockstep, phases

KERNEL = kernels.HMC(1.0, 2.0)
SCHEDULES = {
    "few chains": lambda budget: phases.build_schedule(
        phases.HamiltonianOptions(KERNEL), 4, False, budget
    ),
    "many chains": lambda budget: [
        initial_phase.build_initial_phase(KERNEL, None, budget),
        *lockstep.build_cross_chain_phases(adaptation.SNAPERAdapter(), 256, 16, budget),
    ],
    "random walk": lambda budget: block_warmup.build_schedule(
        [adaptive_kernels.build_random_walk(3)], block_warmup.KernelLayout(), budget
    ),
    "slice": lambda budget: block_warmup.build_schedule(
        [adaptive_kernels.build_slice(3)], block_warmup.KernelLayout(), budget
    ),
}


def get_window_lengths(schedule, first_window_count=None):
    """Return each phase's windows, if the first phase converges after `first_window_count`."""
    lengths = []
    for phase in schedule:
        windows = phase.get_window_lengths(sum(map(sum, lengths)))
        lengths.append(windows[:first_window_count] if phase.stops_early else windows)
    return lengths


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_spends_any_budget_exactly(name):
    rng = np.random.default_rng(0)
    for budget in [*range(200), *rng.integers(200, 10**6, 50).tolist()]:
        lengths = get_window_lengths(SCHEDULES[name](budget), rng.integers(1, 31))
        assert sum(map(sum, lengths)) == budget
        assert all(length > 0 for phase in lengths for length in phase)


@pytest.mark.parametrize("name", SCHEDULES)
def test_adaptive_schedule_is_bounded(name):
    assert 0 < sum(map(sum, get_window_lengths(SCHEDULES[name](None)))) < 8000


def test_windows_of_1000_transitions():
    assert get_window_lengths(SCHEDULES["few chains"](1000), 3) == [
        [10, 12, 14],
        [25, 50, 100, 589],
        [75, 125],
    ]
