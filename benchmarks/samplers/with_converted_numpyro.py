"""jaxbayes on the models that NumPyro's own sampler is timed on."""

import jaxbayes as jb
from benchmarks.samplers import numpyro_models, numpyro_wide
from benchmarks.samplers.with_jaxbayes import prepare_model


def prepare(name, data, size):
    function = (numpyro_models.MODELS | numpyro_wide.MODELS)[name]
    return prepare_model(jb.convert_numpyro_model(function), data, size)
