"""Both evals, asked of a dictionary and of its random baseline in the same way."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.stats import share
from unmix.evals.contrastive import contrastive_trials
from unmix.evals.pairs import Pair
from unmix.evals.scores import Controls, Evaluation, Task, compare
from unmix.evals.sort import Sort
from unmix.evals.trial import Features, Trial
from unmix.inputs.activations import Captured
from unmix.judges.question import Judge
from unmix.surveys.firings import Firings
from unmix.surveys.survey import Survey


def score(
    dictionaries: Sequence[Dictionary],
    surveys: Sequence[Survey],
    heldout: Captured,
    judge: Judge,
    *,
    pairs: Sequence[Pair],
    pairs_name: str,
    questions: int,
    seed: int,
) -> Evaluation:
    """`dictionaries` and `surveys` hold the trained one first and the baseline second."""
    model, features = heldout.model, [Features(survey) for survey in surveys]
    contrastive = contrastive_trials(model, dictionaries, features, pairs, questions, seed)
    found = Firings.of(dictionaries, track(heldout, "Finding queries", len(heldout)))
    tasks, too_rare = [], []
    for known, firings, contrasts in zip(features, found, contrastive, strict=True):
        sort = Sort(known, firings, model.tokenizer)
        drawn = {
            "sort_random": sort.trials(questions, seed, nearest=False),
            "sort_nearest": sort.trials(questions, seed, nearest=True),
            "contrastive": contrasts,
        }
        tasks.append(_ask(judge, known, drawn, seed))
        too_rare.append(share(int((~sort.askable).sum()), len(sort.askable)))
    scores, baseline, gain = compare(tasks)
    controls = [{name: Controls.of(task) for name, task in side.items()} for side in tasks]
    return Evaluation(
        judge=judge.name,
        judge_description=judge.description,
        pairs=pairs_name,
        seed=seed,
        scores=scores,
        baseline=baseline,
        gain=gain,
        too_rare=too_rare[0],
        baseline_too_rare=too_rare[1],
        controls=controls[0],
        baseline_controls=controls[1],
        tasks=tasks[0],
        baseline_tasks=tasks[1],
    )


def _ask(
    judge: Judge, features: Features, drawn: dict[str, tuple[list[Trial], int]], seed: int
) -> dict[str, Task]:
    questions = [features.question(trial) for trials, _ in drawn.values() for trial in trials]
    order = np.random.default_rng([seed, 3]).permutation(len(questions))  # answers alternate
    verdicts = judge([questions[i] for i in order])
    if len(verdicts) != len(questions) or any(v.choice not in (1, 2, None) for v in verdicts):
        raise UnmixError(f"The judge {judge.name} must give one verdict a question: 1, 2 or None.")
    rest = (verdicts[i] for i in order.argsort())
    return {
        name: Task(trials, list(islice(rest, len(trials))), skipped)
        for name, (trials, skipped) in drawn.items()
    }
