"""Gibbs sampling against JAGS, and random-walk Metropolis against BlackJAX, in warm ESS per second.

    python -m benchmarks.gibbs [NAME ...]

Each figure is the median of five seeds, for 4 chains. Ours times a whole call of `jb.sample`, from
scattered starts. JAGS runs two chains in each of two processes, from good starts, with as long a
warm-up as ours; only its updates are timed, and it is given the better of its default samplers and
its `glm` module. BlackJAX is given the posterior's true covariance, the best of several scales,
starts inside the posterior with no warm-up, and the better of `vmap` and threads. Like ours, it
keeps one draw for every d candidates, which keeps its loop in one native function too.
"""

import json
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import jax
import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats

import jaxbayes as jb
from benchmarks import classical, posteriors
from benchmarks.accuracy import AXES, TOLERANCE, worst_error
from benchmarks.timing import print_table, timed

SEEDS = range(1, 6)
DRAWS, WALK_DRAWS = 1000, 10_000
SCALES = (2.0, 2.4, 2.9)


def least_ess(draws):
    """The least of bulk ESS and the ESS of the squared deviation, over all elements."""
    arrays = [np.asarray(x, float) for x in draws.values()]
    return min(np.min(array_stats.ess(x, **AXES, method=m)) for x in arrays for m in ("bulk", "sd"))


def judged(name, draws):
    """A mixture's components are put in the order of their means, and its labels are left out."""
    if name != "mixture":
        return draws
    order = np.argsort(draws["mu"], -1)
    return {key: np.take_along_axis(draws[key], order, -1) for key in ("w", "mu", "tau")}


def as_r(values):
    lines = []
    for key, value in values.items():
        is_text = isinstance(value, str)
        text = json.dumps(value) if is_text else f"c({', '.join(map(str, np.ravel(value)))})"
        lines.append(f'"{key}" <- {text}')
    return "\n".join(lines) + "\n"


def run_jags(name, data, seed, warmup, module):
    """The draws of four chains, and the seconds that their updates took."""
    program, start = classical.BUGS[name]
    names = [key for key in classical.MODELS[name].prior if key != "z"]

    def run(k):
        """JAGS has no clock, so `pwd` marks the start and the end of the updates."""
        commands = [module, "model in model.bug", "data in data.R", "compile, nchains(2)"]
        for chain in (1, 2):
            stream = {".RNG.name": "base::Super-Duper", ".RNG.seed": 100 * seed + 10 * k + chain}
            (folder / f"{k}{chain}.R").write_text(as_r(start | stream))
            commands.append(f'parameters in "{k}{chain}.R", chain({chain})')
        commands += ["initialize", "pwd", f"update {warmup}", *(f"monitor {key}" for key in names)]
        commands += [f"update {DRAWS}", "pwd", f"coda *, stem(out{k})", "exit\n"]
        (folder / f"{k}.cmd").write_text("\n".join(commands))
        call = ["stdbuf", "-oL", "jags", f"{k}.cmd"]
        with Popen(call, cwd=folder, text=True, stdout=PIPE, stderr=STDOUT) as process:
            began, ended = (time.perf_counter() for line in process.stdout if str(folder) in line)
        return ended - began

    with tempfile.TemporaryDirectory() as path, ThreadPoolExecutor(2) as pool:
        folder = Path(path).resolve()
        (folder / "model.bug").write_text(f"model {{ {program} }}")
        (folder / "data.R").write_text(
            as_r({k: x + (k in classical.INDICES) for k, x in data.items()})
        )
        seconds = max(pool.map(run, (0, 1)))
        labels = [line.split()[0].split("[")[0] for line in (folder / "out0index.txt").open()]
        table = np.stack([np.loadtxt(file)[:, 1] for file in sorted(folder.glob("out*chain*.txt"))])
    table = table.reshape(4, len(labels), DRAWS).swapaxes(1, 2)
    return {key: table[..., np.array(labels) == key] for key in names}, seconds


