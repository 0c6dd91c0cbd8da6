"""`unmix report`: one HTML file for whatever steps a run has finished."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from urllib.parse import quote

from unmix.core import store
from unmix.core.display import progress, track
from unmix.core.errors import UnmixError
from unmix.evals.misses import SecondLook
from unmix.evals.points import Design, Measured, Point
from unmix.evals.scores import Evaluation
from unmix.reports import browser, comparison_page, probe_page, steer_page
from unmix.reports.comparison import Comparison
from unmix.reports.monitoring import Monitoring
from unmix.reports.page import render
from unmix.reports.probing import Probing
from unmix.reports.results import Training
from unmix.reports.sheet import Sheet
from unmix.reports.steering import Steering
from unmix.studies.folder import RunFolder
from unmix.surveys.survey import Survey

# The module of each kind of result.json. The names are part of the file format.
SHEETS = {
    "Patching": "patching",
    "Attributed": "patching",
    "Audit": "audit",
    "Recovery": "recovery",
}
SHEETS |= dict.fromkeys(["Worked", "Sparsity", "Phases", "Plateaus"], "toys")
SHEETS |= dict.fromkeys(["WordShapes", "FoundShapes", "ConceptShapes"], "shapes")


def report(folder: str | Path, *, out: str | Path | None = None) -> Path:
    """Write report.html in any command's folder, or the file `out`. Needs no model."""
    run = RunFolder(folder)
    path = Path(out).expanduser() if out else run.report
    if path.suffix.lower() not in (".html", ".htm"):
        raise UnmixError(f"The report is HTML, so --out must end in .html, unlike {path}.")
    if run.design.exists():
        return report_comparison(run, path).report
    if run.probing.exists():
        return report_probe(run, path)
    if run.steering.exists():
        return report_steering(run, path)
    if run.result.exists():
        return report_sheet(run, path)
    run.require(run.training, "train")
    with run.writing(), progress("Writing the report", None):
        surveys = [Survey.load(file) for file in run.surveys] if run.surveys[0].exists() else []
        looks = [store.load_json(file, SecondLook) for file in sorted(run.misses.glob("*.json"))]
        found = browser.Findings(
            surveys, run.evaluations(), looks, run.label_sets(), run.explained()
        )
        beside = None
        if surveys and surveys[0].width > browser.INLINE:
            data, total = path.with_name(f"{path.stem}-data"), surveys[0].width // browser.SHARD + 3
            for name, packed in track(browser.shards(found), "  feature pages", total):
                _write(data / f"{name}.js", [browser.as_script(name, packed)])
            beside = quote(data.name)
        _write(path, render(Training.load(run.training), found, beside))
    return path.resolve()


def report_probe(run: RunFolder, path: Path) -> Path:
    with run.writing():
        watched = store.load_json(run.monitoring, Monitoring) if run.monitoring.exists() else None
        _write(path, probe_page.render(store.load_json(run.probing, Probing), watched))
    return path.resolve()


def report_steering(run: RunFolder, path: Path) -> Path:
    with run.writing():
        _write(path, steer_page.render(store.load_json(run.steering, Steering)))
    return path.resolve()


def load_sheet(run: RunFolder) -> Sheet:
    if (kind := store.load_json(run.result, dict).get("kind")) not in SHEETS:
        raise UnmixError(f"{run.result} is from a newer unmix. Upgrade unmix to open it.")
    return store.load_json(
        run.result, getattr(import_module(f"unmix.reports.{SHEETS[kind]}"), kind)
    )


def report_sheet(run: RunFolder, path: Path) -> Path:
    with run.writing():
        _write(path, load_sheet(run).page(run.path, quote(_way(path, run).as_posix())))
    return path.resolve()


def _way(page: Path, run: RunFolder) -> Path:
    return Path(os.path.relpath(run.path.resolve(), page.resolve().parent))


def trained_points(home: RunFolder, design: Design) -> dict[Point, RunFolder]:
    runs = {point: RunFolder(home.path / point.folder) for point in design.points}
    return {point: run for point, run in runs.items() if run.training.exists()}


def report_comparison(home: RunFolder, path: Path) -> Comparison:
    """Also writes each dictionary's own report, and the figures and tables as files."""
    with home.writing():
        design, latest = store.load_json(home.design, Design), home.settings("eval").get("file")
        runs, measured = trained_points(home, design), []
        for point, run in track(runs.items(), "Writing reports", len(runs)):
            inputs = run.record, run.training, *run.surveys, *run.path.glob("*/*.json")
            if _changed(run.report) < max(map(_changed, inputs)):
                report(run.path)
            found, file = Training.load(run.training), run.evals / (latest or "")
            scored = store.load_json(file, Evaluation) if file.is_file() else None
            fidelities = found.heldout, found.heldout_baseline
            measured.append(
                Measured(point, *fidelities, found.missed_l0, found.coefficient, scored)
            )
        result = Comparison.of(design, measured, path.resolve())
        for name, rows in result.spreadsheets().items():
            _write(home.path / "tables" / f"{name}.csv", [comparison_page.as_csv(rows)])
        _write(path, comparison_page.render(result, _way(path, home), home.path / "figures"))
    return result


def _changed(file: Path) -> float:
    return file.stat().st_mtime if file.exists() else 0


def _write(path: Path, pieces: Iterable[str]) -> None:
    with store.atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        file.writelines(pieces)
