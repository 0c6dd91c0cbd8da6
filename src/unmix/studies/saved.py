"""Edits and directions, from wherever a command has saved them."""

from dataclasses import replace
from pathlib import Path

from unmix.core import direction as directions
from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.direction import Direction
from unmix.core.edits import Ablate, Add, At, Clamp, Edit, Erase, Together
from unmix.core.errors import UnmixError
from unmix.core.options import from_file
from unmix.inputs.model import Model
from unmix.probes.probe import Probe
from unmix.studies.folder import RunFolder
from unmix.studies.steer_options import finite
from unmix.surveys.survey import Survey

Saved = str | Path | Edit | Direction | Probe


def clamp(folder: str | Path, latent: int) -> tuple[Clamp, list[str]]:
    """The latent at its maximum in the run's survey, and the tokens that it fires on."""
    found, survey = Clamp(Dictionary.load(folder, "cpu"), latent), Survey.load(folder)
    if not (maximum := float(survey.maximum[latent])):
        raise UnmixError(f"Latent {latent} never fired in the survey, so it has no maximum.")
    return replace(found, maximum=maximum), survey.fires_on(latent)


def load_edit(given: Saved, latent: int | None, positive: str | None) -> Edit:
    """A saved edit; a direction or a probe's, to add; or a run's latent, to clamp at its
    maximum."""
    if isinstance(given, str) and ".py:" in given:
        if not isinstance(given := from_file(name := given, "edit"), Edit | Direction):
            raise UnmixError(f"{name} must be an edit or a direction, such as unmix.Apply(...).")
    if isinstance(given, str | Path):
        if (folder := RunFolder(given)).probing.exists():
            given = Probe.load(given)
        elif folder.training.exists():
            if latent is None:
                raise UnmixError(
                    f"{given} holds a dictionary. Name one of its latents with --latent."
                )
            given = clamp(given, latent)[0]
        else:
            file = folder.path / directions.FILE
            given = Edit.load(file if file.exists() else given)
    if isinstance(given, Probe):
        given = given.direction(positive)
    return given if isinstance(given, Edit) else Add(given)


def scaled(edit: Edit, strength: float) -> Edit:
    finite(strength)
    return edit if strength == 1 else edit.scaled(strength)


def unlimited(edit: Edit) -> list[Edit]:
    """Its parts, without their limits to positions, and with a clamp as an addition."""
    if isinstance(edit, Together):
        return [part for one in edit.edits for part in unlimited(one)]
    if isinstance(edit, Clamp):
        return [Add(edit.dictionary[i], edit.strength * edit.maximum) for i in edit.latents]
    return unlimited(edit.edit) if isinstance(edit, At) else [edit]


def directions_of(edit: Edit) -> list[Direction]:
    found = []
    for part in unlimited(edit):
        if not isinstance(part, Add | Ablate | Erase):
            raise UnmixError(f"{type(part).__name__} has no one direction.")
        found.append(part.direction)
    return found


def load_direction(given: Saved, latent: int | None, positive: str | None) -> Direction:
    first, *others = directions_of(load_edit(given, latent, positive))
    if others:
        raise UnmixError(f"That edit has {1 + len(others)} directions, and this takes one.")
    if not first.write.any():
        raise UnmixError("That direction is zero.")
    return first


def identity(direction: Direction, model: Model) -> str:
    """A digest of a direction, after checking that it is for this model, site and width."""
    with model.edit(edit := Add(direction)):
        model.width(edit.where)
    return store.file_name(
        "", (str(direction.site), direction.write.tolist(), direction.read.tolist())
    )
