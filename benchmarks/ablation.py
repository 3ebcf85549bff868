"""Each warm-up heuristic switched off in turn, on posteriors that it was not tuned to.

Efficiency is the minimum ESS for each gradient, or each transition of a gradient-free method, with
the warm-up included, so no clock is read. A row gives its ratio to the default's: the geometric
mean over posteriors and seeds with its standard error, and the posterior with the lowest ratio. A
run has failed if it warns, or if a mean or sd is over 5 Monte Carlo standard errors from that of a
long NUTS run.
"""

import argparse
import contextlib
import functools
import warnings
from unittest import mock

import jax
import numpy as np

import jaxbayes as jb
from benchmarks import held_out
from benchmarks.accuracy import AXES, TOLERANCE, array_stats, moments, worst_error
from benchmarks.timing import print_table
from jaxbayes.adaptation import covariance, mass_matrix, snaper, step_size, tails, trajectory
from jaxbayes.mcmc import adaptive_kernels, block_warmup
from jaxbayes.mcmc.hamiltonian import density, initial_phase, lockstep, methods, phases


def override(owner, **attributes):
    return functools.partial(mock.patch.multiple, owner, **attributes)


def keep_centering(chain_density, draws):
    return chain_density.arguments.centering, draws, 0


def truncate_uniformly(
    kernel, depth, is_underscaled, original=initial_phase._truncate_trajectories
):
    return original(kernel, depth, is_underscaled & False)


FEW_CHAIN_ABLATIONS = {
    "initial scales from gradients": override(
        initial_phase, _compute_initial_scales=lambda states: np.ones_like(states.position)
    ),
    "truncated first trajectories": override(initial_phase, FIRST_DEPTH=initial_phase.MAX_DEPTH),
    "free steps while underscaled": override(
        initial_phase, _truncate_trajectories=truncate_uniformly
    ),
    "each chain's own metric": override(initial_phase, POOLED_METRIC_TOLERANCE=np.inf),
    "early pooling of the metric": override(initial_phase, POOLED_METRIC_TOLERANCE=0.0),
    "early target of 0.8": override(initial_phase, EARLY_TRANSITION_COUNT=0),
    "centering": override(density, update_centering=keep_centering),
    "curvature probes": override(mass_matrix, DENSE_ROWS_PER_DIMENSION=0),
    "cross-validated stretches": override(mass_matrix, CROSS_VALIDATION_ROWS_PER_DIMENSION=0),
    "exact trajectories if normal": override(mass_matrix, MAX_NORMAL_SD=0.0),
    "early end if normal": override(phases, MAX_EXACT_STEP_COUNT=0),
    "more windows while the metric changes": override(phases, MAX_CONVERGED_SPEEDUP=np.inf),
    "lower final gain": override(phases, FINAL_GAIN=phases.MASS_MATRIX_GAIN),
    "exploratory trajectories": override(
        phases, TrajectoryLengthAdapter=lambda *_, **__: trajectory.TrajectoryLengthAdapter()
    ),
    "length from the typical width": override(
        mass_matrix, _estimate_typical_sd=lambda z: np.float64(1)
    ),
    "length from skewness": override(trajectory, MIN_SKEWED_SD=np.inf),
    "more jitter if lengthened": override(trajectory, JITTER_BY_LENGTH_RATIO=([1], [0.35])),
    "split integrator in high dimensions": override(trajectory, MIN_SPLIT_DIMENSION=np.inf),
    "NUTS for heavy tails": override(tails, NEGLIGIBLE_DROP=-np.inf),
    "smaller steps after divergences": override(step_size, MAX_REDUCTION_COUNT=0),
    "NUTS for persistent divergences": override(phases, MAX_HMC_REDUCTION_COUNT=np.inf),
    "delayed rejection": override(
        methods, INITIAL_KERNEL=methods.INITIAL_KERNEL.replace(refinement=1)
    ),
}
MANY_CHAIN_ABLATIONS = {
    "harmonic mean of acceptance rates": override(snaper, MIN_ACCEPTANCE_RATE=0.5),
    "step size cap after divergences": override(snaper, MAX_DIVERGENCE_RATE=np.inf),
    "minimum growth of the length": override(snaper, MIN_LENGTH_GROWTH=0.0),
    "adapted principal component": override(snaper, DIRECTION_RATE=0.0),
    "lower final learning rates": override(lockstep, FINAL_RATE_OFFSET=0.0),
    "single step if normal": override(lockstep, SINGLE_STEP_SIZE=0.5),
    "shorter windows if normal": override(lockstep, MIN_NORMAL_WINDOW_LENGTH=32),
    "minimum window length": override(lockstep, MIN_NORMAL_WINDOW_LENGTH=0, MIN_WINDOW_LENGTH=0),
    "more windows until decorrelation": override(lockstep, MAX_MIXED_CORRELATION=np.inf),
    "several snapshots in a window": override(lockstep, MIN_POOLED_ROWS=1, POOLED_ROWS_PER_RANK=0),
    "centering": FEW_CHAIN_ABLATIONS["centering"],
}
GRADIENT_FREE_ABLATIONS = {
    "dense covariance": override(covariance, MAX_DENSE_DIMENSION=0),
    "more windows while the covariance changes": override(
        covariance, MAX_CONVERGED_LOG_RATIO=np.inf
    ),
    "more windows while a chain drifts": override(block_warmup, is_stationary=lambda *_: True),
    "early end": override(block_warmup, is_stationary=lambda *_: False),
    "slow growth of windows": override(block_warmup, WINDOW_GROWTH=2.0, MAX_WINDOW_COUNT=6),
    "gain that grows with the candidates": override(
        adaptive_kernels, MAX_WALK_GAIN=adaptive_kernels.WALK_GAIN
    ),
    "higher target in few dimensions": override(adaptive_kernels, WALK_TARGET_EXCESS=0.0),
}
GROUPS = {
    "few": (FEW_CHAIN_ABLATIONS, {}),
    "many": (MANY_CHAIN_ABLATIONS, {"chains": 64, "draws": 200}),
    "gradient-free": (GRADIENT_FREE_ABLATIONS, {"method": jb.Metropolis(), "draws": 4000}),
}


