"""Distributions that are right in the tails, and work under `jit`, `vmap` and `grad`."""

from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.bounded import Beta, Uniform
from jaxbayes.distributions.categorical import Categorical, OrderedLogistic
from jaxbayes.distributions.censored import Censored
from jaxbayes.distributions.circular import VonMises
from jaxbayes.distributions.custom import Custom, Flat
from jaxbayes.distributions.discrete import DiscreteUniform, NegativeBinomial, Poisson
from jaxbayes.distributions.gamma import ChiSquared, Gamma, InverseGamma
from jaxbayes.distributions.hidden_markov import HiddenMarkov
from jaxbayes.distributions.markov import Markov
from jaxbayes.distributions.matrices import LKJ, InverseWishart, LKJCholesky, Wishart
from jaxbayes.distributions.mixture import Mixture
from jaxbayes.distributions.multivariate import MultivariateNormal, MultivariateStudentT
from jaxbayes.distributions.positive import (
    Exponential,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    LogNormal,
    Weibull,
)
from jaxbayes.distributions.real import Cauchy, Laplace, Logistic, Normal, StudentT
from jaxbayes.distributions.simplex import Dirichlet, Multinomial
from jaxbayes.distributions.skew_normal import SkewNormal
from jaxbayes.distributions.trials import Bernoulli, BetaBinomial, Binomial, Geometric
from jaxbayes.distributions.truncated import Truncated
from jaxbayes.distributions.wrappers import Masked, Ordered, Weighted
from jaxbayes.distributions.zero_sum import ICAR, ZeroSumNormal
from jaxbayes.distributions.zeros import Hurdle, ZeroInflated

__all__ = [
    "ICAR",
    "LKJ",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "ChiSquared",
    "Custom",
    "Dirichlet",
    "DiscreteUniform",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "Geometric",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "HiddenMarkov",
    "Hurdle",
    "InverseGamma",
    "InverseWishart",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "Logistic",
    "Markov",
    "Masked",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "Ordered",
    "OrderedLogistic",
    "Poisson",
    "SkewNormal",
    "StudentT",
    "Truncated",
    "Uniform",
    "VonMises",
    "Weibull",
    "Weighted",
    "Wishart",
    "ZeroInflated",
    "ZeroSumNormal",
]
