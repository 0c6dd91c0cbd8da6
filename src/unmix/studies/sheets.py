"""The folder of a study that is done in one step: its settings, its result and its page."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from unmix.core import store
from unmix.inputs.model import Model
from unmix.reports.sheet import Sheet
from unmix.studies.folder import RunFolder
from unmix.studies.report import load_sheet, report_sheet

S = TypeVar("S", bound=Sheet)


def study(
    step: str,
    settings: dict[str, Any],
    out: str | Path | None,
    work: Callable[[RunFolder], S],
    model: Model | None = None,
) -> S:
    """Do the work, unless the folder holds its result. By default it is named for the settings."""
    if model:
        settings = settings | {"model": model.identity}
    run = RunFolder(out or Path("runs", store.file_name(step, settings)))
    with run.writing():
        run.claim_study(step, settings, has_work=run.result.exists())
        if not run.result.exists():
            found = work(run)
            store.save_json(run.result, {"kind": type(found).__name__, **store.plain(found)})
        return replace(load_sheet(run), report=report_sheet(run, run.report))  # type: ignore[return-value]


def named(given: Any, otherwise: str) -> str:
    """For a title: the name of a file, or of the first of some."""
    given = given[0] if isinstance(given, list) and given else given
    return Path(given).name if isinstance(given, str | Path) else getattr(given, "name", otherwise)
