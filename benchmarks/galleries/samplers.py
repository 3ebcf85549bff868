"""Each model of the galleries, converted, with a function that runs its own library's sampler."""

import importlib

import jax
import numpy as np

import jaxbayes as jb

CHAIN_COUNT, DRAW_COUNT = 2, 1000


def get_names(library):
    return list(importlib.import_module(f"benchmarks.galleries.{library}_models").MODELS)


def load_model(library, name):
    return {"numpyro": load_numpyro_model, "pymc": load_pymc_model}[library](name)


def load_numpyro_model(name):
    from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

    from benchmarks.galleries.numpyro_models import MODELS

    function, data = MODELS[name]
    model = jb.convert_numpyro_model(function)

    def sample():
        kernel = NUTS(function, target_accept_prob=0.9)
        kernel = (
            DiscreteHMCGibbs(kernel)
            if jb.build_log_density(model, data).program.discrete
            else kernel
        )
        mcmc = MCMC(
            kernel, num_warmup=500, num_samples=CHAIN_COUNT * DRAW_COUNT, progress_bar=False
        )
        mcmc.run(jax.random.key(0), **data)
        draws = mcmc.get_samples().items()
        return {
            k: np.reshape(x, (CHAIN_COUNT, DRAW_COUNT, *x.shape[1:])).astype(float)
            for k, x in draws
        }

    return model, data, sample


def load_pymc_model(name):
    import pymc as pm

    from benchmarks.galleries.pymc_models import build_model

    model = build_model(name)

    def sample():
        options = {
            "nuts_sampler": "pymc",
            "compute_convergence_checks": False,
            "progressbar": False,
        }
        tree = pm.sample(
            DRAW_COUNT, tune=500, chains=CHAIN_COUNT, cores=1, model=model, random_seed=0, **options
        )
        return {name: np.asarray(x, float) for name, x in tree.posterior.items()}

    return jb.convert_pymc_model(model), {}, sample
