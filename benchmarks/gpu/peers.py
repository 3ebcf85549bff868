"""The peers, each as a warm-up and a transition over all chains, which the runner compiles.

Each function takes `(log_density, dimension, chain_count)` and returns `warm_up(key) -> state` and
`step(key, state) -> (state, positions)`. Every peer starts from Uniform(−2, 2), as Stan does.
"""

import blackjax
import jax
import jax.numpy as jnp
import optax
from blackjax.adaptation import laps, laps_burn_in
from blackjax.mcmc import adjusted_mclmc, dynamic_hmc, integrators
from numpyro.infer.hmc import hmc

CHEES_STAGE_COUNT, CHEES_STAGE_LENGTH = 3, 70
LAPS_UNADJUSTED_STEP_COUNT, LAPS_ADJUSTED_TRANSITION_COUNT = 500, 20
NUTS_WARMUP_LENGTH = 200
NUTS_MAX_DENSE_DIMENSION = 30


def sample_initial_positions(key, *shape):
    return jax.random.uniform(key, shape, minval=-2, maxval=2)


def build_chees(log_density, dimension, chain_count):
    """BlackJAX's ChEES-HMC, rescaled by the cross-chain sd after each stage of adaptation.

    `mass_matrix_estimation="diagonal"` would do the rescaling, but it updates its estimate one
    chain at a time and keeps a dense covariance matrix, which is slow on a GPU.
    """

    def warm_up(key):
        initial_key, *stage_keys = jax.random.split(key, 1 + CHEES_STAGE_COUNT)

        def run_stage(carry, key):
            positions, next_scale, _ = carry
            adaptation = blackjax.chees_adaptation(
                lambda z: log_density(next_scale * z),
                chain_count,
                adaptation_info_fn=lambda *_: None,
            )
            optimizer = optax.adam(0.25, b1=0, b2=0.95)  # The ChEES paper's moment decay rates.
            (states, tuning), _ = adaptation.run(
                key, positions / next_scale, 0.1, optimizer, CHEES_STAGE_LENGTH
            )
            positions = states.position * next_scale
            tuning = next_scale, tuning["step_size"], *tuning["integration_steps_params"]
            return (positions, positions.std(axis=0), tuning), None

        positions = sample_initial_positions(initial_key, chain_count, dimension)
        scale = jnp.ones(dimension)
        carry = positions, scale, (scale, jnp.zeros(()), jnp.zeros(()))
        positions, _, tuning = jax.lax.scan(run_stage, carry, jnp.stack(stage_keys))[0]
        return jax.vmap(lambda x: blackjax.hmc.init(x, log_density))(positions), tuning, 0

    def step(key, state):
        states, tuning, index = state
        scale, step_size, max_step_count = tuning
        # One jittered step count for all chains keeps the leapfrog loop's predicate a scalar.
        step_count = jnp.ceil(dynamic_hmc.halton_sequence(index, 12) * max_step_count).astype(int)
        kernel = blackjax.hmc(log_density, step_size, scale**2, step_count)
        states = jax.vmap(kernel.step)(jax.random.split(key, chain_count), states)[0]
        return (states, tuning, index + 1), states.position

    return warm_up, step


