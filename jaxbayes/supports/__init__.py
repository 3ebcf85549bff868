"""The sets in which values lie, each with a smooth map from unconstrained coordinates.

| support | values |
| --- | --- |
| `real`, `positive`, `nonnegative`, `unit_interval`, `interval(low, high)` | real numbers |
| `circle` | angles |
| `boolean`, `nonnegative_integer`, `integer_interval(low, high)` | whole numbers |
| `real_vector`, `simplex`, `ordered`, `positive_ordered`, `zero_sum` | vectors |
| `positive_definite`, `correlation`, `correlation_cholesky`, `cholesky_factor` | matrices |
"""

import math

from jaxbayes.supports.base import Support
from jaxbayes.supports.matrices import (
    CholeskyFactor,
    Correlation,
    CorrelationCholesky,
    PositiveDefinite,
)
from jaxbayes.supports.scalars import (
    Bounded,
    Circle,
    IntegerInterval,
    Interval,
    ZeroAtomInterval,
    above,
    build_static_hull,
    integer_interval,
    interval,
    stack_bounds,
)
from jaxbayes.supports.subspaces import ZeroSum
from jaxbayes.supports.vectors import Counts, Elementwise, OrderedVector, Simplex

real = interval()
extended_real = Interval(None, None, admits_infinity=True)
positive = Interval(0.0, None, is_open=True)
nonnegative = interval(0.0)
unit_interval = interval(0.0, 1.0)
circle = Circle(-math.pi, math.pi)
boolean = integer_interval(0, 1)
integer = integer_interval()
nonnegative_integer = integer_interval(0)
real_vector = Elementwise(real)
zero_sum = ZeroSum()
simplex = Simplex()
ordered = OrderedVector(real)
positive_ordered = OrderedVector(positive)
positive_definite = PositiveDefinite()
cholesky_factor = CholeskyFactor()
correlation = Correlation()
correlation_cholesky = CorrelationCholesky()

__all__ = [
    "Bounded",
    "CholeskyFactor",
    "Circle",
    "Correlation",
    "CorrelationCholesky",
    "Counts",
    "Elementwise",
    "IntegerInterval",
    "Interval",
    "OrderedVector",
    "PositiveDefinite",
    "Simplex",
    "Support",
    "ZeroAtomInterval",
    "ZeroSum",
    "above",
    "boolean",
    "build_static_hull",
    "cholesky_factor",
    "circle",
    "correlation",
    "correlation_cholesky",
    "extended_real",
    "integer",
    "integer_interval",
    "interval",
    "nonnegative",
    "nonnegative_integer",
    "ordered",
    "positive",
    "positive_definite",
    "positive_ordered",
    "real",
    "real_vector",
    "simplex",
    "stack_bounds",
    "unit_interval",
    "zero_sum",
]
