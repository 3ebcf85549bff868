"""Factor analysis, structural equation models and simultaneous equations.

All three are one linear model, held in a `Table` of parameters with the latent variables
integrated out. `fit` uses derivatives in closed form, so it compiles nothing; `model` and `sample`
put priors on the same implied moments.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
