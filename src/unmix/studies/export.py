"""`unmix export`: a dictionary, its findings or an edit, in another program's format."""

from pathlib import Path

from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.edits import At, Clamp, Edit
from unmix.core.errors import UnmixError
from unmix.core.formats import saelens
from unmix.core.hardware import require_disk
from unmix.core.options import one_of
from unmix.inputs import pretrained
from unmix.inputs.model import Model
from unmix.reports import parquet
from unmix.reports.steering import Exported
from unmix.steering import export as weights
from unmix.studies.folder import Device, RunFolder
from unmix.studies.saved import Saved, directions_of, load_edit, scaled, unlimited
from unmix.surveys.survey import Survey


def export(
    saved: Saved | Dictionary,
    /,
    *,
    format: str,
    out: str | Path,
    latent: int | None = None,
    positive: str | None = None,
    strength: float = 1.0,
    model: str | Path | Model | None = None,
    device: Device = None,
) -> Exported:
    """Write a dictionary for "saelens", or a run's findings as "parquet"; or a model with an
    edit's direction "ablated" from its weights, or the edit as a "gguf" control vector."""
    one_of(format, "format", ("saelens", "parquet", "ablated", "gguf"))
    if (path := Path(out).expanduser()).exists():
        raise UnmixError(f"{path} exists already. Give --out a new name.")
    whole = format in ("saelens", "parquet")
    if whole and (latent, positive, strength) != (None, None, 1):
        raise UnmixError(f"--format {format} writes every latent as it is, and takes no edit.")
    try:
        if format == "saelens" and isinstance(saved, str | Path | Dictionary):
            notes = _saelens(saved, path)
        elif format == "parquet" and isinstance(saved, str | Path):
            notes = _parquet(RunFolder(saved), path)
        elif whole or isinstance(saved, Dictionary):
            raise UnmixError(f"A {type(saved).__name__} cannot be written as {format}.")
        else:
            edit = scaled(load_edit(saved, latent, positive), strength)
            notes = (_ablated if format == "ablated" else _gguf)(
                edit, _model(edit, model, device), path
            )
    except OSError as error:
        raise UnmixError(f"Cannot write {path}: {error}") from error
    return Exported(path.resolve(), format, notes)


def _saelens(saved: str | Path | Dictionary, path: Path) -> list[str]:
    dictionary = saved if isinstance(saved, Dictionary) else Dictionary.load(saved, "cpu")
    with store.atomic_folder(path) as scratch:
        saelens.write(dictionary.exported(), scratch)
    notes = ["Load it with sae_lens.SAE.load_from_disk, and its model with no weight processing."]
    if cutoff := dictionary.origin.cutoff:
        notes.append(f"It never saw BOS or norms above {cutoff:.4g}, which SAELens does not skip.")
    return notes


def _parquet(run: RunFolder, path: Path) -> list[str]:
    run.require(run.surveys[0], "survey")
    with store.atomic_folder(path) as scratch:
        parquet.write(Survey.load(run.path), run.label_sets(), scratch)
    return [f"It holds {', '.join(f'{name}.parquet' for name in parquet.COLUMNS)}."]


def _model(edit: Edit, model: str | Path | Model | None, device: Device) -> Model:
    if model is not None:
        return Model.of(model, device)
    if not (was := next(filter(None, (part.model for part in unlimited(edit))), None)):
        raise UnmixError("This edit does not say which model it is for. Pass --model.")
    return Model.recorded(was, True, None, device)


def _ablated(edit: Edit, model: Model, path: Path) -> list[str]:
    require_disk(1.5 * model.nbytes, path, "The model", "Give --out a place with more room.")
    pretrained.save(weights.ablated(model, directions_of(edit)), model.tokenizer.wrapped, path)
    return ["Load it with transformers as any other model. Its embeddings are untied."]


def _gguf(edit: Edit, model: Model, path: Path) -> list[str]:
    weights.write_gguf(model, weights.control_vectors(model, unlimited(edit)), path)
    notes = ["Pass it to llama.cpp's --control-vector; the strength is folded in."]
    if any(isinstance(part, At | Clamp) for part in edit.parts(list)):
        notes.append("It adds at every position, and never clamps, unlike the edit.")
    return notes
