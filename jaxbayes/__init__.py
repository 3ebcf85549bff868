"""Likelihood and Bayesian inference on JAX.

Importing the package turns on JAX's 64-bit mode, unless `JAX_ENABLE_X64` is set in the environment.
"""

import os

import jax
import lazy_loader

from jaxbayes import forking

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)
forking.register_fork_handlers()

# The public names are listed in __init__.pyi and load on first use, which keeps start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
