"""NumPyro's NUTS, with the chains in parallel on every core."""

import functools

import jax
import numpyro
from numpyro.infer import MCMC, NUTS

from benchmarks.samplers import Mode, numpyro_models, numpyro_wide


def prepare(name, data, size):
    numpyro.enable_x64()
    numpyro.set_host_device_count(size.chains)
    model = (numpyro_models.MODELS | numpyro_wide.MODELS)[name]
    counts = {"num_warmup": size.warmup or 1000, "num_samples": size.draws}

    def keys(seed):
        return jax.random.split(jax.random.PRNGKey(seed), size.chains)

    def mode(is_dense):
        # MCMC.run compiles on every call, so a whole chain goes in one function that compiles once.
        def chain(key):
            mcmc = MCMC(NUTS(model, dense_mass=is_dense), **counts, progress_bar=False)
            mcmc.run(key, **data)
            return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]

        @functools.cache
        def compiled():
            has_devices = jax.local_device_count() >= size.chains
            chains = jax.pmap(chain) if has_devices else jax.jit(jax.vmap(chain))
            return chains.lower(keys(0)).compile()

        def sample(seed):
            return jax.device_get(compiled()(keys(seed)))

        return Mode(sample, lambda result: (result[0], int(result[1].sum())), compiled)

    return {"NumPyro": mode(False), "NumPyro dense": mode(True)}
