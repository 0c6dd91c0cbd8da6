"""`unmix run`: train, survey, evaluate and report."""

from pathlib import Path
from typing import Any

from unmix.chat.options import ChatOptions
from unmix.core import ranks
from unmix.inputs.model import Model
from unmix.inputs.sources import Src
from unmix.reports.forecast import Forecast
from unmix.reports.results import Run
from unmix.studies import forecast
from unmix.studies.exam import Exam
from unmix.studies.folder import Device
from unmix.studies.material import FromText
from unmix.studies.options import EvalOptions
from unmix.studies.report import report
from unmix.studies.survey import survey
from unmix.studies.train import finish, prepare


def run(
    model: str | Path | Model,
    text: Src,
    *,
    out: str | Path,
    dry_run: bool = False,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Run | Forecast:
    """From a model and some text to scored, browsable features.

    `options` are those of `train` and `evaluate`. Every step's input is checked before the first
    begins. The same call again continues.
    """
    scoring, chat = EvalOptions.take(options), ChatOptions.take(options)
    job = prepare(model, text, None, out, device, {"": {}}, options | {"seed": seed})
    assert isinstance(job.source, FromText)
    model = job.source.model
    if dry_run:
        return forecast.training(job, job.budget.survey)
    job.check()
    job.budget.check_survey(job.home.path)
    exam = Exam(scoring, chat, job.home, seed, model.device)
    exam.check(model)
    exam.judge.check()

    training = finish(job)
    survey(out, model=model, seed=seed)

    def conclude() -> Run:
        with job.home.writing():
            exam.give({job.home: model})
        return Run(training, job.home.evaluations()[0], report(out))

    with ranks.together():
        return ranks.led(conclude)
