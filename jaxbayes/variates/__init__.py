"""Exact random draws, as pure functions that work under `jit` and `vmap`.

| for | use |
| --- | --- |
| any density on an interval | `invert(log_prob, support)`, then `.sample` or `.quantile` |
| a table of probabilities | `Alias.of(weights).sample` |
| many draws from a log-concave density | `fit_envelope(log_prob, support).sample` |
| one draw from a log-concave density | `adaptive_draw` |
| a density under a known envelope | `rejection_draw` |

Nothing here raises on a bad density: it reports a `Status` and gives NaN. The modules `standard`
and `counts` hold the generators behind `jaxbayes.distributions`.
"""

from jaxbayes.variates.adaptive import Envelope, adaptive_draw, fit_envelope
from jaxbayes.variates.common import Status
from jaxbayes.variates.counts import Alias
from jaxbayes.variates.inversion import Inverse, invert
from jaxbayes.variates.rejection import rejection_draw

__all__ = [
    "Alias",
    "Envelope",
    "Inverse",
    "Status",
    "adaptive_draw",
    "fit_envelope",
    "invert",
    "rejection_draw",
]
