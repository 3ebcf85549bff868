"""`conjugate`: the exact posterior, where the model is proved to have one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.conjugacy import NotConjugateError, get_factor_graph
from jaxbayes.conjugacy.marginals import build_posterior, has_vector_events
from jaxbayes.conjugacy.solution import Distributions, Solution, prove_solution
from jaxbayes.errors import Error, NotIdentifiedError, format_names, validate_integer
from jaxbayes.memory import count_bytes, require_memory
from jaxbayes.model import LogDensity, ModelLike, build_log_density
from jaxbayes.model.entries import Marginals
from jaxbayes.random import KEY_BYTES, generate_key_data, wrap_key_data
from jaxbayes.results.comparison import IntegratedPosterior
from jaxbayes.results.draws import Draws
from jaxbayes.results.normalization import require_normalized_priors
from jaxbayes.results.pointwise import map_over_draws


@dataclass(frozen=True, eq=False, repr=False)
class Conjugate(IntegratedPosterior):
    """An exact posterior.

    Attributes:
        posterior: The marginal distribution of each parameter. As a whole it can be the next
            prior, `model.replace(prior=result.posterior)`, and then keeps their dependence.
    """

    posterior: Marginals
    target: LogDensity
    _distributions: list[Distributions]
    _center: Mapping[str, Any]
    _log_evidence: float

    @property
    def log_evidence(self) -> float:
        """The log of the marginal likelihood."""
        require_normalized_priors(self.target, self._center)
        return self._log_evidence

    def sample(self, *, seed: int, draws: int = 1000, chains: int = 4) -> Draws:
        """Independent draws from the joint posterior, arranged as chains for ArviZ."""
        program, solutions = self.target.program, _get_solutions(self.target)

        def sample_values(key_data: jax.Array, arguments: Any) -> dict[str, jax.Array]:
            (distributions, data), values = arguments, dict[str, jax.Array]()
            for k, solution in enumerate(solutions):
                values |= solution.evaluate_point(
                    distributions[k], jax.random.fold_in(wrap_key_data(key_data), k)
                )[0]
            return program.trace_constrained(values, data).recorded

        compiled = program.get_batched("conjugate draws", sample_values)
        shape = validate_integer("chains", chains), validate_integer("draws", draws)
        require_memory(
            math.prod(shape) * (count_bytes(program.recorded) + KEY_BYTES),
            f"{chains:,} chains of {draws:,} draws",
            "Request fewer draws.",
        )
        results = map_over_draws(
            compiled,
            generate_key_data(seed, shape=shape),
            (self._distributions, self.target.arguments),
        )
        variables = {name: results[name] for name in program.recorded}
        return Draws.from_target(
            self.target, variables, attrs={"method": "conjugate", "seed": seed}
        )

    def __reduce__(self) -> tuple[object, ...]:
        """The joint posterior holds closures, and is cheap to compute again."""
        return conjugate, (self.target,)

    def __repr__(self) -> str:
        return "\n".join(
            f"{name} ~ {distribution!r}" for name, distribution in self.posterior.items()
        )


def conjugate(
    model: ModelLike, data: Any = None, *, coords: Mapping[str, Any] | None = None
) -> Conjugate:
    """The exact posterior and evidence of a conjugate model.

    The evidence is p(y | θ) p(θ) / p(θ | y), which is the same at any θ.

    Args:
        model: A `Model`.
        data: A dict, a pandas, polars or Arrow frame, or an xarray Dataset.
        coords: Labels for the model's dims.

    Raises:
        Error: If the model is not proved to be conjugate, or its posterior is improper.

    Example:
        ```python
        jb.conjugate(counts, {"x": [3, 1, 4]}).posterior["rate"]  # Gamma(shape=10, rate=4)
        ```
    """
    target = build_log_density(model, data, coords)
    program, solutions = target.program, _get_solutions(target)

    def solve(data: Any) -> tuple[list[Distributions], Any, jax.Array]:
        distributions = [solution.compute_distributions(data) for solution in solutions]
        points = list(map(Solution.evaluate_point, solutions, distributions))
        values = {name: x for point, _ in points for name, x in point.items()}
        log_joint = program.trace_constrained(values, data).compute_log_density()
        return distributions, values, log_joint - sum(log_p for _, log_p in points)

    compiled = program.get_or_build("conjugate", lambda: jit_function(solve))
    distributions, center, log_evidence = jax.device_get(compiled(target.arguments))
    all_marginals, joint = dict[str, Any](), dict[str, Any]()
    for solution, solution_distributions in zip(solutions, distributions, strict=True):
        _require_proper(solution, solution_distributions)
        marginals, entries = build_posterior(solution, solution_distributions)
        all_marginals, joint = all_marginals | marginals, joint | entries
    if not np.isfinite(log_evidence):
        raise Error(
            "The data are impossible under this model, whatever its parameters. Check both."
        )
    posterior = Marginals({name: all_marginals[name] for name in program.variables}, joint)
    return Conjugate(posterior, target, distributions, center, float(log_evidence))


def _get_solutions(target: LogDensity) -> list[Solution]:
    program = target.program

    def solve(names: tuple[str, ...]) -> Solution:
        try:
            solution = prove_solution(get_factor_graph(program, target.arguments), names)
            if solution.normal and not has_vector_events(solution.normal):
                raise NotConjugateError(
                    "a matrix whose rows depend on each other must be written as a vector"
                )
        except NotConjugateError as reason:
            raise Error(
                f"No closed form is proved for the posterior of {format_names(names)}: {reason}. "
                f"Use jb.sample, jb.laplace or jb.quadrature."
            ) from None
        return solution

    def solve_all() -> list[Solution]:
        return [
            solve(names)
            for names in get_factor_graph(program, target.arguments).find_components(
                program.variables
            )
        ]

    return program.get_or_build("conjugate solutions", solve_all)


def _require_proper(solution: Solution, distributions: Distributions) -> None:
    if solution.normal and not _has_full_rank(distributions.normal):
        raise NotIdentifiedError(
            f"The data do not determine {format_names(solution.normal.names)}, and the prior is "
            f"too vague to do so. Drop a redundant term, or tighten the prior."
        )
    if solution.outer:
        domains = distributions.outer.parameter_supports
        if not all(
            np.all(domains[k].contains(x)) for k, x in distributions.outer.parameters.items()
        ):
            raise Error(
                f"The posterior of {solution.outer.names[0]} is improper: {distributions.outer!r}. "
                f"Give it a proper prior, or more data."
            )


def _has_full_rank(distribution: Any) -> bool:
    """Judged on the scale of correlations, so that the units of the predictors do not matter."""
    if not all(np.isfinite(x).all() for x in distribution.parameters.values()):
        return False
    if isinstance(distribution, dist.Normal):
        return True
    scale = distribution.precision.diagonal(0, -2, -1) ** -0.5
    min_eigenvalue = np.linalg.eigvalsh(
        distribution.precision * scale[..., None] * scale[..., None, :]
    ).min()
    return bool(min_eigenvalue > 1e3 * np.finfo(scale.dtype).eps)
