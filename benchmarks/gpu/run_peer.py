"""One peer on one problem, in a worker process."""

import time

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy

from benchmarks.gpu.peers import PEERS
from benchmarks.samplers import numpyro_models, numpyro_wide
from benchmarks.timing import timed

CHUNK_LENGTH = 10


def get_numpyro_model(problem):
    if problem.name == "hierarchy":
        group_count = int(problem.data["group"].max()) + 1
        return lambda **data: numpyro_wide.groups(**data, group_count=group_count)
    return numpyro_models.MODELS["wells" if problem.name == "logistic" else problem.name]


class PeerRunner:
    """Compiles a peer's warm-up and its sampling loop, and times each."""

    def __init__(self, peer_name, problem, chain_count):
        numpyro.enable_x64()
        numpyro.enable_validation(False)
        model, key = get_numpyro_model(problem), jax.random.key(0)
        shapes = jax.eval_shape(
            lambda data: initialize_model(key, model, model_kwargs=data).param_info.z, problem.data
        )
        example, unravel = ravel_pytree(jax.tree.map(lambda x: np.zeros(x.shape), shapes))

        def build_sampler(data):
            def log_density(position):
                return -potential_energy(model, (), data, unravel(position))

            return PEERS[peer_name](log_density, len(example), chain_count)

        def warm_up(key, data):
            return build_sampler(data)[0](key)

        def sample_chunk(key, index, state, data):
            def constrain(position):
                values = constrain_fn(model, (), data, unravel(position), return_deterministic=True)
                return {name: values[name] for name in problem.keep or values}

            step = build_sampler(data)[1]
            keys = jax.random.split(jax.random.fold_in(key, index), CHUNK_LENGTH)
            state, positions = jax.lax.scan(lambda state, key: step(key, state), state, keys)
            return state, jax.vmap(jax.vmap(constrain), in_axes=1)(positions)

        self._problem, self._key, self._data = problem, key, jax.device_put(problem.data)
        self._warm_up = jax.jit(warm_up).lower(key, self._data).compile()
        state = self._warm_up.out_info
        self._sample_chunk = jax.jit(sample_chunk).lower(key, 0, state, self._data).compile()

    def wait_until_compiled(self):
        """Return once the constructor has."""

    def time_warmup(self):
        self._state, seconds = timed(lambda: self._warm_up(self._key, self._data))
        return seconds

    def time_sampling(self, max_draw_count, time_limit):
        """The seconds for a draw of every chain, with its transfer to the host.

        Sampling stops at the first chunk that ends after `time_limit` seconds. The first chunk
        loads the kernels, so it is timed only if it is the last.
        """
        self._chunks, state, times = [], self._state, [time.perf_counter()]
        while len(self._chunks) * CHUNK_LENGTH < max_draw_count:
            state, values = self._sample_chunk(self._key, len(self._chunks), state, self._data)
            self._chunks.append(jax.device_get(values))
            times.append(time.perf_counter())
            if times[-1] - times[0] > time_limit:
                break
        durations = np.diff(times)
        return float(durations[min(len(durations) - 1, 1) :].mean()) / CHUNK_LENGTH

    def evaluate_draws(self, reference):
        """The ESS of one draw of every chain, and the worst error in MCSE."""
        from benchmarks.accuracy import compute_min_ess, worst_error

        draws = jax.tree.map(lambda *chunks: np.concatenate(chunks, axis=1), *self._chunks)
        ess = compute_min_ess(draws, self._problem.reported)
        return ess / (len(self._chunks) * CHUNK_LENGTH), worst_error(draws, reference)
