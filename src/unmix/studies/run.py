"""`unmix run`: train, survey, evaluate and report."""

from pathlib import Path
from typing import Any

from unmix.inputs.model import Model
from unmix.inputs.sources import Src
from unmix.judges.question import Judge
from unmix.reports.results import Run
from unmix.studies.evaluate import Exam
from unmix.studies.folder import Device
from unmix.studies.material import FromText
from unmix.studies.options import EvalOptions, TrainOptions
from unmix.studies.report import report
from unmix.studies.survey import survey
from unmix.studies.train import Job


def run(
    model: str | Path | Model,
    text: Src,
    *,
    out: str | Path,
    judge: str | Judge = EvalOptions.judge,
    pairs: str | Path | None = None,
    questions: int | str = EvalOptions.questions,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Run:
    """From a model and some text to scored, browsable features. `options` are those of `train`.

    Every step's input is checked before the first begins. The same call again continues.
    """
    job = Job(model, text, None, out, seed, device, TrainOptions(**options))
    assert isinstance(job.input, FromText)
    model = job.input.model
    job.budget.check_survey(job.folder.path)
    exam = Exam(judge, pairs, questions, seed, model.device)
    exam.check(model)

    training = job.run()
    survey(out, model=model, seed=seed)
    evaluation = exam.give(job.folder, model)
    return Run(training, evaluation, report(out))
