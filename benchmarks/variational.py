"""`jb.fit_variational` against NumPyro's SVI, by the time to reach the same ELBO.

NumPyro's whole run is one compiled loop of Adam, with a decaying learning rate and iterate
averaging. Its rate is tuned, and its step count is doubled until its ELBO is within a margin of
ours. That tuning is not timed. Ours has default settings, and its time includes its stopping rule.

    python -m benchmarks.variational [MODEL[:RATE:STEPS] ...]
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_feasible

import jaxbayes as jb
from benchmarks.timing import print_table, timed, warm_seconds
from jaxbayes import distributions as dist

LEARNING_RATES = (0.1, 0.03, 0.01)
RATE_DECAY = 0.03
"""The last learning rate, relative to the first."""
INITIAL_STEP_COUNT, MAX_DOUBLINGS = 1000, 7
MIN_MARGIN, UNIT_MARGIN = 0.5, 0.02
"""NumPyro may fall short by this many nats, or by this times √d: twice our own tolerance."""
ELBO_DRAW_COUNT = 1000


class Case(NamedTuple):
    model: jb.Model
    numpyro_model: Callable[..., None]
    data: dict[str, np.ndarray]
    guide: Callable[..., Any]
    options: dict[str, Any]


def build_logistic() -> Case:
    """Logistic regression on 5,000 rows and 50 correlated predictors, with a dense covariance."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 50)) + rng.normal(size=(5000, 1))
    y = rng.binomial(1, 1 / (1 + np.exp(-X @ rng.normal(0, 0.2, 50))))

    def numpyro_model(X, y):
        beta = numpyro.sample("beta", nd.Normal(0, 2).expand([50]).to_event())
        numpyro.sample("y", nd.Bernoulli(logits=X @ beta), obs=y)

    model = jb.Model(
        {"beta": dist.Normal(0, 2).expand(50)},
        {"y": lambda beta, X: dist.Bernoulli(logits=X @ beta)},
    )
    guide = autoguide.AutoMultivariateNormal
    return Case(model, numpyro_model, {"X": X, "y": y}, guide, {"covariance": "dense"})


def build_varying_intercepts() -> Case:
    """A normal regression on 5,000 rows, 5 predictors and 100 groups, with rank 5."""
    rng = np.random.default_rng(1)
    X, group = rng.normal(0.3, 1, (5000, 5)), rng.integers(100, size=5000)
    y = rng.normal(rng.normal(2, 0.7, 100)[group] + X @ rng.normal(size=5))

    def numpyro_model(X, group, y):
        mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfNormal(2))
        alpha = numpyro.sample("alpha", nd.Normal(mu, tau).expand([100]).to_event())
        beta = numpyro.sample("beta", nd.Normal(0, 5).expand([5]).to_event())
        sigma = numpyro.sample("sigma", nd.HalfNormal(2))
        numpyro.sample("y", nd.Normal(alpha[group] + X @ beta, sigma), obs=y)

    model = jb.Model(
        {
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfNormal(2),
            "alpha": lambda mu, tau: dist.Normal(mu, tau).expand(100),
            "beta": dist.Normal(0, 5).expand(5),
            "sigma": dist.HalfNormal(2),
        },
        {"y": lambda alpha, beta, sigma, X, group: dist.Normal(alpha[group] + X @ beta, sigma)},
    )
    guide = partial(autoguide.AutoLowRankMultivariateNormal, rank=5)
    return Case(model, numpyro_model, {"X": X, "group": group, "y": y}, guide, {"rank": 5})


def build_poisson_effects() -> Case:
    """Three counts in each of 9,998 groups, with a diagonal covariance: 10,000 parameters."""
    rng, group_count = np.random.default_rng(2), 9998
    y = rng.poisson(np.exp(rng.normal(1, 0.7, group_count)), (3, group_count))

    def numpyro_model(y):
        mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfNormal(2))
        effect = numpyro.sample("effect", nd.Normal(mu, tau).expand([group_count]))
        numpyro.sample("y", nd.Poisson(jnp.exp(effect)), obs=y)

    model = jb.Model(
        {
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfNormal(2),
            "effect": lambda mu, tau: dist.Normal(mu, tau).expand(group_count),
        },
        {"y": lambda effect: dist.Poisson(log_rate=effect)},
    )
    guide = autoguide.AutoDiagonalNormal
    return Case(model, numpyro_model, {"y": y}, guide, {"covariance": "diagonal"})


