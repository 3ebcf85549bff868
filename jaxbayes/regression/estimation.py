"""Maximum likelihood and REML: a `Model` in well-conditioned coordinates, maximized by `mle`.

The model sees orthogonalized columns, for fixed and for random effects. A linear map turns its
parameters into those of the user's columns.
"""

import re
from typing import NamedTuple

import numpy as np

from jaxbayes.blas import limit_blas_threads
from jaxbayes.errors import NoMaximumError, NotIdentifiedError, format_names
from jaxbayes.likelihood.fit import ModelFit
from jaxbayes.likelihood.mle import mle
from jaxbayes.marginal import marginalize_parameters
from jaxbayes.model.packing import flatten_values, unpack
from jaxbayes.regression.cross_products import Grouping
from jaxbayes.regression.design import Design
from jaxbayes.regression.initialization import estimate_initial_values
from jaxbayes.regression.likelihood_model import (
    RESPONSE,
    Structure,
    build_triangle_basis,
    get_log_density,
    get_spherical_name,
)
from jaxbayes.regression.linear_search import maximize_linear_model
from jaxbayes.regression.solution import Arrays, Solution, get_factor_name

SINGULAR_Z = 2e-3
"""An entry of L within this many standard errors of zero is zero. That changes the log likelihood
by at most z² / 2 = 2e-6."""
EXACT_FIT_TOLERANCE = 1e-13
"""Residuals below this share of the response are rounding errors."""
EXACT_METHOD = "exact normal integration"
COEFFICIENTS = "_coefficients_0"
INTERNAL_LABEL = re.compile(r"_(coefficients|factor)_(\d+)(?:\[(\d+)\])?")


class Options(NamedTuple):
    """How a regression is fitted. A `node_count` of 1 is the Laplace approximation."""

    reml: bool
    node_count: int


