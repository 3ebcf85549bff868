"""`mle` and `laplace` on the lynx-hare model, solved by diffrax with its default adjoint.

The model is the Lotka-Volterra one of Carpenter's Stan case study, on the Hudson's Bay Company's
pelt counts for 1900 to 1920. Each row runs in a new process. Its CPU seconds include tracing and
compilation, but not the imports.
"""

import contextlib
import time

import diffrax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.timing import print_table
from benchmarks.workers import Worker
from jaxbayes import distributions as dist

HARE_COUNTS = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1]
HARE_COUNTS += [40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX_COUNTS = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4]
LYNX_COUNTS += [8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
DATA = {"years": np.arange(21.0), "pelts": np.c_[HARE_COUNTS, LYNX_COUNTS]}
INITIAL_VALUES = {
    "init": {"theta": [0.5, 0.025, 0.8, 0.025], "initial": [30.0, 4.0], "sigma": [0.3, 0.3]},
    "default": None,
}


def compute_growth(time, population, theta):
    hares, lynxes = population
    return jnp.stack([theta[0] - theta[1] * lynxes, theta[3] * hares - theta[2]]) * population


def solve_population(theta, initial, years):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(compute_growth),
        diffrax.Tsit5(),
        t0=0.0,
        t1=years[-1],
        dt0=0.1,
        y0=initial,
        args=theta,
        saveat=diffrax.SaveAt(ts=years),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        max_steps=500,
    ).ys


MODEL = jb.Model(
    prior={
        "theta": dist.Truncated(dist.Normal([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]), low=0),
        "initial": dist.LogNormal(np.log(10), 1).expand(2),
        "sigma": dist.LogNormal(-1, 1).expand(2),
    },
    likelihood={"pelts": lambda _population, sigma: dist.LogNormal(jnp.log(_population), sigma)},
    derived={"_population": solve_population},
)


class SolverRunner:
    def fit_model(self, method, start):
        """The CPU seconds of a call and its table, and the estimate and error of theta[0]."""
        start_time = time.process_time()
        summary = getattr(jb, method)(MODEL, DATA, init=INITIAL_VALUES[start]).summary()
        return time.process_time() - start_time, *map(float, summary.iloc[0, :2])


def measure_fit(method, start):
    with contextlib.closing(Worker("benchmarks.solvers.SolverRunner")) as worker:
        cold, warm = (worker.call("fit_model", method, start) for _ in range(2))
    return f"`{method}`", start, cold[0], warm[0], *cold[1:]


def main():
    header = ["call", "start", "cold CPU s", "warm CPU s", "theta[0]", "standard error"]
    rows = (measure_fit(method, start) for start in INITIAL_VALUES for method in ("mle", "laplace"))
    print_table(header, rows)


if __name__ == "__main__":
    main()
