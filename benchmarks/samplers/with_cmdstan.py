"""CmdStan with its diagonal and its dense metric. The variable CMDSTAN says where it is."""

import hashlib
import logging
import os
from pathlib import Path

import cmdstanpy

from benchmarks.samplers import Mode


def compiled(name):
    """The program, built in the user's cache folder under a name that follows its text."""
    source = (Path(__file__).with_name("stan") / f"{name}.stan").read_text()
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jaxbayes-benchmarks")
    cache.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256((source + cmdstanpy.cmdstan_path()).encode()).hexdigest()
    if not (path := cache / f"{name}_{digest[:8]}.stan").exists():
        path.write_text(source)
    return cmdstanpy.CmdStanModel(
        stan_file=path, stanc_options={"O1": True}, cpp_options={"STAN_NO_RANGE_CHECKS": True}
    )


def prepare(name, data, size):
    logging.disable(logging.WARNING)
    model = compiled(name)
    data = {key: x + 1 if key == "county" else x[()] for key, x in data.items()}

    def read(fit):
        arrays, shape = fit.stan_variables().items(), (size.chains, size.draws)
        return {k: x.reshape(shape + x.shape[1:]) for k, x in arrays}, int(fit.divergences.sum())

    def mode(metric):
        options = {"chains": size.chains, "parallel_chains": size.chains, "show_progress": False}
        options |= {"iter_sampling": size.draws, "iter_warmup": size.warmup, "metric": metric}
        return Mode(lambda seed: model.sample(data, seed=seed, **options), read)

    return {"CmdStan diagonal": mode("diag_e"), "CmdStan dense": mode("dense_e")}
