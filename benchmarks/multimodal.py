"""Posteriors with several modes or difficult shapes: is `jb.sample` right, and does it say so?

- hard: default runs on `multimodal_targets`. A run is right if every event's probability is within
  0.06 of the exact one, which is 2.4 standard errors at the minimum ESS of 400.
- numpyro: the same for NumPyro's NUTS with 4 chains. It counts as having warned if it has a
  divergence or a split R-hat above 1.05, though it issues no warning itself.
- easy: the warnings and the turns to tempering on posteriors that need neither.
- smc: the error in mode weights of `jb.Tempering()` and of BlackJAX's adaptive tempered SMC. SMC
  gets the number of particles that takes as long, and the best of three step sizes.
"""

import argparse
import collections
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.multimodal_targets import TARGETS, Target, Values
from benchmarks.timing import print_table, timed
from jaxbayes import distributions as dist

TOLERANCE = 0.06
OUTCOMES = {
    (True, False): "right",
    (True, True): "right, warned",
    (False, True): "wrong, warned",
    (False, False): "wrong, silent",
}
SMC_TARGETS = (
    "unequal widths, 2-d",
    "20 modes, 2-d",
    "3 modes, 5-d",
    "8 modes, 10-d",
    "4 modes, 20-d",
)


def compute_errors(target: Target, draws: Values) -> np.ndarray:
    return np.array([np.mean(x) for x in target.compute_events(draws)]) - target.probabilities


