"""An SIR epidemic, solved by diffrax and fitted to simulated counts of infected people."""

import diffrax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

POPULATION = 1000


def compute_flows(time, state, rates):
    susceptible, infected = state
    infections = rates[0] * susceptible * infected / POPULATION
    return jnp.stack([-infections, infections - rates[1] * infected])


def solve_infected(transmission, recovery, days):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(compute_flows),
        diffrax.Tsit5(),
        t0=0.0,
        t1=days[-1],
        dt0=0.1,
        y0=jnp.array([POPULATION - 5.0, 5.0]),
        args=(transmission, recovery),
        saveat=diffrax.SaveAt(ts=days),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
    )
    return solution.ys[:, 1]


model = jb.Model(
    prior={"transmission": dist.LogNormal(-0.5, 1), "recovery": dist.LogNormal(-1.5, 1)},
    likelihood={"cases": lambda _infected: dist.Poisson(_infected)},
    derived={
        "_infected": solve_infected,
        "r0": lambda transmission, recovery: transmission / recovery,
    },
)
days = np.arange(1.0, 31.0)
cases = np.random.default_rng(0).poisson(solve_infected(0.6, 0.2, days))
data = {"days": days, "cases": cases}

print("The true transmission is 0.6, recovery 0.2 and r0 3.")
print(jb.mle(model, data, init={"transmission": 0.5, "recovery": 0.25}))

draws = jb.laplace(model, data, init={"transmission": 0.5, "recovery": 0.25}).sample(seed=0)
forecast = draws.predict({"days": np.array([35.0, 40.0])}, seed=0)
print("Expected cases on days 35 and 40:", forecast["cases"].mean((0, 1)))
