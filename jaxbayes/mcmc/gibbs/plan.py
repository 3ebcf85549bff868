"""The plan of a sweep: which variable gets which update, and why."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxbayes.kernels.gibbs import Block, Values
from jaxbayes.mcmc.adaptive_kernels import AdaptiveKernel
from jaxbayes.mcmc.density import ChainDensity
from jaxbayes.mcmc.method import Method
from jaxbayes.model import LogDensity

USER_REASON = "as given in blocks"


class Step(NamedTuple):
    """One update in a sweep.

    Attributes:
        variables: The parameters that it moves.
        update: The name of the update.
        reason: Why it was selected.
        block: The update itself.
        adaptive_kernel: The block's kernel and its adaptation, if it has one.
        validate: Checks the update against the model, at the chains' current values.
    """

    variables: tuple[str, ...]
    update: str
    reason: str
    block: Block
    adaptive_kernel: AdaptiveKernel | None = None
    validate: Callable[[ChainDensity, Values], None] | None = None


class BlockMethod(Method):
    """A method that can update a block of a Gibbs sweep."""

    @abstractmethod
    def plan_steps(self, target: LogDensity, names: tuple[str, ...]) -> list[Step]:
        """Return the steps that update the parameters in `names`."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The steps of a sweep, in order. It prints as a table; `plan[name]` is that of a variable."""

    steps: tuple[Step, ...]

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __getitem__(self, name: str) -> Step:
        return {variable: step for step in self.steps[::-1] for variable in step.variables}[name]

    def __repr__(self) -> str:
        rows = [("variable", "update", "why")]
        rows += [(", ".join(step.variables), step.update, step.reason) for step in self.steps]
        first, second = (max(len(row[k]) for row in rows) for k in (0, 1))
        return "\n".join(f"{a:{first}}  {b:{second}}  {c}" for a, b, c in rows)
