"""PyTensor graphs as JAX functions."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import graph_inputs

from jaxbayes.arrays import Shape
from jaxbayes.errors import InputError

_is_x64 = jax.config.jax_enable_x64
from pytensor.link.jax.dispatch import jax_funcify  # noqa: E402

jax.config.update("jax_enable_x64", _is_x64)  # That import sets it from PyTensor's `floatX`.

type Inputs = Mapping[str, Any]
"""The value of each input of a graph, by the name of its variable."""


def create_input(name: str, shape: Shape, dtype: Any) -> Variable:
    return pt.tensor(name, shape=shape, dtype=str(dtype))


def convert_graph(subject: str, outputs: Sequence[Variable]) -> Callable[[Inputs], list[Any]]:
    """A JAX function. A failed check of a parameter gives a log density of −inf, as in PyMC."""
    if not outputs:
        return lambda inputs: []
    graph = FunctionGraph(_find_inputs(outputs), list(outputs), clone=True)
    get_mode("JAX").including("local_check_parameter_to_ninf_switch").optimizer.rewrite(graph)
    if any(isinstance(x, SharedVariable) for x in graph_inputs(graph.outputs)):
        raise InputError(
            f"{subject} draws random numbers that are not variables of the model, as pm.Minibatch "
            f"does, so it has no fixed value."
        )
    try:
        with jax.core.eval_context(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping .* as JAX tracing would remove it")
            function = jax_funcify(graph)
    except NotImplementedError as error:
        raise InputError(f"{subject} has an operation with no JAX form. {error}") from None

    def evaluate(inputs: Inputs) -> list[Any]:
        values = (
            _cast(inputs[x.name], x.type.dtype) if x.name in inputs else None for x in graph.inputs
        )
        return list(function(*values))

    return evaluate


def _find_inputs(outputs: Sequence[Variable]) -> list[Variable]:
    return [x for x in graph_inputs(outputs) if not isinstance(x, Constant)]


def _cast(value: Any, dtype: str) -> jax.Array:
    """Integers keep their width, so that a data index stays the operand of its gather."""
    value = jnp.asarray(value)
    is_same_kind = np.dtype(dtype).kind == value.dtype.kind
    return value if is_same_kind else value.astype(jax.dtypes.canonicalize_dtype(dtype))


class HostSampler:
    """Draws a random variable with PyMC's own NumPy code, which exists for more families."""

    def __init__(self, variable: Variable) -> None:
        self.variable, self.lock = variable, threading.Lock()
        self.inputs = [x for x in _find_inputs([variable]) if not isinstance(x, SharedVariable)]

    @cached_property
    def function(self) -> Any:
        mode = Mode(linker="py", optimizer="fast_compile")
        return compile_graph(self.inputs, self.variable, mode=mode, on_unused_input="ignore")

    @cached_property
    def is_implemented(self) -> bool:
        try:
            self.draw(0, [np.ones(x.type.shape, x.type.dtype) for x in self.inputs])
        except NotImplementedError:
            return False
        except (ValueError, IndexError, AssertionError):  # Ones need not be valid parameters.
            pass
        return True

    def sample(self, key: jax.Array, inputs: Inputs, result: jax.ShapeDtypeStruct) -> jax.Array:
        values = [jax.lax.stop_gradient(jnp.asarray(inputs[x.name])) for x in self.inputs]
        seed = jax.random.bits(key, (2,), np.uint32)
        callback = _Draw(self, result.shape, np.dtype(result.dtype))
        return jax.pure_callback(callback, result, seed, *values, vmap_method="sequential")

    def draw(self, seed: Any, values: Sequence[Any]) -> np.ndarray:
        arrays = [np.asarray(x, y.type.dtype) for x, y in zip(values, self.inputs, strict=True)]
        with self.lock, np.errstate(all="ignore"):
            reseed_rngs(find_rng_nodes([self.variable]), seed)
            return self.function(*arrays)


@dataclass(frozen=True)
class _Draw:
    """A callback that equals any other for the same variable, so that traces share programs."""

    sampler: HostSampler
    shape: Shape
    dtype: np.dtype

    def __call__(self, seed: Any, *values: Any) -> np.ndarray:
        try:
            draw = self.sampler.draw(np.asarray(seed).tolist(), values)
        except (ValueError, np.linalg.LinAlgError):
            if self.dtype.kind != "f":
                raise
            draw = np.array(np.nan)  # As the families here do for invalid parameters.
        return np.broadcast_to(draw, self.shape).astype(self.dtype)
