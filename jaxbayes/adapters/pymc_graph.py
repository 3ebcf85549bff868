"""The graph of a PyMC model for data of some shapes, as JAX functions of named inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.basic import conditional_logp
from pymc.logprob.transforms import CircularTransform
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.adapters import pymc_families
from jaxbayes.adapters.pytensor_functions import HostSampler, Inputs, convert_graph, create_input
from jaxbayes.adapters.sites import Site
from jaxbayes.arrays import Shape
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError
from jaxbayes.supports import Support
from jaxbayes.supports.mapped import MappedSupport

VALUE = "(value)"
"""The name of the input of a transform."""

type BuildDistribution = Callable[[Inputs, Sequence[Any]], Distribution]
"""From the inputs of the model, and the values of the graphs that the builder asked for."""


class PyMCGraph:
    """Every site of a model as a function of its data and its constrained parameters.

    Args:
        model: The model.
        replacements: An input or a constant for each of its shared variables.
        observed: The value of each observation, in terms of those.
    """

    def __init__(
        self,
        model: pm.Model,
        replacements: Mapping[Variable, Variable],
        observed: Mapping[Variable, Variable],
    ) -> None:
        self.model, self.replacements = model, dict(replacements)
        self.types: dict[str, jax.ShapeDtypeStruct] = {}
        self.builders: dict[str, BuildDistribution] = {}
        self.outputs: dict[str, list[Variable]] = {}
        self.observed = {x.name: self._substitute([y])[0] for x, y in observed.items()}
        variables = [x for x in model.named_vars.values() if x in model.basic_RVs]
        for variable in variables:
            self._add_input(variable)
        for variable in variables:
            self._add_distribution(variable)
        for variable in [*model.deterministics, *model.potentials]:
            self.outputs[variable.name] = self._substitute([variable])
        self.evaluate_outputs = self._convert_outputs()
        self.evaluate_observed = {
            name: convert_graph(f"The observation {name!r}", [value])
            for name, value in self.observed.items()
        }

    def evaluate_sites(self, inputs: Inputs) -> dict[str, Site]:
        observed = {name: function(inputs)[0] for name, function in self.evaluate_observed.items()}
        inputs = {**inputs, **{get_input_name(name): x for name, x in observed.items()}}
        flat = iter(self.evaluate_outputs(inputs))
        values = {name: [next(flat) for _ in graphs] for name, graphs in self.outputs.items()}
        sites = {}
        for name, variable in self.model.named_vars.items():
            dims = tuple(self.model.named_vars_to_dims.get(name, ()))
            if name in self.builders:
                distribution, shape = (
                    self.builders[name](inputs, values[name]),
                    self.types[name].shape,
                )
                distribution = distribution.expand(
                    shape[: len(shape) - len(distribution.event_shape)]
                )
                value = observed.get(name)
                sites[name] = Site(
                    "prior" if value is None else "likelihood", distribution, value, dims
                )
            elif variable in self.model.potentials:
                sites[name] = Site.from_factor(values[name][0])
            elif name in values:
                sites[name] = Site("derived", jnp.asarray(values[name][0]), dims=dims)
        return sites

    def _substitute(self, graphs: Sequence[Variable], keep: Sequence[Variable] = ()) -> list[Any]:
        """The graphs in terms of the inputs. The variables in `keep` stay random."""
        graphs = list(map(pt.as_tensor_variable, graphs))
        replacements = {k: x for k, x in self.replacements.items() if k not in keep}
        used = set(ancestors(graphs, blockers=replacements))
        replacements = {k: x for k, x in replacements.items() if k in used}
        others = [x for x in graphs if x not in replacements]
        results = iter(graph_replace(others, replacements, strict=False) if others else ())
        return [replacements[x] if x in replacements else next(results) for x in graphs]

    def _add_input(self, variable: Variable) -> None:
        if type(variable.owner.op).__name__ == "MinibatchRandomVariable":
            raise InputError(
                f"{variable.name!r} has a total_size, which is for minibatches. Remove it, and "
                f"observe all the rows."
            )
        shape = self._infer_shape(self.observed.get(variable.name, variable))
        dtype = int if np.dtype(variable.dtype).kind in "biu" else float
        self.types[variable.name] = jax.ShapeDtypeStruct(
            shape, jax.dtypes.canonicalize_dtype(dtype)
        )
        self.replacements[variable] = create_input(
            get_input_name(variable.name), shape, variable.dtype
        )

    def _infer_shape(self, variable: Variable) -> Shape:
        if None not in variable.type.shape:
            return variable.type.shape
        # The shapes of random variables are inferred before their parents are cut off.
        (shape,) = constant_fold([variable.shape], raise_not_constant=False)
        return tuple(map(int, constant_fold(self._substitute([shape]))[0]))

    def _add_distribution(self, variable: Variable) -> None:
        transform = self.model.rvs_to_transforms.get(variable)
        if family := pymc_families.find_family(variable, transform):
            names, build = list(family.parameters), family.build
            self.outputs[variable.name] = self._substitute(list(family.parameters.values()))
            self.builders[variable.name] = lambda _, values: build(
                **dict(zip(names, values, strict=True))
            )
        else:
            self._add_custom_distribution(variable, transform)

    def _add_custom_distribution(self, variable: Variable, transform: Any) -> None:
        name, value_type = variable.name, self.types[variable.name]
        subject, input_name = f"The variable {name!r}", get_input_name(name)
        # An observation with missing values and those values are outputs of one operation.
        siblings = [x for x in variable.owner.outputs if x in self.model.basic_RVs]
        random = self._substitute(self._resize(siblings), keep=siblings)
        values = [self.replacements[x] for x in siblings]
        try:
            terms = conditional_logp(dict(zip(random, values, strict=True)), warn_rvs=False)
        except (NotImplementedError, RuntimeError) as error:
            raise InputError(f"{subject} has no log density. {error}") from None
        term = terms[self.replacements[variable]]
        compute_term = convert_graph(subject, [term])
        sampler = HostSampler(random[0])
        is_restricted = transform is not None and not _is_default(variable, transform)
        can_sample = len(siblings) == 1 and not is_restricted and sampler.is_implemented
        is_normalized = can_sample and _is_library_family(variable)
        build_support = self._convert_support(variable, transform)

        def build(inputs: Inputs, outputs: Sequence[Any]) -> Distribution:
            support = build_support(inputs, outputs)
            term_shape = jax.eval_shape(lambda: compute_term(inputs)[0]).shape
            batch_ndim = len(term_shape) if term_shape == value_type.shape[: len(term_shape)] else 0
            batch_ndim = min(batch_ndim, value_type.ndim - support.event_ndim)
            batch_ndim = 0 if isinstance(support, MappedSupport) else batch_ndim

            def compute_log_prob(x: jax.Array) -> jax.Array:
                # `Custom` also calls this with one event, but the graph has a static shape.
                value = jnp.broadcast_to(x, value_type.shape)
                (log_prob,) = compute_term({**inputs, input_name: value})
                return jnp.sum(log_prob, tuple(range(batch_ndim, len(term_shape))))

            def sample(key: jax.Array) -> jax.Array:
                return sampler.sample(key, inputs, value_type)

            event_shape = value_type.shape[batch_ndim:]
            result = dist.Custom(
                compute_log_prob, support, event_shape, sample if can_sample else None
            )
            return result.replace(is_normalized=is_normalized)

        self.builders[name] = build

    def _resize(self, variables: list[Variable]) -> list[Variable]:
        """An observation keeps the size of its first data, unless that is changed here."""
        variable, shape = variables[0], self.types[variables[0].name].shape
        if len(variables) > 1 or variable.name not in self.observed:
            return variables
        if shape == tuple(self.model.rvs_to_values[variable].shape.eval(mode="FAST_COMPILE")):
            return variables
        return [change_dist_size(variable, shape[: len(shape) - variable.owner.op.ndim_supp])]

    def _convert_support(
        self, variable: Variable, transform: Any
    ) -> Callable[[Inputs, Sequence[Any]], Support]:
        name, shape = variable.name, self.types[variable.name].shape
        self.outputs[name] = []
        if bounds := pymc_families.get_bounds(variable, transform):
            ends = [
                default if x is None else x
                for x, default in zip(bounds, (-np.inf, np.inf), strict=True)
            ]
            self.outputs[name] = self._substitute(ends)
            return lambda _, values: supports.interval(*values)
        known = pymc_families.TRANSFORM_SUPPORTS | {
            type(None): supports.integer if self.types[name].dtype.kind == "i" else supports.real,
            CircularTransform: supports.interval(-math.pi, math.pi),
        }
        if type(transform) in known:
            return lambda *_: known[type(transform)]
        subject, parameters = f"The transform of {name!r}", variable.owner.inputs
        free = transform.forward(create_input(VALUE, shape, variable.dtype), *parameters)
        (free,) = self._substitute([free])
        u = create_input(VALUE, self._infer_shape(free), variable.dtype)
        graphs = [transform.backward(u, *parameters), transform.log_jac_det(u, *parameters).sum()]
        forward, inverse = (
            convert_graph(subject, self._substitute(graphs)),
            convert_graph(subject, [free]),
        )
        return lambda inputs, _: MappedSupport.from_functions(
            lambda u: tuple(forward({**inputs, VALUE: u})),
            lambda x: inverse({**inputs, VALUE: x})[0],
            shape,
            f"of the transform {transform.name!r}",
        )

    def _convert_outputs(self) -> Callable[[Inputs], list[Any]]:
        """One function for all sites, which shares their work. An error names a single site."""
        try:
            return convert_graph(
                "The model", [x for graphs in self.outputs.values() for x in graphs]
            )
        except InputError:
            for name, graphs in self.outputs.items():
                convert_graph(f"The variable {name!r}", graphs)
            raise


def get_input_name(name: str) -> str:
    """The input for the value of a random variable. An argument may have the variable's name."""
    return f"{name} {VALUE}"


def _is_default(variable: Variable, transform: Any) -> bool:
    """Any other transform may restrict the support, which PyMC's own draws ignore."""
    default = _default_transform(variable.owner.op, variable)
    if type(default) is not type(transform):
        return False
    ends = [pymc_families.get_bounds(variable, x) or () for x in (transform, default)]
    return all(
        ours is theirs or (None not in (ours, theirs) and equal_computations([ours], [theirs]))
        for ours, theirs in zip(*ends, strict=True)
    )


def _is_library_family(variable: Variable) -> bool:
    """Whether PyMC wrote the log density, and not the user of `CustomDist`."""
    nodes = {x.owner for x in ancestors([variable]) if x.owner}
    is_custom = any("Custom" in type(node.op).__name__ for node in nodes)
    return pymc_families.is_builtin(variable) and not is_custom