def sample_quietly(density: Any, **options: Any) -> tuple[jb.Draws, bool]:
    """Return the draws, and whether `jb.sample` warned."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", jb.ConvergenceWarning)
        draws = jb.sample(density, **options)
    return draws, any(issubclass(x.category, jb.ConvergenceWarning) for x in records)


def count_outcomes(runs: list[tuple[float, bool]]) -> list[int]:
    counts = collections.Counter((error <= TOLERANCE, warned) for error, warned in runs)
    return [counts[key] for key in OUTCOMES]


def measure_hard(options: argparse.Namespace) -> Iterator[list[Any]]:
    all_runs = []
    for name in options.targets or TARGETS:
        target = TARGETS[name]()
        density = jb.build_log_density(target.model, target.data)
        for chain_count in options.chains:
            runs, tempered_count, start = [], 0, time.process_time()
            draw_count = 1000 if chain_count < 32 else options.many_chain_draws
            for seed in range(options.seeds):
                draws, warned = sample_quietly(
                    density, seed=seed, chains=chain_count, draws=draw_count
                )
                runs.append((abs(compute_errors(target, draws)).max(), warned))
                tempered_count += "tempering" in draws.attrs["method"]
                if options.verbose and (seed == 0 or warned or runs[-1][0] > TOLERANCE):
                    print(draws.attrs)
            all_runs += runs
            seconds = time.process_time() - start
            yield [name, chain_count, *count_outcomes(runs), tempered_count, max(runs)[0], seconds]
    yield ["all", "", *count_outcomes(all_runs), "", "", ""]


def measure_numpyro(options: argparse.Namespace) -> Iterator[list[Any]]:
    from numpyro.diagnostics import split_gelman_rubin
    from numpyro.infer import MCMC, NUTS

    all_runs, chain_count = [], 4 * options.seeds
    for name in options.targets or TARGETS:
        target = TARGETS[name]()
        density = jb.build_log_density(target.model, target.data)
        if density.program.discrete:
            continue
        box = np.random.default_rng(0).uniform(-2, 2, (100 * chain_count, density.dimension))
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(density)))(box)
        starts = box[np.isfinite(values + gradients.sum(1))][:chain_count]
        kernel = NUTS(potential_fn=lambda x, density=density: -density(x))
        mcmc = MCMC(
            kernel,
            num_warmup=1000,
            num_samples=1000,
            num_chains=chain_count,
            chain_method=lambda f: functools.partial(jax.lax.map, f),
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), init_params=starts)
        positions = np.split(np.asarray(mcmc.get_samples(True)), options.seeds)
        divergences = np.split(np.asarray(mcmc.get_extra_fields(True)["diverging"]), options.seeds)
        constrain, runs = jax.jit(jax.vmap(jax.vmap(density.constrain_position))), []
        for x, diverging in zip(positions, divergences, strict=True):
            warned = bool(diverging.any() or not split_gelman_rubin(x).max() <= 1.05)
            runs.append((abs(compute_errors(target, jax.device_get(constrain(x)))).max(), warned))
        all_runs += runs
        yield [name, 4, *count_outcomes(runs), "", max(runs)[0], ""]
    yield ["all", "", *count_outcomes(all_runs), "", "", ""]


def build_easy_models() -> dict[str, jb.Model]:
    normal, positive = dist.Normal(0, 5), dist.HalfNormal(2)
    slopes = {"b": dist.Normal(0, 2.5).expand(3)}
    return {
        "regression": jb.Model(
            slopes | {"s": positive}, {"y": lambda b, x, s: dist.Normal(x @ b, s)}
        ),
        "logistic": jb.Model(slopes, {"k": lambda b, x: dist.Bernoulli(logits=x @ b)}),
        "robust regression": jb.Model(
            slopes | {"s": positive, "df": dist.Gamma(2, 0.1)},
            {"y": lambda b, x, s, df: dist.StudentT(df, x @ b, s)},
        ),
        "negative binomial": jb.Model(
            {"a": normal, "r": dist.Gamma(2, 0.5)},
            {"n": lambda a, r: dist.NegativeBinomial(mean=jnp.exp(a), dispersion=r)},
        ),
        "exponential decay": jb.Model(
            {"a": normal, "rate": dist.LogNormal(0, 1), "s": positive},
            {"v": lambda a, rate, t, s: dist.Normal(a * jnp.exp(-rate * t), s)},
        ),
        "hierarchy": jb.Model(
            {"mu": normal, "tau": positive, "u": lambda mu, tau: dist.Normal(mu, tau).expand(10)},
            {"w": lambda u, g: dist.Normal(u[g], 1)},
        ),
        "ordered mixture": jb.Model(
            {"m": dist.Ordered(normal.expand(2)), "p": dist.Dirichlet(np.full(2, 2.0))},
            {"h": lambda m, p: dist.Mixture(p, dist.Normal(m, 1))},
        ),
        "change point": jb.Model(
            {"c": dist.DiscreteUniform(1, 99), "r": dist.Gamma(2, 0.5).expand(2)},
            {"e": lambda c, r: dist.Poisson(jnp.where(np.arange(100) < c, r[0], r[1]))},
        ),
    }


def simulate_easy_data(seed: int) -> dict[str, np.ndarray]:
    rng, t, g = np.random.default_rng(seed), np.linspace(0, 4, 100), np.arange(100) % 10
    x, noise = rng.normal(size=(100, 3)), rng.normal(size=100)
    return {
        "x": x,
        "t": t,
        "g": g,
        "y": x @ [1, -0.5, 0] + noise,
        "k": x @ [1, -0.5, 0] + rng.logistic(size=100) > 0,
        "n": rng.negative_binomial(3, 0.4, 100),
        "v": 3 * np.exp(-t) + 0.3 * noise,
        "w": rng.normal(1, 1.5, 10)[g] + noise,
        "h": np.where(rng.random(100) < 0.4, -2, 3) + noise,
        "e": rng.poisson(np.where(np.arange(100) < 40, 5.0, 2.0)),
    }


def measure_easy(options: argparse.Namespace) -> Iterator[list[Any]]:
    for name, model in build_easy_models().items():
        warned_count = tempered_count = 0
        for seed in range(options.seeds):
            data = simulate_easy_data(seed)
            needed = {x for name in model.likelihood for x in (name, *model.parents(name))}
            density = jb.build_log_density(model, {k: data[k] for k in needed & data.keys()})
            draws, warned = sample_quietly(density, seed=seed)
            warned_count += warned
            tempered_count += (is_tempered := "tempering" in draws.attrs["method"])
            if options.verbose and (warned or is_tempered):
                print(draws.attrs)
        yield [name, options.seeds, warned_count, tempered_count]


def build_smc(density: Any, prior_scale: float, particle_count: int) -> Callable[..., Any]:
    """Return a compiled `run(key, step_factor)`. HMC's metric follows the tempered posterior."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    def run(key: jax.Array, step_factor: float) -> tuple[jax.Array, jax.Array]:
        def take_step(carry: Any) -> Any:
            key, state = carry
            key, step_key = jax.random.split(key)
            # The width within a mode, where the likelihood has a standard deviation of 0.3.
            scale = (prior_scale**-2 + state.tempering_param / 0.3**2) ** -0.5
            return key, build_algorithm(step_factor * scale).step(step_key, state)[0]

        def build_algorithm(step_size: Any) -> Any:
            parameters = {
                "step_size": step_size,
                "inverse_mass_matrix": jnp.ones(density.dimension),
            }
            return blackjax.adaptive_tempered_smc(
                density.compute_log_prior,
                density.compute_log_likelihood,
                lambda *a, **k: blackjax.hmc.build_kernel()(*a, num_integration_steps=4, **k),
                blackjax.hmc.init,
                extend_params(parameters),
                resampling.systematic,
                target_ess=0.7,
                num_mcmc_steps=2,
            )

        key, prior_key = jax.random.split(key)
        particles = prior_scale * jax.random.normal(prior_key, (particle_count, density.dimension))
        state = build_algorithm(1.0).init(particles)
        state = jax.lax.while_loop(lambda x: x[1].tempering_param < 1, take_step, (key, state))[1]
        return state.particles, state.weights

    return jax.jit(run)


