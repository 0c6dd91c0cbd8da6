"""`unmix compare`: train a sweep of dictionaries, score them all, and say which differ."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from unmix.chat.options import ChatOptions
from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_disk, require_memory
from unmix.core.options import as_seed
from unmix.evals.points import UNTRAINED, Design
from unmix.inputs import pretrained
from unmix.inputs.model import Model
from unmix.inputs.sources import Src
from unmix.reports.comparison import Comparison
from unmix.reports.forecast import Forecast
from unmix.studies import forecast
from unmix.studies.exam import Exam, Runs
from unmix.studies.folder import Device, RunFolder
from unmix.studies.job import Job
from unmix.studies.material import FromText
from unmix.studies.options import (
    DataOptions,
    EvalOptions,
    SweepOptions,
    TrainOptions,
)
from unmix.studies.plan import Plan
from unmix.studies.report import report_comparison, trained_points
from unmix.studies.survey import survey_together
from unmix.studies.sweep import Sweep, point

UNTRAINED_MODEL = "untrained-model"


def compare(
    model: str | Path | Model,
    text: Src,
    *,
    out: str | Path,
    dry_run: bool = False,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Comparison | Forecast:
    """Compare recipes at equal L0, with sanity checks of the scores and with baselines.

    `options` are the flags of `unmix compare`; recipe, l0, width, tokens and site take lists.
    The same call again continues, and trains only the dictionaries that `out` does not have yet.
    """
    data, home = DataOptions.take(options), RunFolder(out)
    scoring, chat = EvalOptions.take(options), ChatOptions.take(options)
    wanted, seed = SweepOptions(**options), as_seed(seed)
    home.check_writable()
    source = FromText(model, text, device, data, wanted.output_site or wanted.site or [None])
    sweep, model, exam = Sweep(wanted, source, seed), source.model, None
    job = Job(source, home, sweep.plans)
    if dry_run:
        return forecast.training(job, job.budget.short_survey * ("scores" not in wanted.skip))
    job.check()
    if "scores" not in wanted.skip:
        job.budget.check_survey(home.path)
        exam = Exam(scoring, chat, home, seed, model.device, comparing=True)
        exam.check(model)
        exam.judge.check()
    if sweep.untrained:
        size = model.nbytes
        what = "The untrained model", "Pass --skip untrained."
        require_memory(size, model.device, *what)
        require_disk(size, home.path, *what)

    with home.writing():
        points, failures = list(sweep.points.values()), job.run()
        if sweep.untrained:
            blank = FromText(_untrained(home, model, seed), text, None, data)
            plan = Plan.of(TrainOptions(**sweep.untrained), blank, seed)
            points.append(point(replace(plan, name=UNTRAINED), "baseline", blank))
            if failure := Job(blank, RunFolder(home.path / points[-1].folder), {"": plan}).run():
                failures[points[-1].name] = failure[""]
            del blank
        store.save_json(home.design, Design(model.id.short, source.name, seed, points, failures))
        return conclude(home, exam, model)


def conclude(home: RunFolder, exam: Exam | None, model: str | Path | Model | None) -> Comparison:
    """Survey and score what is trained, and write the reports."""
    with home.writing():
        design = store.load_json(home.design, Design)
        if not any(point.role == "recipe" for point in trained_points(home, design)):
            raise UnmixError(
                f"No dictionary in {home.path} trained. {min(design.failures.values())}"
            )
        if exam:
            exam.give(runs := surveyed(home, model, exam.device))
            for cache in {run.cache for run in runs}:
                shutil.rmtree(cache, ignore_errors=True)
            home.claim("eval", {"file": exam.file}, has_work=False)
        return report_comparison(home, home.report)


def surveyed(home: RunFolder, model: str | Path | Model | None, device: Device) -> Runs:
    """A comparison's trained runs with their models, after surveying those that need it."""
    design, found = store.load_json(home.design, Design), dict[RunFolder, Model]()
    done = trained_points(home, design)
    for untrained, where in ((False, model), (True, home.path / UNTRAINED_MODEL)):
        if runs := [run for p, run in done.items() if (p.recipe == UNTRAINED) == untrained]:
            loaded = runs[0].load_model(where, device, whole=False)
            survey_together(runs, loaded, design.seed)
            found |= dict.fromkeys(runs, loaded)
    return found


def _untrained(home: RunFolder, model: Model, seed: int) -> Model:
    """Saved, since another release of `transformers` may draw other weights from the same seed."""
    folder = home.path / UNTRAINED_MODEL
    if not folder.exists():
        pretrained.save(pretrained.untrained(model.module, seed), model.tokenizer.wrapped, folder)
    return Model.load(
        folder, device=model.device, dtype=model.module.dtype, bos=model.tokenizer.bos
    )
