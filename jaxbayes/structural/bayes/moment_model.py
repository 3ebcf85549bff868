"""A structural model as a `Model` of its sufficient statistics, for fast sampling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.arrays import Numbers
from jaxbayes.model import Model, bind
from jaxbayes.structural.bayes.parameters import Parameters, compute_valid_values
from jaxbayes.structural.ram.moments import Moments, compute_observed_moments
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.fiml import run_e_step
from jaxbayes.structural.statistics.patterns import Block
from jaxbayes.structural.statistics.samples import Sample

STACKABLE_FAMILIES = (dist.Normal, dist.Gamma, dist.Uniform)


class PosteriorModel(ABC):
    """The `Model` that is sampled, with its data. A subclass supplies each group's likelihood.

    Scalar priors of one family are stacked into a vector, which keeps the program small. Every
    number is passed as data, so other data or other priors of the same families compile nothing.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.members: dict[str, list[str]] = {}
        for name, prior in parameters.priors.items():
            is_stacked = type(prior) in STACKABLE_FAMILIES and not prior.batch_shape
            self.members.setdefault(type(prior).__name__ if is_stacked else name, []).append(name)
        self.data: dict[str, Any] = dict(parameters.constants)
        self._families: dict[str, Any] = {}
        for stack, names in self.members.items():
            prior = parameters.priors[names[0]]
            if stack not in parameters.priors:
                each = [parameters.priors[name].parameters.values() for name in names]
                prior = type(prior)(*np.array([list(numbers) for numbers in each]).T)
            leaves, self._families[stack] = jax.tree.flatten(prior)
            self.data |= {f"{stack} prior {k}": np.asarray(leaf) for k, leaf in enumerate(leaves)}
        for k, sample in enumerate(parameters.samples):
            self.data |= {f"{name} {k}": x for name, x in self._build_group_data(k, sample).items()}
        stacked = [name for names in self.members.values() for name in names]
        every = np.arange(parameters.size)
        self.order = np.argsort(np.concatenate([every[parameters.slices[x]] for x in stacked]))

    def build(self) -> Model:
        table, order = self.parameters.table, self.order
        constants, stacks = list(self.parameters.constants), list(self.members)
        evaluate = partial(
            compute_valid_values,
            table,
            self.parameters.assemble,
            self.parameters.unconstrained_blocks,
        )

        def compute_values(**parts: Numbers) -> Numbers:
            raw = jnp.concatenate([jnp.ravel(parts[stack]) for stack in stacks])[order]
            return evaluate(raw, parts)

        prior: dict[str, Any] = {
            stack: _build_prior_entry(
                family, [f"{stack} prior {k}" for k in range(family.num_leaves)]
            )
            for stack, family in self._families.items()
        }
        for name, shape in self.get_auxiliary_shapes().items():
            prior[name] = dist.Normal(0, 1).expand(shape)
        groups = range(len(table.matrix_indices))
        likelihood = {f"counts {k}": self._build_group_likelihood(k) for k in groups}
        derived = {"_values": bind(compute_values, **{name: name for name in stacks + constants})}
        return Model(prior, likelihood, derived)

    def stack_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values by parameter, as this model takes them."""
        return {
            stack: values[stack] if stack in values else np.array([values[name] for name in names])
            for stack, names in self.members.items()
        }

    def get_raw(self, draws: Any) -> np.ndarray:
        parts = [draws[stack].reshape(*draws.shape, -1) for stack in self.members]
        return np.concatenate(parts, -1, dtype=float)[..., self.order]

    def get_auxiliary_shapes(self) -> dict[str, tuple[int, ...]]:
        """Standard normal variables that are sampled with the parameters, but not recorded."""
        return {}

    @abstractmethod
    def _build_group_data(self, group: int, sample: Sample) -> dict[str, np.ndarray]:
        """The arrays that a group's likelihood reads. `"counts"` is its observation."""

    @abstractmethod
    def _build_group_likelihood(self, group: int) -> Any: ...


class MomentModel(PosteriorModel):
    """The normal likelihood of sufficient statistics, whose gradient costs the same for any n."""

    def _build_group_data(self, group: int, sample: Sample) -> dict[str, np.ndarray]:
        return _build_padded_block(sample)._asdict()

    def _build_group_likelihood(self, group: int) -> Any:
        arguments = {name: f"{name} {group}" for name in Block._fields if name != "counts"}
        return bind(partial(_build_likelihood, self.parameters.table, group), **arguments)


def _build_prior_entry(family: Any, names: list[str]) -> Callable[..., Any]:
    def build_prior(**leaves: Numbers) -> dist.Distribution:
        return family.unflatten([leaves[name] for name in names])

    return (
        bind(build_prior, **{name: name for name in names})
        if names
        else bind(lambda: build_prior())
    )


def _build_padded_block(sample: Sample) -> Block:
    """With missing values, arrays are zero-padded, so that similar data share a program."""
    block = sample.patterns.build_block(slice(None))
    if sample.is_complete:
        # Unknown means, integrated out, take one degree of freedom.
        return block._replace(counts=block.counts - (not sample.has_means))

    def pad(x: np.ndarray, axes: int = 1) -> np.ndarray:
        extra = [-size % 2 ** max(size.bit_length() - 2, 0) for size in x.shape[:axes]]
        return np.pad(x, [(0, size) for size in extra] + [(0, 0)] * (x.ndim - axes))

    return Block._make([*map(pad, block[:-1]), pad(block.selectors, 2)])


def _build_likelihood(
    table: Table, group: int, _values: Numbers, **statistics: Numbers
) -> dist.Distribution:
    moments = compute_observed_moments(table, _values, group)
    return dist.Custom(
        lambda counts: _log_likelihood(moments, Block(counts=counts, **statistics)),
        event_shape=len(statistics["selectors"]),
    )


@jax.custom_jvp
def _log_likelihood(moments: Moments, block: Block) -> Numbers:
    return run_e_step([block], moments).log_likelihood


@_log_likelihood.defjvp
def _differentiate_log_likelihood(primals: Any, tangents: Any) -> tuple[Numbers, Numbers]:
    """Fisher's identity, which avoids differentiating a Cholesky factorization."""
    (moments, block), (change, _) = primals, tangents
    statistics = run_e_step([block], moments)
    g, G = statistics.gradient
    return statistics.log_likelihood, jnp.sum(g * change.mean) + jnp.sum(G * change.covariance) / 2
