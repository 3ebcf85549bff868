"""Each family that is converted has the log density of the library's own."""

import jax
import numpy as np
import pymc as pm
import pytest
from numpyro import distributions as nd

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.adapters import pymc_families
from jaxbayes.distributions import numpyro_adapter

A, B, P = np.array([0.7, 1.3, 2.9]), np.array([2.1, 0.4, 1.6]), np.array([0.2, 0.5, 0.3])
COV = np.diag(A) + 0.3
NUMPYRO_FAMILIES = {
    "BernoulliLogits": (A,),
    "BernoulliProbs": (P,),
    "Beta": (A, B),
    "BetaBinomial": (A, B, 7),
    "BinomialLogits": (A, 7),
    "BinomialProbs": (P, 7),
    "CategoricalLogits": (COV,),
    "CategoricalProbs": (P,),
    "Cauchy": (A, B),
    "Chi2": (A,),
    "Dirichlet": (A,),
    "DiscreteUniform": (2, 7),
    "ExpandedDistribution": (nd.Normal(A, B), (2, 3)),
    "Exponential": (A,),
    "Gamma": (A, B),
    "GammaPoisson": (A, B),
    "GeometricProbs": (P,),
    "HalfCauchy": (A,),
    "HalfNormal": (A,),
    "InverseGamma": (A, B),
    "LKJCholesky": (4, 1.7),
    "Laplace": (A, B),
    "LeftTruncatedDistribution": (nd.Normal(A, B), 1.0),
    "LogNormal": (A, B),
    "Logistic": (A, B),
    "MixtureSameFamily": (nd.Categorical(P), nd.Normal(A, B)),
    "MultinomialProbs": (P, 7),
    "MultivariateNormal": (B, COV),
    "NegativeBinomial2": (A, B),
    "Normal": (A, B),
    "OrderedLogistic": (B, A),
    "Poisson": (A,),
    "RightTruncatedDistribution": (nd.Cauchy(A, B), 1.0),
    "StudentT": (3.5, A, B),
    "TwoSidedTruncatedDistribution": (nd.Logistic(A, B), 0.5, 2.0),
    "Uniform": (-A, B),
    "VonMises": (A, B),
    "Weibull": (A, B),
}
PYMC_FAMILIES = {
    "Bernoulli": {"logit_p": A},
    "Beta": {"alpha": A, "beta": B},
    "BetaBinomial": {"n": 7, "alpha": A, "beta": B},
    "Binomial": {"n": 7, "p": P},
    "Categorical": {"logit_p": COV},
    "Cauchy": {"alpha": A, "beta": B},
    "Dirichlet": {"a": A},
    "DiscreteUniform": {"lower": 2, "upper": 7},
    "Exponential": {"lam": A},
    "Gamma": {"alpha": A, "beta": B},
    "HalfCauchy": {"beta": A},
    "HalfNormal": {"tau": A},
    "HalfStudentT": {"nu": 3.5, "sigma": A},
    "InverseGamma": {"alpha": A, "beta": B},
    "Laplace": {"mu": A, "b": B},
    "LogNormal": {"mu": A, "sigma": B},
    "Logistic": {"mu": A, "s": B},
    "Multinomial": {"n": 7, "p": P},
    "MvNormal": {"mu": B, "tau": COV},
    "NegativeBinomial": {"mu": A, "alpha": B},
    "Normal": {"mu": A, "sigma": B},
    "Poisson": {"mu": A},
    "StudentT": {"nu": 3.5, "mu": A, "lam": B},
    "TruncatedNormal": {"mu": A, "sigma": B, "upper": 1.0},
    "Uniform": {"lower": -A, "upper": B},
    "VonMises": {"mu": A, "kappa": B},
    "Weibull": {"alpha": A, "beta": B},
}


def test_numpyro_families_have_equal_log_densities():
    assert NUMPYRO_FAMILIES.keys() == numpyro_adapter.FAMILIES.keys()
    theirs = {name: getattr(nd, name)(*x) for name, x in NUMPYRO_FAMILIES.items()}
    ours = {name: numpyro_adapter.convert_distribution(x, False) for name, x in theirs.items()}
    assert not any(isinstance(x, dist.Custom) for x in ours.values())
    rng, values = np.random.default_rng(0), {}
    for name, x in ours.items():
        support, shape = x.support, x.batch_shape + x.event_shape
        if support.is_discrete:
            point = np.array([1, 4, 2]) if x.event_shape else support.interior_point()
            values[name] = np.broadcast_to(point, shape).astype(int)
        else:
            values[name] = support.constrain(rng.normal(size=support.free_shape(shape)))[0]

    @jax.jit
    def evaluate(values):
        return {k: (ours[k].log_prob(x), theirs[k].log_prob(x)) for k, x in values.items()}

    for name, (actual, expected) in evaluate(values).items():
        np.testing.assert_allclose(actual, expected, rtol=1e-7, err_msg=name)


def test_pymc_families_have_equal_log_densities():
    with pm.Model() as model:
        pm.Flat("flat"), pm.HalfFlat("half_flat")
        for name, parameters in PYMC_FAMILIES.items():
            family = getattr(pm, name)
            observed = pm.draw(family.dist(**parameters), random_seed=0, mode="FAST_COMPILE")
            family(name, **parameters, observed=observed)
    assert {type(x.owner.op).__name__ for x in model.basic_RVs} == pymc_families.FAMILIES.keys()
    density = jb.build_log_density(jb.convert_pymc_model(model), {})

    @jax.jit
    def evaluate(arguments):
        trace = density.program.trace_constrained({"flat": 0.0, "half_flat": 1.0}, arguments)
        assert not any(isinstance(x, dist.Custom) for x in trace.distributions.values())
        return trace.compute_pointwise_log_likelihood()

    actual = evaluate(density.arguments)
    terms = model.logp(model.observed_RVs, sum=False)
    expected = model.compile_fn(terms, inputs=[], mode="FAST_COMPILE")({})
    for variable, term in zip(model.observed_RVs, expected, strict=True):
        np.testing.assert_allclose(actual[variable.name], term, rtol=1e-6, err_msg=variable.name)


@pytest.mark.parametrize("prior", [nd.Normal(0, 1), nd.GaussianRandomWalk(1.0, 1)])
def test_numpyro_distribution_is_an_entry(prior):
    model = jb.Model({"mu": prior}, {"y": lambda mu: nd.Normal(mu, 1)})
    result = jb.laplace(model, {"y": [2.0]})
    assert result.log_evidence == pytest.approx(-0.5 * np.log(4 * np.pi) - 1)
