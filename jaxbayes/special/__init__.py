"""Special functions that keep their digits, and those of their derivatives, in the tails."""

# ruff: noqa: F401
from jaxbayes.special.derivatives import forward_mode, overwrite, with_slopes
from jaxbayes.special.elementary import (
    divide,
    from_smaller_tail,
    half_square,
    log,
    log0,
    log1m,
    log1mexp,
    log1mexp_of_log,
    log1p_square,
    log1pmx,
    log_add_exp,
    log_chances,
    log_softmax,
    log_sum_exp,
    log_sum_exp_of_each,
    logistic,
    logistic_rest,
    sinh,
    softplus,
    standardise,
    times_log,
    where,
)
from jaxbayes.special.gamma import (
    HALF_LOG_2PI,
    digamma,
    digamma_gap,
    log_gamma,
    log_multichoose,
    log_rising,
    log_rising_excess,
)
from jaxbayes.special.incomplete import Tails, at_ends, beta_log_tails, gamma_log_tails
from jaxbayes.special.linalg import (
    apply,
    cholesky,
    diagonal,
    inverse_from_factor,
    invert_lower,
    log_det_factor,
    outer_square,
    solve_lower,
    solve_lower_matrix,
)
from jaxbayes.special.normal import normal_log_tail, normal_tail_quantile
from jaxbayes.special.roots import first_integer, newton_in_bracket
from jaxbayes.special.saddle import (
    large_count,
    log_beta_density,
    log_binomial,
    log_poisson,
    near_beta_mode,
    near_gamma_mode,
    restored,
)
from jaxbayes.special.tables import count_below, pick
