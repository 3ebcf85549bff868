"""nutpie on PyMC models compiled by Numba, with its diagonal and its low-rank metric."""

import nutpie

from benchmarks.samplers import Mode
from benchmarks.samplers.pymc_models import build_model


def prepare(name, data, size):
    compiled = nutpie.compile_pymc_model(build_model(name, data), backend="numba")
    options = {"chains": size.chains, "progress_bar": False, "save_warmup": False}
    nutpie.sample(compiled, draws=4, tune=20, maxdepth=1, **options)  # For its lazy imports.
    options |= {"draws": size.draws, "tune": size.warmup}

    def mode(adaptation):
        def sample(seed):
            return nutpie.sample(compiled, seed=seed, adaptation=adaptation, **options)

        return Mode(sample, lambda tree: (tree.posterior, int(tree.sample_stats.diverging.sum())))

    return {"nutpie diagonal": mode("diag"), "nutpie low-rank": mode("low_rank")}
