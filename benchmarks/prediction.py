"""`Draws.predict` on new rows, against NumPyro's `Predictive` under `jax.jit`.

Both get the same draws of a varying-intercept regression, and return NumPy arrays.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import Predictive

import jaxbayes as jb
from benchmarks.timing import print_table
from jaxbayes import distributions as dist

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
GROUP_COUNT, COLUMN_COUNT, DRAW_COUNT = 50, 5, 4000
FAMILIES = {
    "normal": lambda module, eta: module.Normal(eta, 0.5),
    "Bernoulli": lambda module, eta: module.Bernoulli(logits=eta),
    "Poisson": lambda module, eta: module.Poisson(jnp.exp(eta)),
}


def simulate_rows(rng, row_count):
    X = rng.normal(size=(row_count, COLUMN_COUNT))
    return {"X": X, "g": np.arange(row_count) % GROUP_COUNT}


def build_calls(family, fitted_count, new_count):
    """Our call, and NumPyro's."""
    rng, build = np.random.default_rng(0), FAMILIES[family]
    values = {
        "a": rng.normal(0, 0.5, (DRAW_COUNT, GROUP_COUNT)),
        "beta": rng.normal(0, 0.3, (DRAW_COUNT, COLUMN_COUNT)),
    }
    model = jb.Model(
        {"a": dist.Normal(0, 1), "beta": dist.Normal(0, 1).expand(COLUMN_COUNT)},
        {"y": lambda a, beta, X, g: build(dist, a[g] + X @ beta)},
        dims={"a": "g"},
        groups="g",
    )
    data = simulate_rows(rng, fitted_count) | {"y": np.ones(fitted_count)}
    target = jb.build_log_density(model, data)
    draws = jb.Draws.from_target(target, {name: x[None] for name, x in values.items()})
    new_data = simulate_rows(rng, new_count)

    def run_peer_model(X, g):
        normal = numpyro.distributions.Normal(0, 1)
        a = numpyro.sample("a", normal.expand([GROUP_COUNT]))
        beta = numpyro.sample("beta", normal.expand([COLUMN_COUNT]))
        numpyro.sample("y", build(numpyro.distributions, a[g] + X @ beta))

    def compile_peer(parallel):
        compiled = jax.jit(
            lambda key, values, rows: Predictive(run_peer_model, values, parallel=parallel)(
                key, **rows
            )
        )
        return lambda: np.asarray(compiled(jax.random.key(0), values, new_data)["y"])

    return lambda: draws.predict(new_data, seed=0)["y"], compile_peer(False), compile_peer(True)


def measure_call(call, clock):
    """The ms of a first call, and the median of three more."""
    times = []
    for _ in range(4):
        start = clock()
        call()
        times.append(1000 * (clock() - start))
    return times[0], statistics.median(times[1:])


def measure_case(clock, *case):
    """The faster of NumPyro's sequential and vectorized modes counts."""
    (cold, warm), *peers = (measure_call(call, clock) for call in build_calls(*case))
    peer_cold, peer_warm = map(min, zip(*peers, strict=True))
    return *case, cold, peer_cold, warm, peer_warm, peer_warm / warm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clock", default="wall", choices=list(CLOCKS))
    clock = CLOCKS[parser.parse_args().clock]
    cases = [("normal", 1000, 1000), ("normal", 100_000, 1000), ("normal", 1000, 50)]
    cases += [("Bernoulli", 1000, 1000), ("Poisson", 1000, 1000)]
    header = ["family", "fitted rows", "new rows", "cold ms", "NumPyro", "warm ms", "NumPyro"]
    print_table([*header, "ratio"], (measure_case(clock, *case) for case in cases))


if __name__ == "__main__":
    main()
