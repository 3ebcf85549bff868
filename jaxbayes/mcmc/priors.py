"""One model under several priors."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.distributions import Distribution, Masked
from jaxbayes.errors import ConvergenceWarning, Error, InputError, validate_names
from jaxbayes.mcmc.sample import sample
from jaxbayes.model import LogDensity, Model
from jaxbayes.model.entries import Entry
from jaxbayes.results.context import replace_model
from jaxbayes.results.draws import Draws

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def compare_priors(
    model: Model | LogDensity,
    data: Any = None,
    *,
    priors: Mapping[str, Mapping[str, Any]],
    seed: int,
    **options: Any,
) -> "PriorComparison":
    """Sample a model once under each of several priors.

    Args:
        model: A `Model`, or its `LogDensity`.
        data: The data.
        priors: For each label, the entries of the prior to replace. `{}` keeps the model's own.
        seed: The random seed.
        **options: Passed to `jb.sample`.

    Example:
        ```python
        priors = {"vague": {"rate": dist.Gamma(1, 0.1)}, "firm": {"rate": dist.Gamma(20, 10)}}
        jb.compare_priors(counts, data, priors=priors, seed=0).plot("rate")
        ```
    """
    density = model if isinstance(model, LogDensity) else None
    source = model.source if isinstance(model, LogDensity) else model
    if not isinstance(source, Model):
        raise InputError(f"Only a jb.Model has priors to replace, not a {type(source).__name__}.")
    is_nested = isinstance(priors, Mapping) and all(isinstance(p, Mapping) for p in priors.values())
    if not (is_nested and priors):
        raise InputError('priors must be a dict such as {"vague": {"mu": dist.Normal(0, 100)}}.')
    source = source if density else source.bind_data(data, None).model
    validate_names("priors", set().union(*priors.values()), source.prior)
    run = partial(_sample_model, density, data, options | {"seed": seed})
    models = {label: source.replace(prior=new) if new else source for label, new in priors.items()}
    return PriorComparison({label: run(changed) for label, changed in models.items()}, run)


def _sample_model(
    density: LogDensity | None, data: Any, options: Mapping[str, Any], model: Model
) -> Draws:
    return sample(model if density is None else replace_model(density, model), data, **options)


@dataclass(frozen=True, eq=False, repr=False)
class PriorComparison:
    """The result of `jb.compare_priors`.

    Attributes:
        draws: The draws under each prior. `jb.model_probabilities` takes them as they are.
    """

    draws: dict[str, Draws]
    _sample: Callable[..., Draws]

    def table(self, var_names: str | list[str] | None = None, **options: Any) -> "pd.DataFrame":
        """`Draws.summary`, with the same arguments, and a row for each element and prior."""
        import pandas as pd

        tables = {label: x.summary(var_names, **options) for label, x in self.draws.items()}
        table = pd.concat(tables, names=["prior", "variable"]).swaplevel()
        return table.loc[table.index.unique("variable")]

    def plot(self, name: str, ax: "Axes | None" = None) -> "Axes":
        """Draw each prior of a scalar, its posterior, and the likelihood that they share.

        The likelihood is the posterior under a flat prior, for which the model is sampled once
        more. Other parameters are integrated out, under the first of the priors. It is left out if
        it cannot be normalised.

        Args:
            name: A parameter whose prior depends on no other, or an element such as `"beta[0]"`.
            ax: Where to draw. By default, in a new figure.
        """
        import matplotlib.pyplot as plt

        first = next(iter(self.draws.values())).target
        variable, index = first.locate_scalar(name, "plot")
        priors = [_prior(draws, variable) for draws in self.draws.values()]
        curves = [_density(draws, variable, index) for draws in self.draws.values()]
        ax = ax or plt.subplots(figsize=(7, 4), layout="constrained")[1]
        handles: list[Any] = []
        labels, spans = [], [x for x, _ in curves]
        if likelihood := self._likelihood(first, variable, index):
            handles.append(ax.fill_between(*likelihood, color="0.85", linewidth=0))
            labels.append("likelihood")
            spans.append(likelihood[0])

        low, high = np.concatenate(spans).min(), np.concatenate(spans).max()
        grid = np.linspace(low - (high - low) / 4, high + (high - low) / 4, 401)
        shape, is_discrete = first.program.variables[variable].shape, priors[0].support.is_discrete
        grid = np.unique(grid.round()) if is_discrete else grid
        every_element = np.multiply.outer(grid, np.ones(shape))
        for label, prior, curve in zip(self.draws, priors, curves, strict=True):
            handles += ax.plot(*curve, marker="." if is_discrete else None)
            labels.append(f"{label}: posterior")
            if prior.is_proper:
                log_prior = np.asarray(prior.log_prob(every_element)).reshape(len(grid), -1)[
                    :, index
                ]
                density = np.where(log_prior > -np.inf, np.exp(log_prior), np.nan)
                handles += ax.plot(grid, density, "--", color=handles[-1].get_color())
                labels.append(f"{label}: prior")
        ax.set_ylim(0, 1.3 * max(y.max() for _, y in [*curves, likelihood or curves[0]]))
        ax.set_ylabel("probability" if is_discrete else "density")
        ax.set_xlabel(name, parse_math=False)
        for text in ax.legend(handles, labels, frameon=False).get_texts():
            text.set_parse_math(False)
        return ax

    def __repr__(self) -> str:
        return repr(self.table())

    def _likelihood(self, target: LogDensity, name: str, index: int) -> tuple[Any, Any] | None:
        entry, shape = target.model.entries[name], target.program.variables[name].shape
        counts = (np.arange(np.prod(shape, dtype=int)) != index).reshape(shape)
        flat = Entry(lambda **needs: Masked(entry.function(**needs), counts), entry.arguments)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ConvergenceWarning)
            try:
                return _density(self._sample(target.model.replace(prior={name: flat})), name, index)
            except (Error, ConvergenceWarning):
                return None


def _prior(draws: Draws, name: str) -> Distribution:
    target, values = draws.target, {other: x[0, 0] for other, x in draws.parameters().items()}
    if name in values and target.model.parents(name).isdisjoint(values):
        prior = target.program.trace_constrained(values, target.arguments).distributions[name]
        if not prior.event_shape:
            return prior
    raise InputError(
        f"The distribution of {name!r} involves other parameters, so it has no one prior. Plot a "
        f"parameter at the top of the hierarchy, or compare {name!r} with table()."
    )


def _density(draws: Draws, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A kernel density estimate of one element, or the frequencies of a discrete one."""
    from arviz_stats.base import array_stats

    x = draws[name].reshape(np.prod(draws.shape), -1)[:, index]
    if x.dtype.kind != "f":
        values, counts = np.unique(x, return_counts=True)
        return values, counts / len(x)
    # The far draws of a heavy tail would leave the body a spike.
    low, high = np.quantile(x, [0.001, 0.999])
    return array_stats.kde(x[(low <= x) & (x <= high)], bw="silverman")[:2]
