"""The model on the fitted and the new rows together, and its values at a few draws."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxbayes.arrays import Shape
from jaxbayes.model import LogDensity
from jaxbayes.model.imputation import get_missing_name
from jaxbayes.results.prediction.comparison import Probe, Prober, Take, find_differences
from jaxbayes.results.prediction.inputs import NewData
from jaxbayes.results.prediction.layout import RowLayout
from jaxbayes.results.reference import Arrays
from jaxbayes.results.variables import VariableInfo, describe_variables


@dataclass(frozen=True, eq=False)
class JointModel:
    """One layout of the new data, appended to a fit.

    Attributes:
        target: The density of the fitted rows followed by the new ones.
        points: A few values of the fitted parameters, along a leading axis.
        kept: The parameters that keep their fitted elements.
    """

    fitted: LogDensity
    target: LogDensity
    new: NewData
    layout: RowLayout
    points: Arrays
    kept: tuple[str, ...]

    @cached_property
    def variables(self) -> dict[str, tuple[VariableInfo, VariableInfo]]:
        """Each variable in the fit, and with the new rows."""
        old, joint = describe_variables(self.fitted), describe_variables(self.target)
        return {name: (old[name], joint[name]) for name in self.new.model.entries if name in old}

    @cached_property
    def prefix_lengths(self) -> dict[str, int]:
        """The fitted length of each joint event that grows, such as a series."""
        pairs = {name: self.variables[name] for name in [*self.kept, *self.new.model.likelihood]}
        return {
            k: x.event_shape[0] for k, (x, y) in pairs.items() if x.event_shape != y.event_shape
        }

    @cached_property
    def history(self) -> dict[str, np.ndarray]:
        """The fitted values of the observations that the new rows may be conditioned on."""
        model, data = self.new.model, self.fitted.data
        names = (x for x in model.likelihood if x in self.prefix_lengths or model.users(x))
        return {name: data[name] for name in names if name in data.keys() - self.new.covariates}

    @cached_property
    def prober(self) -> Prober:
        """A prior that gains no elements plays no part in a prediction, so it is not compared."""
        model, grown = self.new.model, []
        for name in model.prior:
            old, joint = self.variables[name]
            is_comparable = name in self.kept or old.event_shape == joint.event_shape
            grown += [name] if old.shape != joint.shape and is_comparable else []
        lengths = tuple(self.prefix_lengths.items())
        return Prober((*grown, *model.likelihood), self.new.covariates, lengths)

    @cached_property
    def probe(self) -> Probe:
        return self._evaluate(self.prober)

    @cached_property
    def has_solvers(self) -> bool:
        replay = self.fitted.program.entries.replay
        return bool(replay and replay.has_solvers)

    @cached_property
    def time_order(self) -> np.ndarray | None:
        """A solver needs its times in order, so these indices sort new times among the old."""
        data, layout = self.target.data, self.layout
        arrays = {name: data[name] for name in layout.axes if name in data}
        are_columns = (
            isinstance(x, np.ndarray) and layout.axes[k] == (0,) for k, x in arrays.items()
        )
        if not (self.has_solvers and len(layout.lengths) == 1 and all(are_columns)):
            return None
        (fitted_count,) = layout.lengths
        for name, x in arrays.items():
            if x.ndim == 1 and name not in self.new.model.groups:
                decreases = np.flatnonzero(x[1:] < x[:-1])
                if decreases.tolist() == [fitted_count - 1]:
                    return np.argsort(x, kind="stable")
        return None

    def find_row_axes(self, name: str) -> list[int]:
        """The axes of a variable that the new rows extend, as opposed to new groups."""
        (old, joint), groups = self.variables[name], self.new.groups
        group_dims, dims = (
            {dim for x in groups for dim in x.dims},
            self.new.model.dims.get(name, ()),
        )
        group_lengths = {(x.fitted_count, len(x.labels)) for x in groups}
        group_lengths -= {(n, n + m) for n, m in self.layout.lengths.items()}
        return [
            k
            for k, (n, m) in enumerate(zip(old.shape, joint.shape, strict=False))
            if n != m and (n, m) not in group_lengths and group_dims.isdisjoint(dims[k : k + 1])
        ]

    def find_starts(self) -> dict[str, Shape]:
        """For each variable, the index of the first new row along each axis. Groups stay whole."""
        return {
            name: tuple(n * (k in self.find_row_axes(name)) for k, n in enumerate(old.shape))
            for name, (old, joint) in self.variables.items()
            if len(old.shape) == len(joint.shape)
        }

    def take_values(self, part: LogDensity, take: Take) -> dict[str, np.ndarray]:
        """The values of the probe for the rows of `part`, which `take` selects."""
        shapes = {name: x.shape for name, x in describe_variables(part).items()}
        values = ((name, x) for name, x in self.probe.values.items() if name in shapes)
        return {name: np.stack([take(point, shapes[name]) for point in x]) for name, x in values}

    def describe_difference(self, part: LogDensity, take: Take, values: Arrays) -> str | None:
        """The first entry whose distribution in `part` differs from that of the same rows here."""

        def compare(prober: Prober, whole: Probe) -> list[str]:
            return find_differences(prober.evaluate(part, values), whole, take, self.has_solvers)

        if not (names := compare(self.prober, self.probe)):
            return None
        model = self.new.model
        ancestors = model._find_ancestors(names[0], through=model.derived) & model.derived.keys()
        prober = replace(self.prober, names=tuple(x for x in model.needs if x in ancestors))
        causes = compare(prober, self._evaluate(prober)) if ancestors else []
        return f"the distribution of {names[0]!r}" + "".join(
            f", through {x!r}," for x in causes[:1]
        )

    def _evaluate(self, prober: Prober) -> Probe:
        variables, known = describe_variables(self.target), dict(self.points)
        point_count = len(next(iter(known.values())))
        for name in filter(self.new.model.users, self.history):
            known[name] = np.repeat(self.history[name][None], point_count, 0)
            if (imputed := known.get(get_missing_name(name))) is not None:
                known[name][:, np.isnan(self.history[name])] = imputed
        known = {
            name: x
            for name, x in known.items()
            if name in variables and is_prefix_shape(x.shape[1:], variables[name].shape)
        }
        if (order := self.time_order) is None:
            return prober.evaluate(self.target, known)
        # With no signatures, the solver does not run on the unsorted times, which it would reject.
        probe = replace(prober, names=()).evaluate(self.target, known)
        data = {k: x[order] for k, x in self.target.data.items() if k in self.layout.axes}
        permuted = prober.evaluate(replace_arrays(self.target, data), _permute(probe.values, order))
        return Probe(probe.values, _permute(permuted.signatures, np.argsort(order)))


def is_prefix_shape(shape: Shape, whole: Shape) -> bool:
    return len(shape) == len(whole) and all(n <= m for n, m in zip(shape, whole, strict=True))


def replace_arrays(target: LogDensity, changes: Mapping[str, np.ndarray]) -> LogDensity:
    """The density with other values of the same shapes, which are not validated."""
    return replace(target, arguments=target.arguments.replace_data(changes))


def _permute[T](tree: T, order: np.ndarray) -> T:
    """Reorder each axis that has the length of `order`, but for the leading axis of points."""

    def permute(array: np.ndarray) -> np.ndarray:
        for axis in (k for k in range(1, array.ndim) if array.shape[k] == len(order)):
            array = array.take(order, axis)
        return array

    return jax.tree.map(permute, tree)
