"""Both evals, asked of a dictionary and of its random baseline in the same way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.stats import Estimate, share
from unmix.evals.contrastive import contrastive_trials
from unmix.evals.fidelity import DENSE
from unmix.evals.pairs import Pair
from unmix.evals.scores import SCORES, Evaluation, compare
from unmix.evals.sort import Sort
from unmix.evals.task import Controls, Task
from unmix.evals.trial import Features, Trial
from unmix.inputs.activations import Captured
from unmix.judges.question import Judge, Question, Verdict
from unmix.surveys.firings import Firings
from unmix.surveys.survey import Survey


@dataclass(frozen=True)
class Drawn:
    """One dictionary's trials of each kind. They are stored, so that all judges get the same."""

    trials: dict[str, list[Trial]]
    skipped: dict[str, int]
    dense: list[int]  # latents
    too_rare: Estimate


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

    def draw(
        self, dictionaries: Sequence[Dictionary], surveys: Sequence[Survey], heldout: Captured
    ) -> Iterator[Drawn]:
        """For each of several dictionaries of one origin. None depends on the others."""
        model, features = heldout.model, [Features(survey) for survey in surveys]
        count, seed = self.questions, self.seed
        contrastive = contrastive_trials(model, dictionaries, features, self.pairs, count, seed)
        found = Firings.of(dictionaries, track(heldout, "Finding queries", len(heldout)))
        sides = zip(dictionaries, features, found, contrastive, strict=True)
        for dictionary, known, firings, contrasts in sides:
            sort = Sort(dictionary, known, firings, model.tokenizer)
            dense = (known.survey.frequency > DENSE).numpy() & self.dense
            drawn = {
                "sort_random": sort.trials(count, seed),
                "sort_nearest": sort.trials(count, seed, nearest=True),
                "contrastive": contrasts,
                "dense": sort.trials(min(count // 5, 20 * int(dense.sum())), seed, only=dense),
            }
            yield Drawn(
                {name: trials for name, (trials, _) in drawn.items()},
                {name: skipped for name, (_, skipped) in drawn.items()},
                np.flatnonzero(dense).tolist(),
                share(int((~sort.askable).sum()), len(sort.askable)),
            )

    def answers(self, drawn: Drawn, form: "Questionnaire", judge: Judge) -> Answers:
        found, dense = form.ask(judge, self.seed), set(drawn.dense)
        tasks = {name: replace(task, skipped=drawn.skipped[name]) for name, task in found.items()}
        on_dense = {
            "sort_random": tasks.pop("dense"),
            "contrastive": tasks["contrastive"].where(lambda trial: trial.latents[0] in dense),
        }
        return Answers(tasks, on_dense if self.dense else {}, drawn.too_rare)

    def evaluation(self, judge: Judge, ours: Answers, random: Answers) -> Evaluation:
        scores, baseline, gain = compare([ours.tasks, random.tasks])
        controls, bounds = [], []
        for side in (ours, random):
            controls.append({name: Controls.of(task) for name, task in side.tasks.items()})
            bounds.append(
                {key: side.tasks[task].bounds(key != task) for key, (task, _) in SCORES.items()}
            )
        return Evaluation(
            judge=judge.name,
            judge_description=judge.description,
            pairs=self.pairs_name,
            seed=self.seed,
            scores=scores,
            baseline=baseline,
            gain=gain,
            bounds=bounds[0],
            baseline_bounds=bounds[1],
            too_rare=ours.too_rare,
            baseline_too_rare=random.too_rare,
            controls=controls[0],
            baseline_controls=controls[1],
            tasks=ours.tasks,
            baseline_tasks=random.tasks,
            dense_tasks=ours.dense_tasks,
        )


class Questionnaire:
    """Some trials as questions: as drawn, with the options swapped, and without examples.

    Only contrastive trials go without examples: a sort question's options would then be the same.
    """

    def __init__(
        self, trials: Mapping[str, list[Trial]], features: Features, *, swap: bool, blind: bool
    ) -> None:
        self.trials, self.parts = trials, list[list[Question]]()
        for name, own in trials.items():
            self.parts += [
                [features.question(trial) for trial in own],
                [features.question(trial.swapped()) for trial in own if swap],
                [Question(((),), trial.texts) for trial in own if blind and name == "contrastive"],
            ]
        self.questions = [question for part in self.parts for question in part]

    def ask(self, judge: Judge, seed: int) -> dict[str, Task]:
        order = np.random.default_rng([seed, 3]).permutation(len(self.questions))  # hides patterns
        verdicts = judge([self.questions[i] for i in order])
        if len(verdicts) != len(order) or any(v.choice not in (1, 2, None) for v in verdicts):
            raise UnmixError(
                f"The judge {judge.name} must give one verdict a question: 1, 2 or None."
            )
        rest = (verdicts[i] for i in order.argsort())
        parts = (list(islice(rest, len(part))) for part in self.parts)
        return {
            name: Task(trials, next(parts), 0, [*map(_renumbered, next(parts))], next(parts))
            for name, trials in self.trials.items()
        }


def _renumbered(verdict: Verdict) -> Verdict:
    return replace(verdict, choice=verdict.choice and 3 - verdict.choice)
