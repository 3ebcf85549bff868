"""Every top-level call but `sample`: a first call and a warm one, at three sizes.

Run `python -m benchmarks.calls`, with any words from the rows' names to choose among them.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxbayes as jb
from benchmarks.timing import print_table, timed
from jaxbayes import distributions as dist

ROWS = (100, 10_000, 100_000)
FEWER_ROWS = (100, 1000, 10_000)  # Where the result has a row for each draw or replicate.
AT = {"level": np.linspace(0, 1, 8), "slope": np.linspace(-0.3, 0.3, 6), "shape": 3.0}
FOLDER = tempfile.TemporaryDirectory()
FILE = Path(FOLDER.name) / "draws.nc"


def claims(n):
    """A gamma regression on six predictors and a factor with eight labels."""
    rng, region = np.random.default_rng(0), np.arange(n) % 8
    X = rng.normal(size=(n, 6))
    cost = rng.gamma(3, np.exp(AT["level"][region] + X @ AT["slope"]) / 3)
    prior = {"level": dist.Normal(0, 2), "slope": dist.Normal(0, 1).expand(6)}
    model = jb.Model(
        prior | {"shape": dist.LogNormal(0, 1)},
        {"cost": lambda _mean, shape: dist.Gamma(shape, shape / _mean)},
        derived={"_mean": lambda level, region, X, slope: jnp.exp(level[region] + X @ slope)},
        dims={"level": "region"},
        groups=["region"],
    )
    return model, {"X": X, "region": pd.Series(np.array(list("ABCDEFGH"))[region]), "cost": cost}


def wages(n):
    """A linear regression on 30 predictors, with the normal-inverse-gamma prior."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 30))
    model = jb.Model(
        {"v": dist.InverseGamma(2, 2), "b": lambda v: dist.Normal(0, jnp.sqrt(v)).expand(30)},
        {"y": lambda X, b, v: dist.Normal(X @ b, jnp.sqrt(v))},
    )
    return model, {"X": X, "y": X @ rng.normal(size=30) + rng.normal(size=n)}


def plain_wages(n):
    model, data = wages(n)
    return model.replace(prior={"b": dist.Normal(0, 10).expand(30)}), data


def lifetimes(n):
    """Weibull lifetimes, a fifth of them censored."""
    time = 3 * np.random.default_rng(0).weibull(1.5, n)
    model = jb.Model(
        {"k": dist.Gamma(2, 1), "s": dist.Gamma(2, 0.5)},
        {"t": lambda k, s, is_alive: dist.Censored(dist.Weibull(k, s), is_right=is_alive)},
    )
    return model, pd.DataFrame({"t": time.clip(max=4), "is_alive": time > 4})


def clinics(n):
    """4,000 exact draws of a Poisson rate for each clinic, with 20 rows to a clinic."""
    model = jb.Model(
        {"rate": dist.Gamma(2, 1)},
        {"visits": lambda rate, clinic: dist.Poisson(rate[clinic])},
        dims={"rate": "clinic"},
        groups=["clinic"],
    )
    data = {"clinic": np.arange(n) // 20, "visits": np.random.default_rng(0).poisson(5, n)}
    return (jb.conjugate(model, data).sample(seed=0),)


def fitted(n):
    return (jb.mle(*claims(n)),)


def saved(n):
    clinics(n)[0].save(FILE)
    return (FILE,)


CALLS = {
    "`log_likelihood`": (claims, ROWS, partial(jb.log_likelihood, at=AT)),
    "`score`": (claims, ROWS, partial(jb.score, at=AT)),
    "`fisher_information`": (claims, ROWS, partial(jb.fisher_information, at=AT)),
    "`mle`, gamma": (claims, ROWS, lambda *given: jb.mle(*given).summary()),
    "`mle`, linear": (plain_wages, ROWS, lambda *given: jb.mle(*given).summary()),
    "`Fit.stderr`, sandwich": (fitted, ROWS, lambda fit: fit.stderr("sandwich")),
    "`Fit.interval`, profile": (fitted, ROWS, lambda fit: fit.interval(method="profile")["shape"]),
    "`sampling_distribution`, 100": (
        claims,
        FEWER_ROWS,
        partial(jb.sampling_distribution, at=AT, replicates=100, seed=0),
    ),
    "`laplace`, gamma": (claims, ROWS, lambda *given: jb.laplace(*given).log_evidence),
    "`laplace`, linear": (wages, ROWS, lambda *given: jb.laplace(*given).log_evidence),
    "`quadrature`": (lifetimes, FEWER_ROWS, lambda *given: jb.quadrature(*given).summary()),
    "`conjugate`": (wages, ROWS, jb.conjugate),
    "`prior_predictive`": (claims, FEWER_ROWS, partial(jb.prior_predictive, seed=0)),
    "`Draws.summary`": (clinics, FEWER_ROWS, jb.Draws.summary),
    "`Draws.to_arviz`, pointwise": (clinics, FEWER_ROWS, lambda x: x.to_arviz(log_likelihood=True)),
    "`Draws.predict`": (clinics, FEWER_ROWS, lambda draws: draws.predict(seed=0)),
    "`Draws.log_evidence`": (clinics, FEWER_ROWS, lambda draws: draws.log_evidence(seed=0)),
    "`Draws.save`": (clinics, FEWER_ROWS, lambda draws: draws.save(FILE)),
    "`load`": (saved, FEWER_ROWS, jb.load),
}


def row(name):
    make, sizes, call = CALLS[name]
    first, warm = [], []
    for n in sizes:
        once = partial(call, *make(n))
        first.append(timed(once)[1])
        times = [timed(once)[1]]
        times += [timed(once)[1] for _ in range(min(int(0.3 / times[0]), 20))]
        warm.append(1e3 * np.median(times))
    return name, f"{sizes[1]:,}", *first, *warm, warm[2] / warm[1]


if __name__ == "__main__":
    header = ["call", "n"]
    header += [
        f"{time}: {size}" for time in ("first, s", "warm, ms") for size in ("100", "n", "10 n")
    ]
    chosen = [name for name in CALLS if any(word in name for word in sys.argv[1:] or [""])]
    print_table([*header, "growth"], map(row, chosen))
    FOLDER.cleanup()
