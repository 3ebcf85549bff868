"""Gaussian sites: a normal approximation to the likelihood of each state of a series."""

import numpy as np

from jaxbayes.arrays import Numbers, get_namespace


def estimate_sites(values: Numbers, gradients: Numbers) -> Numbers:
    """The precision and the shift of each site, stacked, from rows of shape (draw, state).

    A site has the gradient shift − precision · value, which is fitted by least squares. By Stein's
    lemma, the precision is then the mean curvature of the log likelihood under a normal posterior.
    """
    xp, mean = get_namespace(values, gradients), values.mean(0)
    deviations = values - mean
    covariance, variance = (xp.einsum("nd,nd->d", deviations, x) for x in (gradients, deviations))
    precision = xp.maximum(-covariance, 0) / xp.where(variance > 0, variance, np.inf)
    return xp.stack([precision, gradients.mean(0) + precision * mean])
