"""Structural models against semopy, scikit-learn and NumPyro.

    python -m benchmarks.structural [fit] [missing] [factors] [rows] [ordinal] [bayes]

A fit is timed whole: reading the syntax, estimating, and the table with standard errors.
"""

import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

import jaxbayes as jb
from benchmarks.timing import SHARED, print_table, timed, warm_seconds

DEMOCRACY = """ind60 =~ x1 + x2 + x3
dem60 =~ y1 + y2 + y3 + y4
dem65 =~ y5 + y6 + y7 + y8
dem60 ~ ind60
dem65 ~ ind60 + dem60
y1 ~~ y5
y2 ~~ y4 + y6
y3 ~~ y7
y4 ~~ y8
y6 ~~ y8"""
SEEDS = range(1, 4)
FITS = {
    "holzinger_swineford": "Holzinger and Swineford, 9 indicators",
    "political_democracy": "political democracy, 11 indicators",
    "60 indicators": "simulated, 60 indicators",
    "missing": "simulated, 9 indicators, 10% missing",
}


def simulate_simple_structure(factors, each, n):
    """The syntax of a confirmatory model, and rows drawn from it."""
    rng, size = np.random.default_rng(0), factors * each
    scores = rng.multivariate_normal(np.zeros(factors), 0.35 + 0.65 * np.eye(factors), n)
    rows = np.repeat(scores, each, 1) * rng.uniform(0.5, 1, size) + rng.normal(0, 0.7, (n, size))
    names = np.array([f"x{k + 1}" for k in range(size)])
    lines = [f"f{k} =~ {' + '.join(part)}" for k, part in enumerate(np.split(names, factors), 1)]
    return "\n".join(lines), pd.DataFrame(rows, columns=names)


def mask_at_random(frame, fraction):
    return frame.mask(np.random.default_rng(1).random(frame.shape) < fraction)


def load_problem(name):
    """A syntax and a frame. Where the classical data are absent, simulated ones stand in."""
    if name == "60 indicators":
        return simulate_simple_structure(6, 10, 1000)
    syntax, frame = simulate_simple_structure(3, 3, 301)
    if name == "missing":
        return syntax, mask_at_random(frame, 0.1)
    if name == "political_democracy":
        names = [f"x{k}" for k in range(1, 4)] + [f"y{k}" for k in range(1, 9)]
        syntax, frame = (
            DEMOCRACY,
            simulate_simple_structure(3, 4, 75)[1].iloc[:, 1:].set_axis(names, axis=1),
        )
    path = SHARED / "reference" / "classical" / f"{name}.csv"
    return syntax, pd.read_csv(path)[frame.columns] if path.exists() else frame


def load_fitter(library):
    """Imports the library, and gives a function that fits and returns the parameter table."""
    if library == "jaxbayes":
        build = jb.SEM
        return lambda syntax, frame: build(syntax).fit(frame).summary()
    import semopy

    def fit(syntax, frame):
        model = semopy.Model(syntax)
        model.fit(frame, obj="FIML" if np.isnan(frame.to_numpy()).any() else "MLW")
        return model.inspect()

    return fit


def time_first_fit(library, name):
    """Seconds in a new process: for the library's own imports, and for its first fit."""
    command = [sys.executable, "-m", "benchmarks.structural", "first", library, name]
    return [float(x) for x in subprocess.check_output(command, text=True).split()]


def generate_fit_rows():
    for name, title in FITS.items():
        syntax, frame = load_problem(name)
        ours, theirs = load_fitter("jaxbayes"), load_fitter("semopy")
        summary, table = ours(syntax, frame), theirs(syntax, frame)
        variances = table[(table.op == "~~") & (table.lval == table.rval)]
        same = summary.loc[variances.lval + " ~~ " + variances.rval]
        assert (
            abs(same.estimate.values - variances.Estimate.values) < same.stderr.values / 5
        ).all()
        warm = [warm_seconds(lambda f=f, a=(syntax, frame): f(*a), 7) for f in (ours, theirs)]
        first = [time_first_fit(library, name)[1] for library in ("jaxbayes", "semopy")]
        yield title, *(1e3 * x for x in warm), warm[1] / warm[0], *(1e3 * x for x in first)


def generate_factor_rows():
    from sklearn.decomposition import FactorAnalysis

    for factors, each, n in [(3, 3, 301), (6, 10, 1000), (10, 20, 5000)]:
        _, frame = simulate_simple_structure(factors, each, n)
        calls = [jb.FactorAnalysis(factors).fit, FactorAnalysis(factors, rotation="varimax").fit]
        ours, theirs = (warm_seconds(lambda f=f, frame=frame: f(frame), 7) for f in calls)
        yield (
            f"{n:,} × {factors * each}, {factors} factors",
            1e3 * ours,
            1e3 * theirs,
            theirs / ours,
        )


def generate_missing_rows():
    syntax, frame = load_problem("60 indicators")
    for fraction in (0.01, 0.05, 0.2):
        data = mask_at_random(frame, fraction)
        seconds = warm_seconds(lambda data=data: jb.SEM(syntax).fit(data).summary(), 1)
        yield f"{fraction:.0%}", len(data.isna().drop_duplicates()), 1e3 * seconds


def generate_size_rows():
    syntax, _ = simulate_simple_structure(3, 3, 10)
    sem = jb.SEM(syntax)
    for n in (300, 30_000, 1_000_000):
        _, frame = simulate_simple_structure(3, 3, n)
        fit = warm_seconds(lambda frame=frame: sem.fit(frame).stderr(), 3)
        short, long = (
            warm_seconds(lambda f=frame, k=draws: sem.sample(f, seed=0, draws=k), 1)
            for draws in (1000, 6000)
        )
        yield f"{n:,}", 1e3 * fit, 1e3 * short, 1e6 * (long - short) / 20_000