def measure_smc(options: argparse.Namespace) -> Iterator[list[Any]]:
    for name in options.targets or SMC_TARGETS:
        target = TARGETS[name]()
        density = jb.build_log_density(target.model, target.data)
        runs = [
            timed(
                lambda seed=seed, density=density: sample_quietly(
                    density, seed=seed, method=jb.Tempering()
                )[0]
            )
            for seed in range(options.seeds + 1)
        ][1:]
        seconds = np.median([seconds for _, seconds in runs])
        error = np.mean([abs(compute_errors(target, draws)).sum() / 2 for draws, _ in runs])
        scale, particle_count = float(target.model.prior["x"].parameters["scale"].max()), 1000
        for _ in range(4):  # The time is nearly proportional to the number of particles.
            run = build_smc(density, scale, particle_count)
            smc_seconds = min(
                timed(lambda run=run: run(jax.random.key(0), 0.5))[1] for _ in range(3)
            )
            particle_count, used_count = int(particle_count * seconds / smc_seconds), particle_count
        smc_errors = []
        for step_factor in (0.25, 0.5, 1.0):
            results = (
                jax.device_get(run(jax.random.key(k), step_factor)) for k in range(options.seeds)
            )
            weights = [[w @ x for x in target.compute_events({"x": p})] for p, w in results]
            smc_errors.append(abs(np.array(weights) - target.probabilities).sum(1).mean() / 2)
        smc_error = float(min(smc_errors))
        yield [name, seconds, error, smc_seconds, used_count, smc_error, smc_error / error]


OUTCOME_HEADER = ["target", "chains", *OUTCOMES.values(), "tempered", "worst error", "CPU s"]
PARTS = {
    "hard": (OUTCOME_HEADER, measure_hard),
    "numpyro": (OUTCOME_HEADER, measure_numpyro),
    "easy": (["model", "runs", "warned", "tempered"], measure_easy),
    "smc": (["target", "s", "error", "SMC s", "particles", "SMC error", "ratio"], measure_smc),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--targets", nargs="*", choices=TARGETS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--chains", type=int, nargs="*", default=[4, 64])
    parser.add_argument("--many-chain-draws", type=int, default=200)
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    header, measure = PARTS[arguments.part]
    print_table(header, measure(arguments))