def against_jags(name):
    model, data = classical.MODELS[name], classical.load(name)
    names = [key for key in model.prior if key != "z"]

    def ours(seed):
        return jb.sample(model, data, seed=seed, method=jb.Gibbs(), draws=DRAWS, keep=names)

    cold = timed(lambda: ours(0))[1]
    runs = [timed(lambda seed=seed: ours(seed)) for seed in SEEDS]
    speed = statistics.median(least_ess(judged(name, dict(x))) / seconds for x, seconds in runs)
    warmup, peers = min(x.attrs["warmup"] for x, _ in runs), []
    for module in ("", "load glm"):
        theirs = [run_jags(name, data, seed, warmup, module) for seed in SEEDS]
        peers.append(
            statistics.median(least_ess(judged(name, x)) / seconds for x, seconds in theirs)
        )
    # Speed counts only if both have sampled the same posterior.
    mine, other = judged(name, dict(runs[0][0])), judged(name, theirs[0][0])
    for key, x in other.items():
        y = (
            mine[key].swapaxes(2, -1).reshape(x.shape)
            if mine[key].ndim > 2
            else mine[key][..., None]
        )
        speed *= np.all(abs(x.mean((0, 1)) - y.mean((0, 1))) < 0.3 * x.std((0, 1)))
    return name, float(speed), float(max(peers)), float(speed / max(peers)), cold


def by_hand(name, data):
    """The log density as a user of BlackJAX would write it, and its coordinates from our draws."""
    X, y = jnp.asarray(data["X"], float), jnp.asarray(data["y"], float)

    def kidiq(u):
        sigma = jnp.exp(u[4])
        squares = jnp.sum((y - X @ u[:4]) ** 2)
        return -squares / (2 * sigma**2) - (len(y) - 1) * u[4] - jnp.log1p((sigma / 2.5) ** 2)

    def wells(u):
        return jnp.sum(jax.nn.log_sigmoid((2 * y - 1) * (X @ u)))

    if name == "wells":
        return wells, lambda draws: draws["beta"]
    return kidiq, lambda draws: np.dstack([draws["beta"], np.log(draws["sigma"])])


def against_blackjax(name):
    import blackjax

    model, (data, reference) = posteriors.MODELS[name], posteriors.load(name)
    log_density, coordinates = by_hand(name, data)

    def ours(seed):
        return jb.sample(model, data, seed=seed, method=jb.Metropolis(), draws=WALK_DRAWS)

    cold = timed(lambda: ours(0))[1]
    runs = [timed(lambda seed=seed: ours(seed)) for seed in SEEDS]
    speed = statistics.median(
        least_ess(dict(x)) / seconds * (worst_error(x, reference) < TOLERANCE)
        for x, seconds in runs
    )
    points = np.concatenate([coordinates(x) for x, _ in runs])
    starts, d = points[:4, -1], points.shape[-1]
    root = np.linalg.cholesky(np.cov(points.reshape(-1, d).T) / d)

    @jax.jit
    def chain(key, start, scale):
        walk = blackjax.normal_random_walk(log_density, scale * root)

        def draw(state, key):
            state, _ = jax.lax.scan(lambda x, k: walk.step(k, x), state, jax.random.split(key, d))
            return state, state.position

        return jax.lax.scan(draw, walk.init(start), jax.random.split(key, WALK_DRAWS))[1]

    def threaded(keys, starts, scale):
        with ThreadPoolExecutor(2) as pool:
            return np.stack(list(pool.map(lambda *x: np.asarray(chain(*x, scale)), keys, starts)))

    def theirs(run, seed, scale):
        keys = jax.random.split(jax.random.key(seed), 4)
        return timed(lambda: run(keys, starts, scale))

    def seconds_of(run):
        return min(theirs(run, 0, SCALES[1])[1] for _ in range(2))

    def peer_speed(scale):
        results = [theirs(fastest, seed, scale) for seed in SEEDS]
        return statistics.median(least_ess({"u": x}) / seconds for x, seconds in results)

    fastest = min(threaded, jax.jit(jax.vmap(chain, (0, 0, None))), key=seconds_of)
    peer = max(map(peer_speed, SCALES))
    return name, float(speed), float(peer), float(speed / peer), cold


def main(wanted):
    warnings.simplefilter(
        "ignore", jb.ConvergenceWarning
    )  # The chains label a mixture differently.
    for ours, peer, compare, names in [
        ("`jb.Gibbs()`", "JAGS", against_jags, list(classical.MODELS)),
        ("`jb.Metropolis()`", "BlackJAX", against_blackjax, ["kidiq", "wells"]),
    ]:
        if rows := [compare(name) for name in names if name in (wanted or names)]:
            mean = float(np.exp(np.mean(np.log([row[3] for row in rows]))))
            header = ["posterior", ours, peer, "ratio", "our first call, s"]
            print_table(header, [*rows, ("geometric mean", "", "", mean, "")])
            print()


if __name__ == "__main__":
    main(sys.argv[1:])
