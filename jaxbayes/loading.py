"""`load`: any result from its file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxbayes.data.appending import copy_raw_data
from jaxbayes.errors import InputError, issue_recorded_warning, warn
from jaxbayes.likelihood.batch_fit import BatchFit, restore_batch_fit
from jaxbayes.likelihood.batch_search import warn_of_failures
from jaxbayes.likelihood.fit import ModelFit
from jaxbayes.memory import require_memory
from jaxbayes.model import LogDensity, Model, ModelLike
from jaxbayes.model.raw_data import validate_raw_data
from jaxbayes.results import checkpoints, fit_files
from jaxbayes.results.batch_draws import BatchDraws, attach_batch_model, warn_of_unconverged
from jaxbayes.results.context import Context
from jaxbayes.results.draws import Draws, attach_model
from jaxbayes.results.files import FilePath, read_draws
from jaxbayes.results.fit import Fit
from jaxbayes.results.manifest import Manifest, decode_context
from jaxbayes.results.reference import ModelMismatchError
from jaxbayes.results.stored_fit import StoredFit
from jaxbayes.structural import SEM, FactorAnalysis, SimultaneousEquations
from jaxbayes.structural.bayes.draws import attach_row_model
from jaxbayes.structural.bayes.row_model import RowModel

type StructuralModel = SEM | FactorAnalysis | SimultaneousEquations

STRUCTURAL_MODELS: dict[str, type[StructuralModel]] = {
    "SEM": SEM,
    "FactorAnalysis": FactorAnalysis,
    "SimultaneousEquations": SimultaneousEquations,
}


def load(path: FilePath, model: ModelLike | StructuralModel | None = None, data: Any = None) -> Any:
    """Read the `Draws` or the `Fit` that `save` wrote, or the draws of a checkpoint.

    No code in the file is run.

    Args:
        path: The file.
        model: The model that produced it. It is needed for whatever evaluates the model, such as
            `predict`, `to_arviz(log_likelihood=True)` and profile intervals. The data come from the
            file. The file of a structural fit holds its model too.
        data: The data of the fit, before the model's `prepare`. A file holds only prepared data, so
            a model with `prepare` needs these to predict new rows. A converted NumPyro model needs
            them if an argument was neither a number nor a plain array.

    Raises:
        InputError: The file is incomplete or has a newer format; or `model` differs from the one
            that produced it, in its log density, derived values or labels; or `data` do.

    Warns:
        ConvergenceWarning: The call that produced the result gave one, or a checkpoint lacks draws.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        magic = file.read(len(checkpoints.MAGIC))
    is_checkpoint = checkpoints.is_checkpoint(magic)
    byte_count = path.stat().st_size * (checkpoints.READ_COPY_COUNT if is_checkpoint else 1)
    require_memory(byte_count, f"the contents of {path}", "Open it where more memory is free.")
    if magic.startswith(fit_files.MAGIC):
        manifest = fit_files.read_fit(path)
        if data is not None and manifest["type"] == "model":
            model = _bind_data(decode_context(manifest["context"], manifest["data"]), model, data)
        return _restore_fit(manifest, model)
    record = (checkpoints.read_checkpoint if is_checkpoint else read_draws)(path)
    if data is not None:
        model = _bind_data(record.context, model, data)
    draws = _attach_model((BatchDraws if record.context.batch else Draws)(*record), model)
    if isinstance(draws, BatchDraws):
        warn_of_unconverged(draws.status, draws.message)
    issue_recorded_warning(draws.attrs)
    return draws


def _bind_data(
    context: Context, model: ModelLike | StructuralModel | None, data: Any
) -> LogDensity:
    """The density of the stored data, which keeps the raw `data` that they were prepared from."""
    if not isinstance(model, Model) or context.batch:
        raise InputError("data= needs a jb.Model, and the result of a single data set.")
    model, data, _ = model.joint.bind_data(data, None)
    target = context.bind_model(model)
    validate_raw_data(target, model, data)
    return replace(target, raw_data=copy_raw_data(data))


def _attach_model(draws: Draws, model: ModelLike | StructuralModel | None) -> Draws:
    if model is None:
        return draws
    if isinstance(draws, BatchDraws):
        return attach_batch_model(draws, _require_density_model(model))
    if isinstance(model, RowModel):
        return attach_row_model(draws, model)
    return attach_model(draws, _require_density_model(model))


def _restore_fit(record: Manifest, model: ModelLike | StructuralModel | None) -> Fit | BatchFit:
    if record["type"] == "model":
        if model is None:
            fit: Fit = StoredFit(record)
        else:
            fit = ModelFit.from_record(record, _require_density_model(model))
        if fit.status == "not converged":
            warn(fit.message)
        return fit
    if record["type"] == "batch":
        batch = restore_batch_fit(record, None if model is None else _require_density_model(model))
        warn_of_failures({**record["columns"], "status": batch.status, "message": batch.message})
        return batch
    if record["type"] == "regression":
        from jaxbayes.regression.regression import restore_fit  # It imports pandas and formulaic.

        return restore_fit(record, model)
    if record["type"] not in STRUCTURAL_MODELS:
        raise InputError(f"The file holds a fit of type {record['type']!r}. Upgrade jaxbayes.")
    stored = STRUCTURAL_MODELS[record["type"]](**record["arguments"])
    if model is not None and not (
        isinstance(model, type(stored)) and model._get_identity() == stored._get_identity()
    ):
        raise ModelMismatchError(f"the file holds a jb.{record['type']} of {record['arguments']}")
    fit = stored._restore_fit(record)
    if fit.message and fit.status != "boundary":
        warn(fit.message)
    return fit


def _require_density_model(model: ModelLike | StructuralModel) -> ModelLike:
    if isinstance(model, SEM | FactorAnalysis | SimultaneousEquations):
        raise InputError(f"This file needs a jb.Model. Pass {type(model).__name__}.model(frame).")
    return model
