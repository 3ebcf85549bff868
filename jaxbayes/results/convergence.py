"""The convergence check after each run: what is wrong with the draws, and the remedy."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxbayes.errors import WARNING_KEY, format_names
from jaxbayes.model import LogDensity
from jaxbayes.results.diagnostics import (
    compute_bulk_and_folded_scores,
    compute_ess,
    compute_nested_rhat,
    compute_rhat,
)
from jaxbayes.results.draws import Draws
from jaxbayes.results.mixing_screen import DrawSummary, screen_mixing
from jaxbayes.results.reference import Arrays

RHAT_LIMIT = 1.01
"""The limit of Vehtari et al. (2021), applied where the disagreement is significant."""
UNCONDITIONAL_RHAT_LIMIT = 1.05
MIN_ESS_PER_CHAIN, MIN_ESS = 100, 400
"""The recommendation of Vehtari et al. (2021) for four chains."""
MANY_CHAINS = 32
"""From this number, chains start in superchains and may be short."""
SUPERCHAIN_COUNT = 16
MAX_AUTOCORRELATION_TIME = 20
"""The limit for many short chains, whose total ESS is large in any case."""
MAX_DIVERGENCE_RATE = 1 / 4000
"""The limit for many chains: a run of 4 × 1,000 draws would not detect a lower rate."""
MAX_TIED_FRACTION = 0.975
"""An element with this fraction of its draws at one value has too few others to diagnose."""
MIN_FLOAT32_STEPS = 16
"""A chain whose range spans fewer representable values is dominated by rounding."""
OVERFLOW_MARGIN = 0.01
"""A chain on an improper posterior becomes uniform up to where its square overflows, and then
passes R-hat. Its largest draws exceed this fraction of that bound."""
MIN_STUCK_DRAW_COUNT = 20
"""In a shorter chain, a discrete value that mixes well may be constant by chance."""
MAX_EXACT_DIAGNOSTICS = 3
"""The number of elements of each variable for which R-hat and ESS are computed exactly."""

type Summaries = Mapping[str, DrawSummary]
"""Those that the sampler has computed on its device, which save the host a pass over the draws."""


def get_superchain_size(chains: int) -> int:
    """The number of adjacent chains that share an initial position, as nested R-hat requires."""
    return chains // SUPERCHAIN_COUNT if chains >= MANY_CHAINS else 1


def diagnose_draws(
    draws: Draws, other_problems: Sequence[str] = (), summaries: Summaries | None = None
) -> Draws:
    """The draws, whose `attrs` record one warning for their problems and `other_problems`."""
    if problems := [*other_problems, *find_problems(draws, summaries)]:
        return replace(draws, attrs=draws.attrs | {WARNING_KEY: format_problems(problems)})
    return draws


def format_problems(problems: Sequence[str]) -> str:
    return "\n- ".join(["These draws should not be trusted as they stand.", *problems])


def find_problems(draws: Draws, summaries: Summaries | None = None) -> list[str]:
    """A description of each problem of a run, with its remedy."""
    arrays = {name: draws[name].reshape(*draws.shape, -1) for name in draws if draws[name].size}
    summaries = {name: summaries[name] for name in arrays} if summaries else {}
    extremes = {name: np.stack([x.minimum, x.maximum]) for name, x in summaries.items()}
    with np.errstate(all="ignore"):
        return [
            *_check_finite(draws, extremes or arrays),
            *_check_precision(draws, arrays),
            *_check_stuck(draws, arrays),
            *_check_stuck_discrete(draws, arrays),
            *_check_divergences(draws, arrays),
            *_check_mixing(draws, arrays, summaries),
        ]


def screen_data_sets(target: LogDensity, variables: Arrays, stats: Arrays) -> np.ndarray:
    """A mask of the data sets for which `find_problems` may report something, from one pass.

    Args:
        target: The log density of any one data set.
        variables: Arrays of shape `(chain, draw, batch, ...)`.
        stats: The same for the sample statistics.
    """
    chain_count, draw_count, size = next(iter(variables.values())).shape[:3]
    arrays = {
        k: x.reshape(chain_count, draw_count, size, -1) for k, x in variables.items() if x.size
    }
    if draw_count < 4 or any(x.dtype.itemsize == 4 for x in arrays.values()):
        return np.ones(size, bool)  # Single precision has checks of its own.
    is_flagged = np.any(stats.get("diverging", np.zeros((1, 1, size), bool)), axis=(0, 1))
    is_constant = np.ones(size, bool)
    for name, x in arrays.items():
        is_repeated = x[:, 0] == x[:, -1]
        is_constant &= is_repeated.all(axis=(0, 2))
        if name in target.program.get_slices():
            is_flagged |= is_repeated.any(axis=(0, 2))
    with np.errstate(all="ignore"):
        flat = [
            np.ascontiguousarray(x).reshape(chain_count, draw_count, -1) for x in arrays.values()
        ]
        times, disagreements = screen_mixing(flat, get_superchain_size(chain_count))
        is_suspect = np.maximum(times / _get_time_limit(chain_count, draw_count), disagreements) > 1
        is_suspect |= ~np.concatenate(
            [abs(x).max(axis=(0, 1)) < _get_overflow_limit(x) for x in flat]
        )
    for part in np.split(is_suspect, np.cumsum([x.shape[2] for x in flat])[:-1]):
        is_flagged |= part.reshape(size, -1).any(axis=1)
    return is_flagged | is_constant


def is_diagnosable(x: np.ndarray) -> bool:
    """Whether the draws of a scalar are numbers that vary often, and by more than rounding."""
    median = np.partition(x, x.size // 2, axis=None)[x.size // 2]
    rounding = 8 * np.finfo(x.dtype).eps * abs(median) if x.dtype.kind == "f" else 0
    is_tied = (x == median) | (np.abs(x.astype(float) - median) < rounding)
    return not np.isnan(x).any() and bool(is_tied.mean() < MAX_TIED_FRACTION)


def compute_excess_rhat(
    scores: tuple[np.ndarray, ...], superchain_size: int, is_significant: bool
) -> float:
    """The R-hat of split normal scores if it is too high, and otherwise zero.

    Among thousands of converged elements some exceed `RHAT_LIMIT` by chance, so it applies only
    where the disagreement is significant. For many short chains it applies to nested R-hat.
    """
    value = max(map(compute_rhat, scores))
    if superchain_size == 1:
        return value if value > (RHAT_LIMIT if is_significant else UNCONDITIONAL_RHAT_LIMIT) else 0
    stationary_rhat = math.sqrt(1 + MAX_AUTOCORRELATION_TIME / scores[0].shape[1])
    if value > max(min(stationary_rhat, 1.5), RHAT_LIMIT):
        return value
    value = max(compute_nested_rhat(x, 2 * superchain_size) for x in scores)
    return value if is_significant and value > RHAT_LIMIT else 0


def _check_finite(draws: Draws, arrays: Arrays) -> Iterator[str]:
    """A derived value may be infinite. A parameter may not, and nothing may be NaN."""
    nonfinite, overflowing = [], []
    for name, x in arrays.items():
        maximum = x.max()
        magnitude = np.maximum(maximum, -x.min()) if name in draws.target.model.prior else 0
        if np.isnan(maximum) or np.isinf(magnitude):
            nonfinite.append(name)
        elif magnitude >= _get_overflow_limit(x):
            overflowing.append(name)
    if nonfinite:
        yield (
            f"Some draws of {format_names(nonfinite)} are not finite. Check that the posterior is "
            f"proper and that derived values are defined everywhere."
        )
    if overflowing:
        yield (
            f"Some draws of {format_names(overflowing)} are so large that their squares nearly "
            f"overflow. An improper posterior does this: check that the priors or data bound them."
        )


def _get_overflow_limit(x: np.ndarray) -> float:
    return math.sqrt(np.finfo(x.dtype).max) * OVERFLOW_MARGIN if x.dtype.kind == "f" else math.inf


def _check_precision(draws: Draws, arrays: Arrays) -> Iterator[str]:
    """Parameters, integers or a log density that float32 cannot resolve."""
    names = []
    for name, (shape, unconstrained_shape) in draws.target.program.variables.items():
        if name in arrays and arrays[name].dtype == np.float32 and shape == unconstrained_shape:
            x = _subsample(arrays[name])
            steps = np.ptp(x, axis=1) / np.spacing(abs(x[:, 0]))
            if x.shape[1] > 3 and np.any(np.median(steps, axis=0) < MIN_FLOAT32_STEPS):
                names.append(name)
    names += [name for name, x in arrays.items() if x.dtype == np.int32 and abs(x).max() >= 2**24]
    lp = draws.stats.get("lp", np.zeros(1))
    if lp.dtype == np.float32 and (step := np.spacing(np.median(abs(lp[:, -1])))) >= 0.5:
        names.append(f"the log density, which moves in steps of {step:g}")
    if names:
        yield (
            f"float32 cannot resolve {format_names(names)}. Use float64, by leaving JAX_ENABLE_X64 "
            f"unset, or center and rescale the data."
        )


def _subsample(x: np.ndarray) -> np.ndarray:
    """About a hundred evenly spaced draws."""
    return x[:: len(x) // 8 + 1, :: x.shape[1] // 24 + 1]


def _check_stuck(draws: Draws, arrays: Arrays) -> Iterator[str]:
    """Chains in which a continuous parameter, or else every variable, is improbably constant."""
    chain_count, draw_count = draws.shape
    if draw_count < 4:
        return
    names, is_stuck = [], np.zeros(chain_count, bool)
    for name, (shape, unconstrained_shape) in draws.target.program.variables.items():
        x = arrays.get(name)
        if x is None or unconstrained_shape is None or 0 in unconstrained_shape:
            continue
        if not (x[:, 0] == x[:, -1]).any():
            continue
        moves = x[:, 1:] != x[:, :-1]
        # A constraint may fix some elements, such as the diagonal of a correlation matrix.
        moves = moves if shape == unconstrained_shape else moves.any(axis=2, keepdims=True)
        rate = moves.mean(axis=(0, 1))
        is_improbable = (rate == 0) | ((1 - rate) ** (draw_count - 1) * moves[:, :1].size < 1e-3)
        if (is_constant := (~moves.any(axis=1) & is_improbable).any(axis=1)).any():
            names.append(name)
            is_stuck |= is_constant
    if not names and all(map(_is_constant, arrays.values())):
        names, is_stuck = list(arrays), ~is_stuck
    if names:
        yield (
            f"{format_names(names)} never moved in {'chains' if is_stuck.sum() > 1 else 'chain'} "
            f"{format_names(np.flatnonzero(is_stuck))}: the sampler is stuck. Change init=, "
            f"reduce the step size, or check that the log density is smooth and finite nearby."
        )


def _check_stuck_discrete(draws: Draws, arrays: Arrays) -> Iterator[str]:
    """Discrete elements that are constant in every chain, but not at the same value."""
    labels = []
    for name in draws.target.program.discrete if draws.shape[1] >= MIN_STUCK_DRAW_COUNT else ():
        if (x := arrays.get(name)) is not None:
            first = x[:, 0]
            candidates = np.flatnonzero((first == x[:, -1]).all(0) & (first != first[0]).any(0))
            stuck = candidates[(x[:, :, candidates] == x[:, :1, candidates]).all(axis=(0, 1))]
            shape = draws[name].shape[2:]
            labels += [
                draws.context.get_element_label(name, shape, k)
                for k in stuck[:MAX_EXACT_DIAGNOSTICS]
            ]
    if labels:
        yield (
            f"The discrete {format_names(labels)} never moved, and the chains disagree: the "
            f"sampler is stuck. Use method=jb.Tempering(), or sum the discrete parameters out."
        )


def _is_constant(x: np.ndarray) -> bool:
    return bool((x[:, 0] == x[:, -1]).all() and (x == x[:, :1]).all())


def _check_divergences(draws: Draws, arrays: Arrays) -> Iterator[str]:
    diverging = np.asarray(draws.stats.get("diverging", False), bool)
    if diverging.mean() <= (MAX_DIVERGENCE_RATE if draws.shape[0] >= MANY_CHAINS else 0):
        return
    # Name the parameters whose quantiles are most extreme at the divergent transitions.
    chain, draw = (index[:: len(index) // 50 + 1] for index in np.nonzero(diverging))
    shifts = {}
    for name in arrays.keys() & draws.target.model.prior.keys():
        x = arrays[name]
        typical = _subsample(x).reshape(-1, x.shape[2])
        quantiles = (typical < np.median(x[chain, draw], axis=0)).mean(axis=0)
        shifts[name] = np.mean((quantiles - 0.5) ** 2, where=np.ptp(typical, axis=0) > 0).item()
    names = sorted(shifts, key=lambda name: (-np.nan_to_num(shifts[name]), name))[:3]
    yield (
        f"{diverging.sum()} of {diverging.size} transitions diverged, so part of the posterior may "
        f"be missing. Look first at {format_names(names or arrays)}, as with az.plot_pair. "
        f"Reparameterize, tighten the priors, or raise the method's target_accept."
    )


def _check_mixing(draws: Draws, arrays: Arrays, summaries: Summaries) -> Iterator[str]:
    """R-hat and ESS, computed exactly for the elements that the screen flags."""
    chain_count, draw_count = draws.shape
    if draw_count < 4:
        yield f"{draw_count} draws in a chain are too few to estimate R-hat or ESS. Raise draws=."
        return
    size, min_ess = get_superchain_size(chain_count), _get_min_ess(chain_count)
    times, disagreements = screen_mixing(list(arrays.values()), size, list(summaries.values()))
    time_ratios = times / _get_time_limit(chain_count, draw_count)
    high_rhat: dict[str, tuple[float, str]] = {}
    low_ess: dict[str, tuple[float, str]] = {}
    start = 0
    for name, x in arrays.items():
        part = slice(start, start := start + x.shape[2])
        for k in _select_flagged(x, np.maximum(time_ratios[part], disagreements[part])):
            label = draws.context.get_element_label(name, draws[name].shape[2:], k)
            scores = compute_bulk_and_folded_scores(x[:, :, k])
            if value := compute_excess_rhat(scores, size, disagreements[part][k] > 1):
                high_rhat[name] = max(high_rhat.get(name, (0, "")), (value, label))
            bulk, folded = map(compute_ess, scores)
            if time_ratios[part][k] > 1 and (bulk < min_ess or folded < min_ess / 2):
                low_ess[name] = min(low_ess.get(name, (math.inf, "")), (min(bulk, folded), label))
    if high_rhat:
        ordered = sorted(high_rhat.values(), reverse=True)
        labels = format_names(f"{label} ({value:.3f})" for value, label in ordered)
        yield (
            f"R-hat is high for {labels}: the chains disagree. Raise warmup= and draws=. If it "
            f"stays high, the posterior may have several modes, or be improper."
        )
    if low_ess:
        labels = format_names(f"{label} ({value:.0f})" for value, label in sorted(low_ess.values()))
        remedy = "Raise draws=, or set target_ess=."
        if np.mean(draws.stats.get("reached_max_treedepth", 0)) > 0.05:
            remedy = "Trajectories reach the maximum tree depth: raise it, or reparameterize."
        yield f"The effective sample size (ESS) is under {min_ess} for {labels}. {remedy}"


def _get_min_ess(chain_count: int) -> int:
    return min(MIN_ESS_PER_CHAIN * chain_count, MIN_ESS)


def _get_time_limit(chain_count: int, draw_count: int) -> float:
    """The screened autocorrelation time above which an element's ESS is computed exactly."""
    max_time = chain_count * draw_count / _get_min_ess(chain_count)
    if chain_count >= MANY_CHAINS:
        max_time = min(max_time, MAX_AUTOCORRELATION_TIME)
    # The screen is biased low: batch means saturate at their length, and classes are coarse.
    return min(0.55 * max_time, 0.4 * draw_count)


def _select_flagged(x: np.ndarray, scores: np.ndarray) -> list[int]:
    """The indices of the diagnosable elements with the highest screening scores above one."""
    flagged = np.flatnonzero(scores > 1)
    ordered = flagged[np.argsort(-scores[flagged])].tolist()
    diagnosable = (k for k in ordered if is_diagnosable(x[:, :, k]))
    return list(itertools.islice(diagnosable, MAX_EXACT_DIAGNOSTICS))
