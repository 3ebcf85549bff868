"""The joint uncertainty of the effects and the other parameters (Kass and Steffey 1989)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.arrays import get_real_dtype
from jaxbayes.marginal.density import MarginalDensity
from jaxbayes.marginal.effects import constrain_effects
from jaxbayes.marginal.entries import MarginalEntries
from jaxbayes.marginal.laplace import expand_integrand
from jaxbayes.marginal.rules import ContinuousRule
from jaxbayes.memory import require_memory
from jaxbayes.model import DensityArguments, Values
from jaxbayes.model.packing import pack, split_vector

BATCH_SIZE = 16
"""The directional derivatives that are held at once, each as large as the data."""
ROOT_COPY_COUNT = 4
"""The noise, its solve, its image and the result are each as large as the root."""


def compute_joint_root(target: MarginalDensity, values: Values, root: np.ndarray) -> np.ndarray:
    """A covariance root of the other parameters followed by the continuous effects, flattened.

    The modes move with the other parameters, and have their conditional covariance in addition.

    Args:
        target: The marginal density, whose effects are continuous.
        values: The constrained values of its parameters.
        root: R, with R Rᵀ the covariance of those values.
    """
    size = target.integrand.size
    require_memory(
        ROOT_COPY_COUNT * (size + len(root)) ** 2 * get_real_dtype().itemsize,
        f"the joint covariance of {size:,} effects",
        "Use jb.sample and draws.predict.",
    )
    shapes = target.program.parameter_shapes
    function = partial(_compute_effect_rows, target.entries, shapes)
    compiled = target.program.get_or_build(compute_joint_root, lambda: jit_function(function))
    flat = np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in shapes)])
    rows = np.asarray(compiled(flat, target.arguments, root))
    return np.concatenate([np.pad(root, ((0, 0), (0, size))), rows])


def _compute_effect_rows(
    entries: MarginalEntries, shapes: Values, flat: Array, arguments: DensityArguments, root: Array
) -> Array:
    integrand = entries.integrand

    def compute_modes(flat: Array, noise: Array) -> Array:
        values = split_vector(flat, {name: x.shape for name, x in shapes.items()})
        rule, context = entries.bind_context(values, arguments)
        assert isinstance(rule, ContinuousRule)
        expansion = expand_integrand(integrand, rule.structure, context)
        shift = expansion.solution.factor.scale_noise(rule.structure, noise[:, None])[:, 0]
        return pack(constrain_effects(integrand, values, arguments, expansion.mode + shift))

    size, column_count = integrand.size, root.shape[1]
    derivative = jax.linearize(compute_modes, flat, jnp.zeros(size))[1]
    directions = (
        jnp.pad(root, ((0, 0), (0, size))),
        jnp.eye(size, column_count + size, column_count),
    )
    return jax.lax.map(lambda x: derivative(*x), [x.T for x in directions], batch_size=BATCH_SIZE).T
