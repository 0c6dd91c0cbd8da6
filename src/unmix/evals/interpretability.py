"""Both evals, asked of a dictionary and of its random baseline in the same way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.stats import Estimate, share
from unmix.evals.contrastive import contrastive_trials
from unmix.evals.fidelity import DENSE
from unmix.evals.pairs import Pair
from unmix.evals.scores import Controls, Evaluation, Task, compare
from unmix.evals.sort import Sort
from unmix.evals.trial import Features, Trial
from unmix.inputs.activations import Captured
from unmix.judges.question import Judge
from unmix.surveys.firings import Firings
from unmix.surveys.survey import Survey


@dataclass(frozen=True)
class Answers:
    """What the judge made of one dictionary."""

    tasks: dict[str, Task]
    dense_tasks: dict[str, Task]
    too_rare: Estimate


@dataclass(frozen=True)
class Paper:
    """What to ask. `dense` adds a fifth as many sort questions on which a dense latent fires."""

    pairs: Sequence[Pair]
    pairs_name: str
    questions: int
    seed: int
    dense: bool = False

    def answers(
        self,
        dictionaries: Sequence[Dictionary],
        surveys: Sequence[Survey],
        heldout: Captured,
        judge: Judge,
    ) -> Iterator[Answers]:
        """For each of several dictionaries of one origin. None depends on the others."""
        model, features = heldout.model, [Features(survey) for survey in surveys]
        count, seed = self.questions, self.seed
        contrastive = contrastive_trials(model, dictionaries, features, self.pairs, count, seed)
        found = Firings.of(dictionaries, track(heldout, "Finding queries", len(heldout)))
        for known, firings, contrasts in zip(features, found, contrastive, strict=True):
            sort = Sort(known, firings, model.tokenizer)
            dense = (known.survey.frequency > DENSE).numpy() & self.dense
            drawn = {
                "sort_random": sort.trials(count, seed),
                "sort_nearest": sort.trials(count, seed, nearest=True),
                "contrastive": contrasts,
                "dense": sort.trials(min(count // 5, 20 * int(dense.sum())), seed, only=dense),
            }
            tasks = _ask(judge, known, drawn, seed)
            on_dense = {
                "sort_random": tasks.pop("dense"),
                "contrastive": tasks["contrastive"].about(dense),
            }
            too_rare = share(int((~sort.askable).sum()), len(sort.askable))
            yield Answers(tasks, on_dense if self.dense else {}, too_rare)

    def evaluation(self, judge: Judge, ours: Answers, random: Answers) -> Evaluation:
        scores, baseline, gain = compare([ours.tasks, random.tasks])
        controls = [
            {name: Controls.of(task) for name, task in side.tasks.items()}
            for side in (ours, random)
        ]
        return Evaluation(
            judge=judge.name,
            judge_description=judge.description,
            pairs=self.pairs_name,
            seed=self.seed,
            scores=scores,
            baseline=baseline,
            gain=gain,
            too_rare=ours.too_rare,
            baseline_too_rare=random.too_rare,
            controls=controls[0],
            baseline_controls=controls[1],
            tasks=ours.tasks,
            baseline_tasks=random.tasks,
            dense_tasks=ours.dense_tasks,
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
