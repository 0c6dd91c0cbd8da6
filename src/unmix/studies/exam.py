"""Scoring runs with one judge and one set of questions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from unmix.chat.options import ChatOptions
from unmix.core import store
from unmix.core.display import note, track
from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device
from unmix.core.options import as_seed, count
from unmix.evals.interpretability import Answers, Drawn, Paper, Questionnaire
from unmix.evals.pairs import read_pairs
from unmix.evals.scores import Evaluation
from unmix.evals.trial import Features
from unmix.inputs.activations import Cache
from unmix.inputs.model import Model
from unmix.judges import load_judge
from unmix.judges.question import Question
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import MAX_QUESTIONS, EvalOptions
from unmix.surveys.survey import Survey

CACHE_BYTES = 2**30  # of held-out activations, while several runs are scored

Runs = Mapping[RunFolder, str | Path | Model | None]  # with each one's model, or where it is now


@dataclass(frozen=True)
class StoredTrials:
    """A dictionary's trials and its baseline's. Runs that share a baseline share its key."""

    keys: list[str]
    drawn: list[Drawn]


class Exam:
    """Making an Exam checks its inputs and loads the judge, so `run` can fail before training."""

    def __init__(
        self,
        options: EvalOptions,
        chat: ChatOptions,
        home: RunFolder,
        seed: int,
        device: Device,
        *,
        comparing: bool = False,
    ) -> None:
        usual = 500 if comparing else 1000  # a comparison pools its runs'
        questions = count(options.questions or usual, "questions", MAX_QUESTIONS)
        asked = questions, as_seed(seed), comparing
        name = Path(options.pairs).name if options.pairs else "built in, model-written"
        self.paper, self.device = Paper(read_pairs(options.pairs), name, *asked), device
        self.judge = judge = load_judge(options.judge, chat, home.replies, pick_device(device))
        self.swap = not (judge.symmetric or options.one_order)
        self.questions_file = store.file_name("questions", (self.paper.pairs, asked)) + ".json"
        identity = judge.identity, self.questions_file, self.swap
        self.file = store.file_name(judge.name, identity) + ".json"

    def check(self, model: Model) -> None:
        texts = [text for pair in self.paper.pairs for text in (pair.positive, pair.negative)]
        for text, ids in zip(texts, model.tokenizer.encode(texts), strict=True):
            if len(ids) + 2 > model.max_context:
                raise UnmixError(f"A sentence in the pairs is too long for the model: {text[:60]}…")

    def questions(self, runs: Runs) -> Iterator[Question]:
        """All that the judge would be asked. Draws the trials that are not stored yet."""
        known: dict[str, Drawn] = {}
        left = [run for run in runs if not (run.questions / self.questions_file).exists()]
        for run in track(left, "Drawing questions", len(left)) if len(left) > 1 else left:
            with run.writing():
                model = run.load_model(runs[run], self.device, whole=False)
                found = self._draw(run, model, known, CACHE_BYTES * (len(left) > 1))
                store.save_json(run.questions / self.questions_file, found)
        distinct = {key: (drawn, file) for run in runs for key, drawn, file in self._sides(run)}
        return (q for drawn, file in distinct.values() for q in self._form(drawn, file).questions)

    def left(self, runs: Runs) -> Runs:
        def done(path: Path) -> bool:
            stored = self.judge.repeatable and path.exists()
            return stored and not store.load_json(path, Evaluation).unanswered

        return {run: model for run, model in runs.items() if not done(run.evals / self.file)}

    def give(self, runs: Runs) -> None:
        """A dictionary that several runs share, as they do baselines, is scored once."""
        if left := self.left(runs):
            self.judge.prepare(self.questions(left))
        else:
            note("This is already scored with these settings.")
        known: dict[str, Answers] = {}
        for run in track(left, "Scoring", len(left)) if len(left) > 1 else left:
            with run.writing():
                sides = self._sides(run)
                for key, drawn, file in sides:
                    if key not in known:
                        known[key] = self.paper.answers(drawn, self._form(drawn, file), self.judge)
                own, baseline = (known[key] for key, _, _ in sides)
                found = self.paper.evaluation(self.judge, own, baseline)
                store.save_json(run.evals / self.file, found)
                if own is not baseline:
                    del known[sides[0][0]]
        for run in runs:
            with run.writing():
                run.claim("eval", {"file": self.file}, has_work=False)  # reports lead with it

    def _sides(self, run: RunFolder) -> list[tuple[str, Drawn, Path]]:
        stored = store.load_json(run.questions / self.questions_file, StoredTrials)
        return list(zip(stored.keys, stored.drawn, run.surveys, strict=True))

    def _form(self, drawn: Drawn, survey: Path) -> Questionnaire:
        return Questionnaire(
            drawn.trials, Features(Survey.load(survey)), swap=self.swap, blind=True
        )

    def _draw(
        self, run: RunFolder, model: Model, known: dict[str, Drawn], cache: int
    ) -> StoredTrials:
        self.check(model)
        pair = run.load_dictionaries(model.device)
        keys = [store.file_name("", (one.digest, run.settings("survey"))) for one in pair]
        if new := {key: i for i, key in enumerate(keys) if key not in known}:
            found = self.paper.draw(
                [pair[i] for i in new.values()],
                [Survey.load(run.surveys[i]) for i in new.values()],
                run.heldout(model, Cache(run.cache, cache)),
            )
            known.update(zip(new, found, strict=True))
        return StoredTrials(keys, [known[key] for key in keys])
