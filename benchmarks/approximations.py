"""`jb.laplace` against NumPyro's, and `jb.quadrature` against SciPy's `nquad`."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoLaplaceApproximation
from scipy import integrate, special

import jaxbayes as jb
from benchmarks.posteriors import MODELS, load
from benchmarks.timing import print_table, timed, warm_seconds
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density

ACCURACY = 1e-3  # The distance from the mode, in posterior standard deviations.
# Each optimiser, and the number of its steps that is doubled until that accuracy is reached.
OPTIMISERS = {
    "BFGS": (numpyro.optim.Minimize(), 1),
    "Adam": (numpyro.optim.Adam(lambda step: 0.1 * 0.9997**step), 500),
}


def wells(X, y):
    beta = numpyro.sample("beta", nd.ImproperUniform(nd.constraints.real, (), X.shape[1:]))
    numpyro.sample("y", nd.Bernoulli(logits=X @ beta), obs=y)


def diamonds(X, y):
    beta = numpyro.sample("beta", nd.Normal(0, 1).expand(X.shape[1:]))
    alpha = numpyro.sample("alpha", nd.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", nd.FoldedDistribution(nd.StudentT(3, 0, 10)))
    numpyro.sample("y", nd.Normal(alpha + X @ beta, sigma), obs=y)


def numpyro_laplace(model, data, optimiser):
    """Two functions from a number of steps to the mode and covariance.

    The first makes NumPyro's own calls, which trace the model again each time. The second is the
    same work compiled by hand into one function of the data.
    """
    guide = AutoLaplaceApproximation(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, optimiser, Trace_ELBO())
    start = svi.init(jax.random.key(0), **data)

    def expansion(parameters):
        posterior = guide.get_posterior(parameters)
        return guide._unpack_latent(posterior.loc), posterior.covariance_matrix

    def documented(steps):
        run = svi.run(jax.random.key(0), steps, progress_bar=False, init_state=start, **data)
        return expansion(run.params)

    @jax.jit
    def by_hand(data, steps):
        state = jax.lax.fori_loop(0, steps, lambda _, state: svi.update(state, **data)[0], start)
        return expansion(svi.get_params(state))

    return documented, partial(by_hand, data)


def laplace_rows():
    for model in (wells, diamonds):
        name = model.__name__
        data = load(name)[0]

        def ours(name=name, data=data):
            result = jb.laplace(MODELS[name], data)
            return result.mode, result.covariance().matrix

        (mode, covariance), cold = timed(ours)
        seconds, target = warm_seconds(ours, 21), build_log_density(MODELS[name], data)
        centre = target.program.unconstrain(mode, target.arguments)
        arrays = {key: jnp.asarray(data[key]) for key in ("X", "y")}
        for label, (optimiser, first) in OPTIMISERS.items():
            documented, by_hand = numpyro_laplace(model, arrays, optimiser)
            for steps in (first * 2**k for k in range(8)):
                found = by_hand(steps)[0]
                gap = np.concatenate([np.ravel(found[key]) for key in mode]) - centre
                if not (distance := math.sqrt(gap @ np.linalg.solve(covariance, gap))) > ACCURACY:
                    break
            row = name, cold, 1e3 * seconds, f"{label} × {steps}", distance
            if not distance < ACCURACY:
                yield *row, "failed", "", "", ""
                continue
            slow, fast = (warm_seconds(partial(fit, steps), 3) for fit in (documented, by_hand))
            yield *row, 1e3 * slow, slow / seconds, 1e3 * fast, fast / seconds


def normal_case(n):
    """A mean and a variance, with the normal-inverse-gamma prior."""
    y = np.random.default_rng(0).normal(2, 1.5, n)
    model = jb.Model(
        {"v": dist.InverseGamma(2, 3), "mu": lambda v: dist.Normal(0, jnp.sqrt(v))},
        {"y": lambda mu, v: dist.Normal(mu, jnp.sqrt(v))},
    )

    def log_density(v, mu):
        squares = (y - mu) @ (y - mu) + mu * mu
        log_prior = 2 * math.log(3) - 3 * math.log(v) - 3 / v
        return log_prior - (n + 1) / 2 * math.log(2 * math.pi * v) - squares / (2 * v)

    return model, {"y": y}, log_density, [(0, np.inf), (-np.inf, np.inf)]


def logistic_case(n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    y = rng.random(n) < special.expit(x - 0.5)
    model = jb.Model(
        {"a": dist.Normal(0, 1), "b": dist.Normal(0, 1)},
        {"y": lambda a, b, x: dist.Bernoulli(logits=a + b * x)},
    )
    sign = np.where(y, -1.0, 1.0)

    def log_density(a, b):
        log_prior = -(a * a + b * b) / 2 - math.log(2 * math.pi)
        return log_prior - np.logaddexp(0, sign * (a + b * x)).sum()

    return model, {"x": x, "y": y}, log_density, [(-np.inf, np.inf)] * 2


def quadrature_rows():
    for case, n in [
        (normal_case, 20),
        (normal_case, 1000),
        (logistic_case, 20),
        (logistic_case, 1000),
    ]:
        model, data, log_density, ranges = case(n)
        ours = partial(jb.quadrature, model, data)
        result, cold = timed(ours)
        seconds, truth = warm_seconds(ours, 21), ours(tolerance=1e-11).log_evidence
        # nquad is told where the mass is, and how high: with the bare ranges it can miss all of it.
        box = [
            (max(low, result.mean[k] - 40 * result.sd[k]), result.mean[k] + 40 * result.sd[k])
            for k, (low, _) in zip(model.prior, ranges, strict=True)
        ]

        def density(*point, log_density=log_density, truth=truth):
            return math.exp(log_density(*point) - truth)

        options = {"epsabs": result.error, "epsrel": result.error}
        theirs = partial(integrate.nquad, density, ranges if n < 100 else box, opts=options)
        errors = abs(result.log_evidence - truth), abs(theirs()[0] - 1)
        slow = warm_seconds(theirs, 3)
        label = f"{case.__name__.removesuffix('_case')}, n = {n}"
        yield (
            label,
            cold,
            1e3 * seconds,
            result.error,
            errors[0],
            1e3 * slow,
            errors[1],
            slow / seconds,
        )


if __name__ == "__main__":
    print_table(
        [
            "posterior",
            "cold, s",
            "warm, ms",
            "NumPyro",
            "distance",
            "`svi.run`, ms",
            "ratio",
            "compiled by hand, ms",
            "ratio",
        ],
        laplace_rows(),
    )
    print()
    print_table(
        [
            "posterior",
            "cold, s",
            "warm, ms",
            "stated error",
            "true error",
            "nquad, ms",
            "its true error",
            "ratio",
        ],
        quadrature_rows(),
    )
