"""jaxbayes with its default settings, on a prebuilt log density."""

import hashlib

import numpy as np

import jaxbayes as jb
from benchmarks import posteriors, wide
from benchmarks.samplers import Mode


def build_sample_arguments(model, data):
    """The positional arguments of `jb.sample`. Version 0.2.0 has no public log density."""
    if hasattr(jb, "build_log_density"):
        return (jb.build_log_density(model, data),)
    return model, data


def compute_digest(draws):
    """A short hash of every recorded value."""
    digest = hashlib.sha256()
    for name in sorted(draws):
        digest.update(np.ascontiguousarray(draws[name]))
    return digest.hexdigest()[:8]


def prepare(name, data, size):
    return prepare_model((posteriors.MODELS | wide.MODELS)[name], data, size)


def prepare_model(model, data, size):
    arguments = build_sample_arguments(model, data)

    def sample(seed):
        return jb.sample(*arguments, seed=seed, **size._asdict())

    def read(draws):
        return draws, int(np.sum(draws.stats.get("diverging", 0)))

    return {"jaxbayes": Mode(sample, read, lambda: sample(0))}