class Estimator:
    """The likelihood model of a design, and the linear map from its parameters to the user's."""

    def __init__(self, design: Design, options: Options, is_orthogonal: bool = True) -> None:
        """Without `is_orthogonal`, columns are only scaled, and each keeps its own coefficient."""
        self.design, self.options, self.is_orthogonal = design, options, is_orthogonal
        self.structure = Structure.from_design(design)
        self.inputs = inputs = self.structure.inputs
        self.data = inputs.build_arrays(design.predictors, design.trials, design.weights)
        self.data[RESPONSE] = design.response
        self.whiteners = [encoder.space.whitener for encoder in design.encoders]
        if not is_orthogonal:
            self.whiteners = [np.diag(x.diagonal()) for x in self.whiteners]
        self.threshold_shift = None
        if design.encoders[0].has_thresholds:  # They absorb the centering of the columns.
            whitener = self.whiteners[0]
            self.threshold_shift, self.whiteners[0] = whitener[0, 1:], whitener[1:, 1:]
        for names, whitener in zip(inputs.predictors, self.whiteners, strict=True):
            self.data[names.matrix] = self.data[names.matrix] @ whitener
        if self.threshold_shift is not None:
            self.data[inputs.predictors[0].matrix] += self.threshold_shift
        for group_names, group in zip(inputs.groups, design.groups, strict=True):
            if group_names.slopes:
                self.data[group_names.slopes] = group.rows.matrix.values @ group.whitener

    @property
    def is_linear_mixed(self) -> bool:
        return self.design.specification.is_linear and bool(self.design.groups)

    @property
    def integrates_coefficients(self) -> bool:
        return self.options.reml and bool(self.design.coefficient_names[0])

    def maximize(self) -> ModelFit:
        """The fit of the likelihood model."""
        design = self.design
        names = list(map(get_spherical_name, range(len(design.groups))))
        names += [COEFFICIENTS] * self.integrates_coefficients
        init = {k: x for k, x in self._compute_initial_values().items() if k not in names}
        density = get_log_density(self.structure, self.data)
        if names:
            density = marginalize_parameters(density, names, self.options.node_count)
        try:
            return mle(density, init=init)
        except (NoMaximumError, NotIdentifiedError) as error:
            if self.is_orthogonal:  # Repeat the failure in coordinates that the message can name.
                Estimator(design, self.options, is_orthogonal=False).maximize()
            raise type(error)(self._translate_labels(str(error))) from None

    def solve(self) -> Solution:
        """The maximum, by cross-products where that applies, and otherwise by `mle`."""
        with limit_blas_threads():
            optimum = self._maximize_cross_products() if self.is_linear_mixed else None
        optimum = optimum or self._read_model_fit(self.maximize())
        singular_names = self._round_singular_factors(optimum.values, optimum.root)
        status, message = optimum.status, optimum.message
        if singular_names and status != "not converged":
            status = "boundary"
            message = (
                f"Singular fit: the likelihood is greatest on the boundary of "
                f"{format_names(singular_names)}, where standard errors and chi-squared tests do "
                f"not hold. {message}"
            ).strip()
        # Under REML, the flat prior is on the user's coefficients.
        log_jacobian = float(np.log(self.whiteners[0].diagonal()).sum()) * self.options.reml
        return Solution(
            self.convert_parameters(optimum.values),
            self.convert_parameters(optimum.root),
            optimum.modes,
            optimum.log_likelihood + log_jacobian,
            status,
            message,
            singular_names + optimum.boundary_names,
            optimum.method,
        )

    def compute_root(self, kind: str | None, clusters: np.ndarray | None) -> Arrays:
        """`Solution.root` for another kind of covariance."""
        return self.convert_parameters(self._compute_model_root(self.maximize(), kind, clusters))

    def convert_parameters(self, parameters: Arrays) -> Arrays:
        """`Solution.values` from the model's parameters. It is linear, and keeps leading axes."""
        values = dict(parameters)
        for names, whitener in zip(self.inputs.predictors, self.whiteners, strict=True):
            values[names.coefficients] = parameters[names.coefficients] @ whitener.T
        if self.threshold_shift is not None:
            shift = parameters[COEFFICIENTS] @ self.threshold_shift
            values["thresholds"] = parameters["thresholds"] - shift[..., None]
        for index, group in enumerate(self.design.groups):
            name, basis = get_factor_name(index), build_triangle_basis(group.rows.block_sizes)
            values[name] = np.tensordot(parameters[name], group.whitener @ basis, 1)
        return values

    def list_parameters(self) -> list[str]:
        """The keys of `convert_parameters`."""
        factors = map(get_factor_name, range(len(self.design.groups)))
        coefficients = (names.coefficients for names in self.inputs.predictors)
        return [*coefficients, *factors, *self.design.auxiliary_names]

    def _compute_initial_values(self) -> Arrays:
        predictors = self.inputs.predictors
        matrices = [self.data[names.matrix] for names in predictors]
        coefficients, scales, auxiliary = estimate_initial_values(self.design, matrices)
        values = {name: np.asarray(x) for name, x in auxiliary.items()}
        for names, x in zip(predictors, coefficients, strict=True):
            if x.size and self.is_orthogonal:
                values[names.coefficients] = x
        for index, (group, scale) in enumerate(zip(self.design.groups, scales, strict=True)):
            basis = build_triangle_basis(group.rows.block_sizes)
            values[get_factor_name(index)] = scale * basis.trace(0, 1, 2)
        return values

    def _maximize_cross_products(self) -> Solution | None:
        """The solution in the model's coordinates, unless `mle` is needed."""
        design, data, init = self.design, self.data, self._compute_initial_values()
        ones, names = np.ones(len(design.table)), self.inputs.predictors[0]
        groupings = [
            Grouping(
                data[x.codes], data[x.slopes] if x.slopes else ones[:, None], group.level_count
            )
            for x, group in zip(names.groups, design.groups, strict=True)
        ]
        bases = [build_triangle_basis(group.rows.block_sizes) for group in design.groups]
        factor_names = list(map(get_factor_name, range(len(bases))))
        # The residuals of least squares replace y, whose mean would cancel in the cross-products.
        matrix, initial = data[names.matrix], init.get(COEFFICIENTS, np.zeros(0))
        residuals = design.response - matrix @ initial - (data[names.offset] if names.offset else 0)
        if abs(residuals).max() <= EXACT_FIT_TOLERANCE * abs(design.response).max():
            return None
        maximum = maximize_linear_model(
            groupings,
            bases,
            [init[name] / init["sigma"] for name in factor_names],
            np.column_stack([matrix, residuals]),
            ones if design.weights is None else design.weights,
            self.options.reml,
        )
        if maximum is None:
            return None
        like = {COEFFICIENTS: initial} | {name: init[name] for name in [*factor_names, "sigma"]}
        flat = np.concatenate([initial + maximum.coefficients, maximum.entries, [maximum.sigma]])
        root = np.zeros((len(flat), len(flat)))
        root[: len(initial), : len(initial)] = maximum.coefficient_root
        root[len(initial) :, len(initial) :] = maximum.root
        return Solution(
            unpack(flat, like),
            unpack(root, like),
            maximum.modes,
            maximum.log_likelihood,
            "converged",
            "",
            [],
            EXACT_METHOD,
        )

    def _read_model_fit(self, fit: ModelFit) -> Solution:
        """The solution in the model's coordinates."""
        design, values = self.design, dict(fit.estimate)
        if self.integrates_coefficients:
            values[COEFFICIENTS] = fit.random_effects[COEFFICIENTS]
        modes = [fit.random_effects[get_spherical_name(k)] for k in range(len(design.groups))]
        is_on_boundary = fit.delta_method.is_on_boundary
        return Solution(
            {name: np.array(values.get(name, []), float) for name in self.list_parameters()},
            self._compute_model_root(fit),
            [np.asarray(x, float) for x in modes],
            fit.log_likelihood,
            str(fit.status),
            self._translate_labels(fit.message),
            [name for role, name in design.auxiliary_names.items() if is_on_boundary[role].any()],
            fit.marginalization.rpartition(" by ")[2] if modes else "",
        )

    def _compute_model_root(
        self, fit: ModelFit, kind: str | None = None, clusters: np.ndarray | None = None
    ) -> Arrays:
        delta, shapes = fit.delta_method, fit.target.program.parameter_shapes
        flat = np.asarray(delta.jacobian @ delta.compute_root(kind, clusters), float).T
        flat[:, flatten_values({name: delta.is_on_boundary[name] for name in shapes}) > 0] = 0
        size = len(self.whiteners[0])
        if self.integrates_coefficients:
            covariance = np.asarray(fit.random_effects.compute_covariance(COEFFICIENTS), float)
            root = unpack(np.pad(flat, ((size, 0), (0, 0))), shapes)
            root[COEFFICIENTS] = np.pad(np.linalg.cholesky(covariance).T, ((0, len(flat)), (0, 0)))
        else:
            if self.is_linear_mixed:
                flat = _condition_leading_columns(flat, size)
            root = unpack(flat, shapes)
        empty = np.zeros((len(next(iter(root.values()))), 0))
        return {name: root.get(name, empty) for name in self.list_parameters()}

    def _round_singular_factors(self, parameters: Arrays, root: Arrays) -> list[str]:
        """Set each singular L to its limit in place, and name what is then on a boundary."""
        names = []
        for index, group in enumerate(self.design.groups):
            entries, directions = (x[get_factor_name(index)] for x in (parameters, root))
            is_zero = abs(entries) < SINGULAR_Z * np.linalg.norm(directions, axis=0)
            basis = build_triangle_basis(group.rows.block_sizes)
            _, rows, columns = np.nonzero(basis)
            for block in group.blocks:
                is_rounded = is_zero & np.isin(rows, block)
                if (is_rounded & (rows == columns)).any():
                    entries[is_rounded], directions[:, is_rounded] = 0, 0
                    factor = np.tensordot(entries, group.whitener @ basis, 1)
                    names += [group.format_sd(k) for k in block if not factor[k].any()]
                    names += [group.format_correlation(*x) for x in group.pairs if x[0] in block]
        return names

    def _translate_labels(self, message: str) -> str:
        """A message from `mle` with the user's names in place of the model's."""

        def translate(match: re.Match[str]) -> str:
            if match[1] == "factor":
                return f"the covariance of {self.design.groups[int(match[2])].name}"
            return self.design.coefficient_names[int(match[2])][int(match[3] or 0)]

        message = message.replace("Give other starting values with init=, and check", "Check")
        if "_coefficients_1" in message:
            message += " If the data have no excess zeros, remove zero_inflation."
        return INTERNAL_LABEL.sub(translate, message)


def _condition_leading_columns(root: np.ndarray, size: int) -> np.ndarray:
    """A root in which the first `size` parameters have their covariance given the others.

    Coefficients of a linear mixed model are asymptotically independent of its variances, and lme4
    reports this covariance, (Xᵀ V⁻¹ X)⁻¹.
    """
    if not np.isfinite(root).all():
        return root
    rotated = np.linalg.qr(root[:, size:], "complete")[0].T @ root
    rotated[: root.shape[1] - size, :size] = 0
    return rotated