CASES = {
    "logistic": build_logistic,
    "intercepts": build_varying_intercepts,
    "poisson": build_poisson_effects,
}


def build_svi(case: Case) -> tuple[Callable[[float, int], Any], Callable[[Any], float]]:
    """A compiled function from a rate and a step count to parameters, and one for their ELBO."""
    guide = case.guide(case.numpyro_model, init_loc_fn=init_to_feasible)
    initial = SVI(case.numpyro_model, guide, numpyro.optim.Adam(0.0), Trace_ELBO())
    state, data = initial.init(jax.random.key(0), **case.data), jax.device_put(case.data)

    @jax.jit
    def run(data, rate, step_count):
        optimizer = numpyro.optim.Adam(lambda step: rate * RATE_DECAY ** (step / step_count))
        svi = SVI(case.numpyro_model, guide, optimizer, Trace_ELBO())
        svi.constrain_fn = initial.constrain_fn

        def take_step(step, carry):
            current = svi.update(carry[0], **data)[0]
            weight = 1 / jnp.maximum(step - step_count // 2, 1)
            parameters = optimizer.get_params(current.optim_state)
            return current, jax.tree.map(lambda a, x: a + weight * (x - a), carry[1], parameters)

        start = state, optimizer.get_params(state.optim_state)
        return svi.constrain_fn(jax.lax.fori_loop(0, step_count, take_step, start)[1])

    @jax.jit
    def compute_elbo(parameters):
        def compute_loss(key):
            return Trace_ELBO().loss(key, parameters, case.numpyro_model, guide, **data)

        keys = jax.random.split(jax.random.key(1), ELBO_DRAW_COUNT)
        return -jax.lax.map(compute_loss, keys).mean()

    return partial(run, data), compute_elbo


def measure_case(argument: str) -> list[Any]:
    name, *tuning = argument.split(":")
    case = CASES[name]()
    fit_ours = partial(jb.fit_variational, case.model, case.data, seed=0, **case.options)
    fit, first_seconds = timed(fit_ours)
    seconds = warm_seconds(fit_ours, 3)
    goal = fit.elbo - max(MIN_MARGIN, UNIT_MARGIN * math.sqrt(fit.target.dimension))
    (run, compute_elbo), setup_seconds = timed(partial(build_svi, case))
    setup_seconds += timed(partial(run, 0.1, 1))[1]
    if tuning:
        rate, step_count = float(tuning[0]), int(tuning[1])
    else:
        step_count = INITIAL_STEP_COUNT
        elbos = [compute_elbo(run(rate, step_count)) for rate in LEARNING_RATES]
        rate = LEARNING_RATES[np.nanargmax(elbos)]
    for doublings in range(MAX_DOUBLINGS + 1):
        parameters, peer_seconds = timed(partial(run, rate, step_count << doublings))
        elbo = float(compute_elbo(parameters))
        print(f"{name}:{rate}:{step_count << doublings} {elbo:.2f}", file=sys.stderr)
        if elbo >= goal:
            break
    return [
        *(name, fit.target.dimension, f"{fit.elbo:.2f} ± {fit.elbo_error:.2f}", f"{elbo:.2f}"),
        *(fit.gradient_count, step_count << doublings, seconds, peer_seconds),
        *(peer_seconds / seconds, first_seconds, setup_seconds + peer_seconds),
    ]


if __name__ == "__main__":
    columns = ["model", "d", "ELBO", "NumPyro's", "gradients", "NumPyro's", "warm s", "NumPyro's"]
    print_table(
        [*columns, "ratio", "first call s", "NumPyro's"], map(measure_case, sys.argv[1:] or CASES)
    )
