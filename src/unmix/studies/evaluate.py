"""`unmix eval`: score how interpretable a run's latents are."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unmix.chat.options import ChatOptions
from unmix.chat.spending import Quote
from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.options import count
from unmix.evals.interpretability import Questionnaire
from unmix.evals.misses import SecondLook, sample_misses
from unmix.evals.scores import Evaluation
from unmix.evals.trial import Features
from unmix.inputs.model import Model
from unmix.judges import prompts
from unmix.judges.file import Unanswered, Waiting
from unmix.judges.language import ChatJudge
from unmix.judges.question import Judge, Question
from unmix.reports.comparison import Comparison
from unmix.studies.compare import conclude, surveyed
from unmix.studies.exam import Exam
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import MAX_QUESTIONS, EvalOptions
from unmix.surveys.survey import Survey

MISSES = 20  # for each eval: about an hour of a person's time in all


def evaluate(
    folder: str | Path,
    *,
    misses: bool = False,
    dry_run: bool = False,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Evaluation | Comparison | SecondLook | Quote | Waiting:
    """Run the sort and contrastive evals on the dictionary and on its random baseline.

    `options` are the flags of `unmix eval`, such as judge, pairs, questions and max_cost. Each
    combination of judge, pairs, questions and seed is stored on its own, and read back if asked
    for again, unless the judge left questions unanswered. On the folder of a comparison, this
    scores every dictionary in it and writes its report again.

    `misses` asks only a sample of what the latest eval got wrong. `dry_run` returns the estimated
    cost. A `file:` judge returns `Waiting` until its file has answers.
    """
    scoring, run = EvalOptions.take(options), RunFolder(folder)
    chat, comparing = ChatOptions(**options), run.design.exists() and not misses
    where = model.device if isinstance(model, Model) else device
    if not comparing:
        run.require_model()
        run.require(run.surveys[0], "survey")
    exam = Exam(scoring, chat, run, seed, where, comparing=comparing)
    try:
        with run.writing():
            if misses:
                number = count(scoring.questions or MISSES, "questions", MAX_QUESTIONS)
                return _second_look(run, exam.judge, number, exam.paper.seed, dry_run)
            if dry_run:
                runs = surveyed(run, model, where) if comparing else {run: model}
                return _quote(exam.judge, exam.questions(runs))
            if comparing:
                return conclude(run, exam, model)
            exam.give({run: model})
            return run.evaluations()[0]
    except Unanswered as stop:
        return stop.waiting


def _second_look(
    run: RunFolder, judge: Judge, number: int, seed: int, dry_run: bool
) -> SecondLook | Quote:
    if not (evaluations := run.evaluations()):
        raise UnmixError(f"{run.path} has no misses yet. Run `unmix eval` without --misses first.")
    trials = sample_misses(evaluations[0], number, seed)
    form = Questionnaire(trials, Features(Survey.load(run.path)), swap=False, blind=False)
    if not form.questions:
        raise UnmixError(f"The judge {evaluations[0].judge} missed nothing.")
    if dry_run:
        return _quote(judge, form.questions)
    judge.prepare(form.questions)
    tasks = form.ask(judge, seed)
    scores = {name: task.accuracy() for name, task in tasks.items()}
    found = SecondLook(judge.name, evaluations[0].judge, scores, tasks)
    name = store.file_name(judge.name, (judge.identity, trials))
    store.save_json(run.misses / f"{name}.json", found)
    return found


def _quote(judge: Judge, questions: Iterable[Question]) -> Quote:
    if isinstance(judge, ChatJudge):
        return judge.chat.quote(map(prompts.prompt, questions))
    return Quote(judge.name, sum(1 for _ in questions), 0, 0, 0, 0.0, 0.0)
