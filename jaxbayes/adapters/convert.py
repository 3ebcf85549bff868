"""The public calls. Each imports its library only when it is called."""

from collections.abc import Callable
from typing import Any

from jaxbayes.adapters.converted import ConvertedModel, Source
from jaxbayes.errors import InputError


def convert_numpyro_model(function: Callable[..., Any]) -> ConvertedModel:
    """A NumPyro model as a `Model`. The data of each call are its keyword arguments.

    Sample sites become parameters and observations, deterministic sites derived values, and plates
    dims. `param` sites and subsampling are refused.

    Example:
        ```python
        draws = jb.sample(jb.convert_numpyro_model(regression), {"x": x, "y": y}, seed=0)
        ```
    """
    from jaxbayes.adapters.numpyro_model import NumPyroAdapter

    if not callable(function):
        raise InputError(f"Expected a NumPyro model function, not {type(function).__name__}.")
    return ConvertedModel(Source(NumPyroAdapter(function)))


def convert_pymc_model(model: Any) -> ConvertedModel:
    """A `pymc.Model` as a `Model`. The data of a call replace its `pm.Data` by name.

    Variables keep their names, dims and coords. Minibatches and operations that PyTensor cannot
    convert to JAX are refused.

    Example:
        ```python
        draws = jb.sample(jb.convert_pymc_model(model), {}, seed=0)
        ```
    """
    from jaxbayes.adapters.pymc_model import PyMCAdapter

    return ConvertedModel(Source(PyMCAdapter(model)))
