"""Which parameters of a model are random effects."""

from collections.abc import Collection
from typing import Any

import jax

from jaxbayes._jaxpr.flat import FlatJaxpr, Node, trace_function
from jaxbayes._jaxpr.linearity import is_affine
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.imputation import get_missing_name


def find_centered_effects(joint: LogDensity, fixed: Collection[str] = ()) -> list[str]:
    """The free parameters that are imputed values, or whose priors read a free parameter."""
    model = joint.model
    observations = joint.source.impute if isinstance(joint.source, Model) else ()
    free, imputed = model.prior.keys() - set(fixed), set(map(get_missing_name, observations))
    return [k for k in model.prior if k in free and (k in imputed or model.parents(k) & free)]


def find_noncentered_effects(joint: LogDensity) -> list[str]:
    """The arrays that are multiplied by a function of smaller parameters, as z is in `scale * z`.

    A wrong guess is harmless: any parameter can be integrated out.
    """
    program = joint.program

    def run(values: Any, arguments: Any) -> Any:
        distributions = program.trace_constrained(values, arguments).distributions
        return [x for x in jax.tree.leaves(distributions) if isinstance(x, jax.Array)]

    def build() -> list[str]:
        flat = trace_function(run, program.parameter_shapes, joint.arguments)
        sizes = {name: x.size for name, x in program.parameter_shapes.items()}
        dependents = {name: flat.get_dependents([flat.inputs[0][name]]) for name in sizes}

        def is_scale(node: Node, size: int) -> bool:
            return 0 < max((sizes[k] for k in sizes if node in dependents[k]), default=0) < size

        return [
            name
            for name, size in sizes.items()
            if size > 1 and any(is_scale(x, size) for x in _find_multipliers(flat, name))
        ]

    return program.get_or_build(find_noncentered_effects, build)


def _find_multipliers(flat: FlatJaxpr, name: str) -> list[Node]:
    """The other operands of the products with an affine function of one parameter."""
    affine, multipliers = {flat.inputs[0][name]}, []
    for operation in flat.operations:
        if not affine.isdisjoint(operation.inputs) and is_affine(operation, affine):
            if operation.name in ("mul", "dot_general"):
                multipliers += [node for node in operation.inputs if node not in affine]
            affine.update(operation.outputs)
    return multipliers
