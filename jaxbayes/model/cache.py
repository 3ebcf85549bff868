"""The compilation cache: the most recently used programs, by the key of their trace."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from jaxbayes.model.analysis import ModelAnalysis
from jaxbayes.model.program import Program

MAX_PROGRAM_COUNT = 32
"""A program that has been sampled holds about 15 MB, so a full cache takes about 0.5 GB."""
MAX_PROGRAM_SIZE = 256
"""The compiled functions and analyses in one program. Every method together needs under 100."""
MAX_ANALYSES_PER_ENTRY = 4
"""Those of a single entry, such as its sufficient statistics, are allowed in addition."""

_analyses = OrderedDict[Hashable, ModelAnalysis]()
_lock = threading.Lock()


def get_or_analyze(key: Hashable, analyze: Callable[[], ModelAnalysis]) -> ModelAnalysis:
    """The analysis and the program of a trace. One that is evicted lives on in its results."""
    with _lock:
        analysis = _analyses.pop(key, None)
    if analysis is None or _is_full(analysis.program):
        analysis = analyze()
    with _lock:
        _analyses[analysis.key] = analysis
        while len(_analyses) > MAX_PROGRAM_COUNT:
            _analyses.popitem(last=False)
    return analysis


def is_cached(analysis: ModelAnalysis) -> bool:
    """Whether a new trace of the same model would find this analysis."""
    return _analyses.get(analysis.key) is analysis and not _is_full(analysis.program)


def _is_full(program: Program) -> bool:
    entry_count = len(program.model.needs)
    return program.cache_size > MAX_PROGRAM_SIZE + MAX_ANALYSES_PER_ENTRY * entry_count