def build_laps(log_density, dimension, chain_count):
    """BlackJAX's late-adjusted parallel sampler, with the defaults of `blackjax.laps`.

    That function cannot be traced and compiles on every call, so its two phases are composed here.
    """
    is_large = dimension > 200
    coefficients = (
        integrators.omelyan_coefficients if is_large else integrators.mclachlan_coefficients
    )
    adjusted_kernel = adjusted_mclmc.build_kernel(
        integrators.generate_isokinetic_integrator(coefficients)
    )

    def run_adjusted(key, states, step_size, inverse_mass_matrix):
        def run_chain(key, state):
            return adjusted_kernel(
                key, state, log_density, step_size, (15,), inverse_mass_matrix, 1.25
            )

        return jax.vmap(run_chain)(jax.random.split(key, chain_count), states)

    def adapt(adaptation, tuning, key, states, info):
        statistics = jax.vmap(adaptation.summary_statistics_fn, (0, 0, None))(states, info, key)
        return adaptation.update(tuning, jax.tree.map(lambda x: x.mean(axis=0), statistics))

    def run_unadjusted_phase(key):
        initial_key, key = jax.random.split(key)
        mesh = jax.sharding.Mesh(jax.devices()[:1], "chains")
        states = laps_burn_in.initialize(
            initial_key,
            log_density,
            True,
            lambda key: sample_initial_positions(key, dimension),
            chain_count,
            mesh,
            1,
        )
        kernel = jax.vmap(laps_burn_in.build_kernel(log_density, dimension), (0, 0, None))
        adaptation = laps_burn_in.Adaptation(
            dimension, True, alpha=1.9, bias_type=3, save_num=LAPS_UNADJUSTED_STEP_COUNT // 5
        )

        def run_step(carry):
            index, _, states, tuning = carry
            step_key, statistics_key = jax.random.split(jax.random.fold_in(key, index))
            states, info = kernel(jax.random.split(step_key, chain_count), states, tuning)
            tuning, info = adapt(adaptation, tuning, statistics_key, states, info)
            is_running = adaptation.while_cond(info, index) & (index < LAPS_UNADJUSTED_STEP_COUNT)
            return index + 1, is_running, states, tuning

        carry = 0, True, states, adaptation.initial_state
        return jax.lax.while_loop(lambda carry: carry[1], run_step, carry)[2:]

    def warm_up(key):
        first_key, second_key = jax.random.split(key)
        states, tuning = run_unadjusted_phase(first_key)
        inverse_mass_matrix = tuning.inverse_mass_matrix
        tuning = tuning._replace(step_size=tuning.step_size / jnp.sqrt(inverse_mass_matrix.mean()))
        adaptation = laps.Adaptation(tuning, 0, acc_prob_target=0.9 if is_large else 0.7)

        def run_transition(carry, key):
            states, tuning = carry
            states, info = run_adjusted(key, states, tuning.step_size, inverse_mass_matrix)
            return (states, adapt(adaptation, tuning, key, states, info)[0]), None

        states = blackjax.mcmc.hmc.HMCState(
            states.position, states.logdensity, states.logdensity_grad
        )
        keys = jax.random.split(second_key, LAPS_ADJUSTED_TRANSITION_COUNT)
        states, tuning = jax.lax.scan(run_transition, (states, adaptation.initial_state), keys)[0]
        return states, tuning.step_size, inverse_mass_matrix

    def step(key, state):
        states = run_adjusted(key, *state)[0]
        return (states, *state[1:]), states.position

    return warm_up, step


def build_nuts(log_density, dimension, chain_count):
    """NumPyro's NUTS under `vmap`, which is what `chain_method="vectorized"` runs."""
    init_kernel, sample_kernel = hmc(lambda x: -log_density(x), algo="NUTS")

    def init_chain(key, position):
        # Every chain waits for the deepest tree, and early trees are deep, so warm-up limits them.
        return init_kernel(
            position,
            NUTS_WARMUP_LENGTH,
            dense_mass=dimension <= NUTS_MAX_DENSE_DIMENSION,
            trajectory_length=None,
            max_tree_depth=(6, 10),
            rng_key=key,
        )

    def warm_up(key):
        initial_key, key = jax.random.split(key)
        positions = sample_initial_positions(initial_key, chain_count, dimension)
        states = jax.vmap(init_chain)(jax.random.split(key, chain_count), positions)
        return jax.lax.fori_loop(0, NUTS_WARMUP_LENGTH, lambda _, x: step(key, x)[0], states)

    def step(_, states):
        states = jax.vmap(sample_kernel)(states)
        return states, states.z

    # `sample_kernel` reads settings that tracing `init_kernel` stores.
    jax.eval_shape(init_chain, jax.random.key(0), jnp.zeros(dimension))
    return warm_up, step


PEERS = {"ChEES": build_chees, "LAPS": build_laps, "NUTS": build_nuts}
