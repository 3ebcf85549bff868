"""Local and global optimization, and the diagnosis of objectives that have no maximum.

| for | call |
| --- | --- |
| a model | `maximize(Objective(target, kind))` |
| derivatives written in NumPy | `maximize_with_restarts(FlatObjective(...), start)` |
| use under `jit` and `vmap` | `run_newton`, `run_lbfgs` |
"""

from jaxbayes.optimize.coordinates import get_free_labels
from jaxbayes.optimize.driver import maximize
from jaxbayes.optimize.flat_objective import FlatObjective
from jaxbayes.optimize.lbfgs import run_lbfgs
from jaxbayes.optimize.newton import NewtonResult, run_newton
from jaxbayes.optimize.objective import Objective
from jaxbayes.optimize.restarts import maximize_with_restarts
from jaxbayes.optimize.result import OptimizationResult, Status

__all__ = [
    "FlatObjective",
    "NewtonResult",
    "Objective",
    "OptimizationResult",
    "Status",
    "get_free_labels",
    "maximize",
    "maximize_with_restarts",
    "run_lbfgs",
    "run_newton",
]