def compute_reference(target):
    """Every chain starts at the posterior's highest draw in a pilot run, past the local modes."""
    with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
        pilot = jb.sample(target, seed=1000, draws=50)
        best = np.unravel_index(pilot.stats["lp"].argmax(), pilot.shape)
        init = {name: x[best] for name, x in pilot.parameters().items()}
        method = jb.NUTS(target_accept=0.97)
        draws = jb.sample(target, seed=1001, method=method, init=init, draws=5000, keep="summary")
    return moments({"summary": draws["summary"]})


def measure_run(target, reference, seed, results, **options):
    """Return the log efficiency and whether the run failed. `results` caches identical runs."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = jb.sample(target, seed=seed, keep="summary", **options)
    summary, (chain_count, draw_count) = draws["summary"], draws.shape
    work = draws.attrs["gradient_count"] or chain_count * (draws.attrs["warmup"] + draw_count)
    if (key := (summary.sum(), work)) not in results:
        ess = np.min([array_stats.ess(summary, **AXES, method=kind) for kind in ("bulk", "sd")])
        has_warned = any(issubclass(each.category, jb.ConvergenceWarning) for each in caught)
        has_failed = has_warned or not worst_error(draws, reference) < TOLERANCE
        results[key] = np.log(np.fmax(ess, 1) / work), has_failed
    return results[key]


def generate_rows(ablations, names, seed_count, **options):
    targets = [held_out.load_density(name) for name in names]
    references, results, baseline = list(map(compute_reference, targets)), {}, None
    for label, ablate in {"(default)": contextlib.nullcontext, **ablations}.items():
        jax.clear_caches()  # A jitted update has the last row's constants. The loops are kept.
        with ablate():
            runs = [
                [measure_run(*case, seed, results, **options) for seed in range(seed_count)]
                for case in zip(targets, references, strict=True)
            ]
        efficiency, has_failed = np.moveaxis(np.array(runs), 2, 0)
        baseline = efficiency if baseline is None else baseline
        changes = efficiency - baseline
        error = np.sqrt(changes.var(axis=1, ddof=1).sum() / seed_count) / len(names)
        ratios = np.exp(changes.mean(axis=1))
        failures = [
            f"{name} {n:.0f}" for name, n in zip(names, has_failed.sum(1), strict=True) if n
        ]
        yield [
            label,
            f"{np.exp(changes.mean()):.3f} ± {error:.3f}",
            f"{names[ratios.argmin()]} {ratios.min():.2f}",
            f"{names[ratios.argmax()]} {ratios.max():.2f}",
            f"{has_failed.sum():.0f} ({', '.join(failures)})",
        ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="only the heuristics whose labels contain one")
    parser.add_argument("--group", choices=GROUPS, default="few")
    parser.add_argument("--posteriors", nargs="+", choices=held_out.BUILDERS)
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_args()
    group, sample_options = GROUPS[options.group]
    ablations = {
        label: ablate
        for label, ablate in group.items()
        if any(word in label for word in options.words or [""])
    }
    names = options.posteriors or list(held_out.BUILDERS)
    rows = generate_rows(ablations, names, options.seeds, **sample_options)
    print_table(["without", "efficiency", "lowest", "highest", "failed runs"], rows)


if __name__ == "__main__":
    main()
