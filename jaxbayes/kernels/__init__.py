"""Markov kernels, each written for one chain and usable under `jit` and `vmap`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
