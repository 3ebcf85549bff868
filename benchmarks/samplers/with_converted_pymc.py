"""jaxbayes on the models that nutpie is timed on."""

import jaxbayes as jb
from benchmarks.samplers.pymc_models import build_model
from benchmarks.samplers.with_jaxbayes import prepare_model


def prepare(name, data, size):
    return prepare_model(jb.convert_pymc_model(build_model(name, data)), {}, size)
