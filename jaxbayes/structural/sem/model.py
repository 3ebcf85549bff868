"""Structural equation models in lavaan's syntax."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxbayes.errors import InputError, as_names, format_names, validate_choice, warn
from jaxbayes.model import Model
from jaxbayes.results.manifest import Manifest
from jaxbayes.structural.estimation.identification import validate_identification
from jaxbayes.structural.estimation.moment_fit import ESTIMATOR_TITLES
from jaxbayes.structural.estimation.table_fit import TableMaximum, maximize_table
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.sem.fit import SEMFit
from jaxbayes.structural.sem.specification import DataShape, Specification
from jaxbayes.structural.statistics.reading import (
    ReadOptions,
    read_samples,
    resolve_missing,
    resolve_ordered,
    validate_missing_method,
)
from jaxbayes.structural.statistics.records import decode_sample
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import parse

if TYPE_CHECKING:  # The sampler is imported on first use, since `fit` does not need it.
    from jaxbayes.structural.bayes.draws import StructuralDraws
    from jaxbayes.structural.bayes.parameters import Parameters


class SEM:
    """A structural equation model, with the syntax and the defaults of lavaan's `sem` and `cfa`.

    | syntax | meaning |
    | --- | --- |
    | `f =~ x1 + x2 + x3` | the latent `f` is measured by three indicators |
    | `y ~ f + x` | a regression |
    | `x1 ~~ x2` | a variance or covariance, of residuals where there are causes |
    | `x1 ~ 1` | an intercept |
    | `0.5*x2`, `NA*x1`, `a*x2`, `c(a, b)*x2` | fixed, freed, labelled, and labelled by group |
    | `ab := a*b` | a function of labelled parameters |
    | `a + b == 2`, `a > 0` | constraints |

    Args:
        syntax: The model, as one string or a list of lines.
        estimator: `"ML"`; `"MLR"` or `"MLM"` for robust errors and a scaled test; or `"WLSMV"`,
            which is the default with ordinal items and the only estimator for them.
        ordered: The ordinal items, besides the ordered categoricals in the data. `True` means
            every endogenous variable, and `False` reads ordered categoricals as numbers.
        parameterization: Of ordinal items: `"delta"` or `"theta"`.
        group: The column whose labels split the rows into groups.
        equal: What is equal across groups, as in lavaan's `group.equal`: `"loadings"`,
            `"intercepts"`, `"thresholds"`, `"means"`, `"regressions"`, `"residuals"`,
            `"residual.covariances"`, `"lv.variances"`, `"lv.covariances"`.
        partial: Parameters that `equal` leaves free, such as `"visual =~ x2"`.
        cluster: The column of cluster labels, for cluster-robust errors and a scaled test.
        std_lv: Fix the variance of each latent variable at one, and not its first loading.
        growth: Use the defaults of lavaan's `growth`: free latent means, and zero intercepts.
        orthogonal: Fix the covariances of latent variables at zero, unless the syntax has them.
        meanstructure: Model the means. By default they are modelled for groups or clusters.
            Intercepts in the syntax, missing values and ordinal items always need them.
        missing: `"fiml"` (or `"ml"`) uses every observed value, and `"listwise"` drops incomplete
            rows. WLSMV has `"pairwise"` in place of `"fiml"`. The default is `"fiml"`, except
            that MLM and WLSMV fits are listwise.

    Example:
        ```python
        sem = jb.SEM("visual =~ x1 + x2 + x3; textual =~ x4 + x5 + x6")
        fit = sem.fit(frame)
        fit.estimate["visual =~ x2"], fit.indices["cfi"]
        draws = sem.sample(frame, seed=0)
        ```
    """

    def __init__(
        self,
        syntax: str | Sequence[str],
        *,
        estimator: str | None = None,
        ordered: bool | str | Sequence[str] | None = None,
        parameterization: str = "delta",
        group: str | None = None,
        equal: str | Sequence[str] = (),
        partial: str | Sequence[str] = (),
        cluster: str | None = None,
        std_lv: bool = False,
        growth: bool = False,
        orthogonal: bool = False,
        meanstructure: bool | None = None,
        missing: str | None = None,
    ) -> None:
        if group is None and (len(equal) or len(partial)):
            raise InputError("equal= and partial= compare groups. Name their column with group=.")
        if not isinstance(cluster, str | int | None):
            raise InputError(f"cluster must be a column name, not a {type(cluster).__name__}.")
        flags = {"std_lv": std_lv, "growth": growth, "orthogonal": orthogonal}
        for name, flag in (flags | {"meanstructure": meanstructure or False}).items():
            if flag not in (True, False):
                raise InputError(f"{name} must be True or False, not {flag!r}.")
        if estimator is not None:
            estimator = validate_choice("estimator", str(estimator).upper(), ESTIMATOR_TITLES)
        validate_choice("parameterization", parameterization, ("delta", "theta"))
        self._specification = specification = Specification(
            parse(syntax),
            equal=as_names(equal),
            partial=parse(partial).terms if len(partial) else (),
            is_delta=parameterization == "delta",
            **flags,
        )
        self._estimator, self._missing = estimator, resolve_missing(missing)
        self._group, self._cluster, self._meanstructure = group, cluster, meanstructure
        self._ordered = resolve_ordered(ordered)
        self._tables: dict[DataShape, Table] = {}
        self._identified: set[Table] = set()
        if group is None:  # Report errors in the syntax before there are data.
            self._get_table(DataShape(threshold_counts=tuple(specification.stated_counts.items())))

    def fit(self, data: Any, *, n: Any = None, means: Any = None) -> SEMFit:
        """Estimate the model by its `estimator`.

        Args:
            data: A data frame, a Dataset or a dict of columns. With `n`, a covariance matrix
                with the divisor n − 1, as `frame.cov()` gives; for groups, a dict of them.
            n: The sample size behind a covariance matrix; for groups, a dict.
            means: The means that go with a covariance matrix, if the model has intercepts.

        Raises:
            NotIdentifiedError: The model is not identified. It names the parameters and the cause.

        Warns:
            ConvergenceWarning: For a Heywood case, too few clusters, or if no maximum was reached.
        """
        default = "listwise" if self._estimator == "MLM" else "fiml"
        samples = self._read_data(data, n, means, default, "listwise")
        estimator, table = self._resolve_estimator(samples), self._get_fit_table(samples)
        validate_missing_method(self._missing, estimator, samples)
        if table not in self._identified:
            validate_identification(table)
            self._identified.add(table)
        fit = self._build_fit(table, maximize_table(table, samples))
        if fit.status in ("heywood", "not converged"):
            warn(fit.message)
        if self._cluster is not None:
            _warn_if_few_clusters(samples, fit.free_parameters)
        return fit

    def sample(
        self,
        data: Any,
        *,
        seed: int,
        priors: Mapping[Any, Any] | None = None,
        n: Any = None,
        means: Any = None,
        **options: Any,
    ) -> "StructuralDraws":
        """Draw from the posterior, with the latent variables integrated out.

        The likelihood is normal, or multivariate probit for ordinal items, whatever `estimator` is.

        Args:
            data: As for `fit`.
            seed: Fixes the draws.
            priors: Distributions that replace the defaults, by a parameter's name or label. A tuple
                of variables takes a prior on their covariance or correlation matrix, such as
                `dist.InverseWishart` or `dist.LKJ`.
            n: As for `fit`.
            means: As for `fit`.
            **options: Passed to `jb.sample`, such as `chains`, `draws`, `init` and `keep`.
        """
        from jaxbayes.structural.bayes.posterior import sample_posterior

        parameters = self._build_parameters(data, priors, n, means)
        return sample_posterior(parameters, seed=seed, **options)

    def model(self, data: Any, *, priors: Mapping[Any, Any] | None = None) -> Model:
        """The `Model` behind `sample`, with priors on the scale of these data.

        It takes the same frame, as in `jb.laplace(sem.model(frame), frame)`. One row is one
        observation. It is not available for ordinal items.
        """
        from jaxbayes.structural.bayes.row_model import build_row_model

        return build_row_model(self._build_parameters(data, priors))

    def __str__(self) -> str:
        """The syntax, one parameter to a line."""
        return str(self._specification.syntax)

    def __repr__(self) -> str:
        return f"SEM({str(self)!r})"

    def _get_arguments(self) -> Manifest:
        """The arguments of the constructor, in a canonical form."""
        specification = self._specification
        return {
            "syntax": str(self),
            "estimator": self._estimator,
            "ordered": self._ordered,
            "parameterization": "delta" if specification.is_delta else "theta",
            "group": self._group,
            "equal": sorted(specification.equal),
            "partial": list(map(str, specification.partial)),
            "cluster": self._cluster,
            **{x: bool(getattr(specification, x)) for x in ("std_lv", "growth", "orthogonal")},
            "meanstructure": None if self._meanstructure is None else bool(self._meanstructure),
            "missing": self._missing,
        }

    def _get_identity(self) -> Manifest:
        """What must agree between a model and the one in a file, which may spell out a default."""
        return {**self._get_arguments(), "missing": self._missing or "fiml"}

    def _resolve_estimator(self, samples: list[Sample]) -> str:
        estimator, coding = self._estimator, samples[0].coding
        if coding is not None and estimator not in (None, "WLSMV"):
            raise InputError(
                f"estimator={estimator!r} needs continuous variables, but "
                f"{format_names(coding.categories)} are ordinal. Leave it out for WLSMV, or pass "
                f"ordered=False to treat their values as numbers."
            )
        if coding is None and estimator == "WLSMV":
            raise InputError(
                "estimator='WLSMV' needs ordinal items. List them in ordered=; for continuous "
                "variables that are not normal, use 'MLR' or 'MLM'."
            )
        if samples[0].rows is None and estimator not in (None, "ML"):
            raise InputError(f"estimator={estimator!r} needs the rows, not a covariance matrix.")
        if estimator in (None, "ML"):
            return "WLSMV" if coding else "ML" if self._cluster is None else "MLR"
        return str(estimator)

    def _build_fit(self, table: Table, optimum: TableMaximum) -> SEMFit:
        predictors = [table.variables[name] for name in self._specification.roles.predictors]
        description = {"type": "SEM", "arguments": self._get_arguments()}
        estimator = self._resolve_estimator(optimum.samples)
        return SEMFit(description, table, predictors, optimum, estimator)

    def _restore_fit(self, record: Manifest) -> SEMFit:
        samples = [decode_sample(x, self._specification.roles.observed) for x in record["samples"]]
        table = _match_stored_parameters(self._get_fit_table(samples), record)
        return self._build_fit(table, TableMaximum.from_record(table, record, samples))

    def _read_data(
        self, data: Any, n: Any, means: Any, default_missing: str, default_ordinal_missing: str
    ) -> list[Sample]:
        specification, roles = self._specification, self._specification.roles
        ordered = roles.endogenous if self._ordered is True else self._ordered or []
        options = ReadOptions(
            self._missing or default_missing,
            self._missing or default_ordinal_missing,
            ordered=[*ordered, *specification.stated_counts],
            detects_ordered=self._ordered is not False,
            group=self._group,
            cluster=self._cluster,
            predictors=roles.predictors,
            latent=roles.latent,
        )
        samples = read_samples(data, roles.observed, options, n, means)
        specification.validate_block_order([sample.label for sample in samples])
        return samples

    def _get_fit_table(self, samples: list[Sample]) -> Table:
        has_means, equal = self._meanstructure, self._specification.equal
        if has_means is None or "intercepts" in equal or "means" in equal:
            has_means = bool(has_means) or (samples[0].has_means and len(samples) > 1)
        has_means |= self._cluster is not None or not all(x.is_complete for x in samples)
        return self._get_sample_table(samples, has_means)

    def _get_sample_table(self, samples: list[Sample], has_means: bool) -> Table:
        """Predictors are fixed at their sample moments, unless some of their values are missing."""
        roles, coding = self._specification.roles, samples[0].coding
        columns = [roles.observed.index(name) for name in roles.predictors]
        is_fixed = all(sample.patterns.observed[:, columns].all() for sample in samples)
        counts = [(name, len(x) - 1) for name, x in coding.categories.items()] if coding else []
        table = self._get_table(DataShape(len(samples), has_means, is_fixed, tuple(counts)))
        if not samples[0].has_means and (
            table.has_means or "intercepts" in self._specification.equal
        ):
            raise InputError("The model has intercepts, so a covariance matrix needs means= too.")
        return table

    def _get_table(self, shape: DataShape) -> Table:
        if shape not in self._tables:
            self._tables[shape] = self._specification.build_table(shape)
        return self._tables[shape]

    def _build_parameters(
        self, data: Any, priors: Any, n: Any = None, means: Any = None
    ) -> "Parameters":
        from jaxbayes.structural.bayes.ordinal_priors import OrdinalParameters
        from jaxbayes.structural.bayes.priors import TableParameters

        if self._cluster is not None:
            raise InputError(
                "The posterior takes the rows as independent, so it cannot allow for cluster=. "
                "Use fit(), or jb.bootstrap of a fit."
            )
        samples = self._read_data(data, n, means, "fiml", "fiml")
        if self._estimator == "WLSMV":
            self._resolve_estimator(samples)
        table = self._get_sample_table(samples, samples[0].has_means)
        parameter_type = OrdinalParameters if table.ordinal_indices else TableParameters
        return parameter_type(table, samples, priors)


def _warn_if_few_clusters(samples: list[Sample], parameter_count: int) -> None:
    """The scores sum to zero, so those of G clusters span at most G − 1 dimensions."""
    cluster_count = sum(x.clusters.max() + 1 for x in samples if x.clusters is not None)
    if cluster_count <= parameter_count:
        warn(
            f"cluster= has {cluster_count} clusters for {parameter_count} free parameters, so the "
            f"cluster-robust covariance is singular, and the standard errors and the scaled test "
            f"are unreliable. Fit fewer parameters, or model a few clusters with group=."
        )


def _match_stored_parameters(table: Table, record: Manifest) -> Table:
    """The table with the free parameters of a stored fit, which may be from an earlier release."""
    position, rows = record["position"], list(table.rows)
    for k, (row, parameter) in enumerate(zip(table.rows, table.parameter_index, strict=True)):
        first_name = table.free_names[parameter] if parameter >= 0 else None
        if row.name in position and row.name != first_name:
            rows[k] = row._replace(value=None, label=None)
        elif first_name is not None and first_name not in position:
            rows[k] = row._replace(value=record["estimate"][row.name])
    return replace(table, rows=tuple(rows))
