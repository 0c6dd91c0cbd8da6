"""`unmix eval`: score how interpretable a run's latents are."""

from pathlib import Path

from unmix.core.hardware import pick_device
from unmix.evals.scores import Evaluation
from unmix.inputs.model import Model
from unmix.judges.question import Judge
from unmix.reports.comparison import Comparison
from unmix.studies.compare import conclude
from unmix.studies.exam import Exam
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import EvalOptions


def evaluate(
    folder: str | Path,
    *,
    judge: str | Judge = EvalOptions.judge,
    pairs: str | Path | None = None,
    questions: int | str | None = EvalOptions.questions,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
) -> Evaluation | Comparison:
    """Run the sort and contrastive evals on the dictionary and on its random baseline.

    Each combination of judge, pairs, questions and seed is stored on its own, and read back if
    asked for again, unless the judge left questions unanswered. On the folder of a comparison,
    this scores every dictionary in it and writes its report again.
    """
    run = RunFolder(folder)
    where = model.device if isinstance(model, Model) else pick_device(device)
    if run.design.exists():
        return conclude(run, Exam(judge, pairs, questions, seed, where, comparing=True), model)
    run.require_model()
    run.require(run.surveys[0], "survey")
    return Exam(judge, pairs, questions, seed, where).give(run, model)
