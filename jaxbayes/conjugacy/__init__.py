"""Proofs of conjugacy on the traced model, for Gibbs sampling and `conjugate`.

`graph` splits the joint density into terms. `forms` proves how a term's parameters depend on a
variable, and `axes` and `blocks` which of its elements are independent. Each family's module holds
the textbook's table of conjugate pairs, and adds up the conditional's parameters.
"""

from jaxbayes.conjugacy.base import Conditional, NotConjugateError
from jaxbayes.conjugacy.blocks import IndependentBlocks, find_independent_blocks
from jaxbayes.conjugacy.graph import FactorGraph, get_factor_graph
from jaxbayes.conjugacy.proof import prove_conjugacy

__all__ = [
    "Conditional",
    "FactorGraph",
    "IndependentBlocks",
    "NotConjugateError",
    "find_independent_blocks",
    "get_factor_graph",
    "prove_conjugacy",
]
