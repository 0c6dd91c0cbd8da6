"""`unmix report`: one HTML file for whatever steps a run has finished."""

from pathlib import Path

from unmix.core import store
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.evals.scores import Evaluation
from unmix.reports.page import render
from unmix.reports.results import Training
from unmix.studies.folder import RunFolder
from unmix.surveys.survey import Survey


def report(folder: str | Path, *, out: str | Path | None = None) -> Path:
    """Write report.html in the run folder, or the file `out`. Needs neither model nor text."""
    run = RunFolder(folder)
    run.require(run.training, "train")
    path = Path(out).expanduser() if out else run.report
    if path.suffix.lower() not in (".html", ".htm"):
        raise UnmixError(f"The report is HTML, so --out must end in .html, unlike {path}.")
    with run.writing(), progress("Writing the report", None):
        surveys = [Survey.load(file) for file in run.surveys] if run.surveys[0].exists() else []
        latest = run.settings("eval").get("file")
        files = sorted(run.evals.glob("*.json"), key=lambda file: (file.name != latest, file.name))
        evaluations = [store.load_json(file, Evaluation) for file in files]
        with store.atomic(path) as scratch, scratch.open("w", encoding="utf-8") as page:
            page.writelines(render(Training.load(run.training), surveys, evaluations))
    return path.resolve()
