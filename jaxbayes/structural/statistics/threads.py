"""The BLAS thread count of a fit."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jaxbayes.blas import limit_blas_threads


def limit_threads_for_size(variables: int) -> AbstractContextManager[Any]:
    """Limit BLAS to one thread for mid-sized matrices, where more only contend for the cores."""
    return limit_blas_threads() if 16 < variables < 200 else nullcontext()
