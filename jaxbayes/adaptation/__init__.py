"""Warm-up adapters: frozen configurations with pure `init_state` and `update_state` methods.

Window adapters run in NumPy on concrete arrays, and work under `jit` and `vmap`. Their inputs have
the leading axes (chain, draw).
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