def build_numpyro_sampler(frame, factors):
    """The usual model, with a non-centered score for each row and factor, and the same priors."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as nd
    from numpyro.infer import MCMC, NUTS

    rows = frame.to_numpy()
    (n, size), sds = rows.shape, rows.std(0)
    factor, markers = np.arange(size) // (size // factors), np.arange(0, size, size // factors)
    free = np.setdiff1d(np.arange(size), markers)

    def model(rows):
        # Unless loadings are kept positive, most chains stick in a minor mode of the wrong sign.
        slopes = numpyro.sample("loadings", nd.HalfNormal(2.5 * (sds / sds[markers][factor])[free]))
        scales = numpyro.sample("scales", nd.HalfNormal(2 * sds[markers]))
        root = numpyro.sample("root", nd.LKJCholesky(factors, 1.0))
        noise = numpyro.sample("noise", nd.HalfNormal(2 * sds))
        means = numpyro.sample("means", nd.Normal(frame.mean().to_numpy(), 5 * sds))
        z = numpyro.sample("z", nd.Normal().expand((n, factors)))
        scores = z @ (scales[:, None] * root).T
        centre = means + scores[:, factor] * jnp.ones(size).at[free].set(slopes)
        numpyro.sample("rows", nd.Normal(centre, noise), obs=rows)

    @jax.jit
    def chain(key):
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key, rows)
        draws = mcmc.get_samples()
        roots = draws["scales"][:, :, None] * draws["root"]
        covariances = (roots @ roots.mT)[:, *np.triu_indices(factors)]
        return jnp.hstack([draws["loadings"], draws["noise"] ** 2, covariances, draws["means"]])

    compiled, seconds = timed(lambda: chain.lower(jax.random.key(0)).compile())

    def run(seed):
        with ThreadPoolExecutor(4) as pool:
            keys = jax.random.split(jax.random.key(seed), 4)
            return {"all": np.stack(list(pool.map(lambda key: np.asarray(compiled(key)), keys)))}

    return run, seconds


def generate_bayes_rows():
    from benchmarks.gibbs import least_ess

    syntax, frame = load_problem("holzinger_swineford")
    sem = jb.SEM(syntax)
    first = timed(lambda: sem.sample(frame, seed=0))[1]
    runs = [timed(lambda seed=seed: sem.sample(frame, seed=seed)) for seed in SEEDS]
    ours = statistics.median(least_ess(draws.variables) / seconds for draws, seconds in runs)
    run, compiling = build_numpyro_sampler(frame, 3)
    draws, seconds = timed(lambda: run(1))
    loading = runs[0][0]["f1 =~ x2"]
    assert abs(draws["all"][:, :, 0].mean() - loading.mean()) < 0.2 * loading.std()
    theirs = float(least_ess(draws) / seconds)
    warm = statistics.median(seconds for _, seconds in runs)
    yield "jaxbayes", first, warm, ours, float(ours / theirs)
    yield "NumPyro", compiling + seconds, seconds, theirs, 1.0


def generate_ordinal_rows():
    """Six items of four categories on two factors. Coverage is over the free parameters."""
    import arviz as az

    loadings, cuts = np.tile([0.8, 0.7, 0.6], 2), [-0.8, 0.0, 0.8]
    truth = {f"f{k // 3 + 1} =~ x{k + 1}": x for k, x in enumerate(loadings)} | {"f1 ~~ f2": 0.4}
    truth |= {f"x{k} | t{j + 1}": cut for k in range(1, 7) for j, cut in enumerate(cuts)}
    sem = jb.SEM(simulate_simple_structure(2, 3, 1)[0], ordered=True, std_lv=True)
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        factors = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 300).repeat(3, 1)
        responses = factors * loadings + np.sqrt(1 - loadings**2) * rng.normal(size=(300, 6))
        frame = pd.DataFrame(np.digitize(responses, cuts), columns=[f"x{k}" for k in range(1, 7)])
        draws, seconds = timed(lambda frame=frame, seed=seed: sem.sample(frame, seed=seed))
        covered = sum(abs(np.mean(draws[name] < x) - 0.5) < 0.45 for name, x in truth.items())
        r_hat = max(float(az.rhat(draws[name])) for name in draws)
        ess = min(float(az.ess(draws[name])) for name in draws)
        gradients = draws.attrs["gradient_count"]
        yield seed, seconds, gradients, ess, f"{r_hat:.3f}", f"{covered} of {len(truth)}"


PAIR = ["jaxbayes, ms", "semopy, ms"]
TABLES = {
    "fit": (
        ["model", *PAIR, "ratio", *(f"first call: {each}" for each in PAIR)],
        generate_fit_rows,
    ),
    "missing": (["missing", "patterns", "fit, ms"], generate_missing_rows),
    "factors": (["data", "jaxbayes, ms", "scikit-learn, ms", "ratio"], generate_factor_rows),
    "rows": (["n", "fit, ms", "sample, ms", "one more draw, µs"], generate_size_rows),
    "ordinal": (
        ["data set", "s", "gradients", "least ESS", "largest R-hat", "90% intervals that cover"],
        generate_ordinal_rows,
    ),
    "bayes": (
        ["library", "first call, s", "warm, s", "ESS per second", "ratio"],
        generate_bayes_rows,
    ),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["first"]:
        arguments = load_problem(sys.argv[3])
        fit, importing = timed(lambda: load_fitter(sys.argv[2]))
        print(importing, timed(lambda: fit(*arguments))[1])
    else:
        for part in sys.argv[1:] or TABLES:
            print_table(TABLES[part][0], TABLES[part][1]())
            print()
