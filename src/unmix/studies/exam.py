"""Scoring runs with one judge and one set of questions."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from unmix.core import store
from unmix.core.display import note, progress
from unmix.core.errors import UnmixError
from unmix.evals.interpretability import Answers, Paper
from unmix.evals.pairs import read_pairs
from unmix.evals.scores import Evaluation
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.model import Model
from unmix.judges import load_judge
from unmix.judges.question import Judge
from unmix.reports.results import Training
from unmix.studies.folder import RunFolder
from unmix.studies.options import MAX_QUESTIONS, MAX_SEED, count
from unmix.surveys.survey import Survey

MAX_FIRINGS = 2**24  # held in memory while sort queries are drawn
CACHE_BYTES = 2**30  # of held-out activations, while several runs are scored


class Exam:
    """Making an Exam checks its inputs and loads the judge, so `run` can fail before training."""

    def __init__(
        self,
        judge: str | Judge,
        pairs: str | Path | None,
        questions: int | str | None,
        seed: int,
        device: torch.device,
        *,
        comparing: bool = False,
    ) -> None:
        if questions is None:
            questions = 500 if comparing else 1000  # a comparison pools its runs'
        asked = count(questions, "questions", MAX_QUESTIONS), count(seed, "seed", MAX_SEED, 0)
        name = Path(pairs).name if pairs else "built in, model-written"
        self.paper, self.device = Paper(read_pairs(pairs), name, *asked, comparing), device
        self.judge = load_judge(judge, device)
        digest = hashlib.sha256(
            ascii((self.judge.name, self.paper.pairs, asked, comparing)).encode()
        )
        stem = re.sub(r"[^\w.-]", "_", self.judge.name)[:60]
        self.file = f"{stem}-{digest.hexdigest()[:10]}.json"
        self._answers: dict[tuple[str, str], Answers] = {}

    def check(self, model: Model) -> None:
        texts = [text for pair in self.paper.pairs for text in (pair.positive, pair.negative)]
        for text, ids in zip(texts, model.tokenizer.encode(texts), strict=True):
            if len(ids) + 2 > model.max_context:
                raise UnmixError(f"A sentence in the pairs is too long for the model: {text[:60]}…")

    def done(self, run: RunFolder) -> bool:
        path = run.evals / self.file
        return path.exists() and not store.load_json(path, Evaluation).unanswered

    def give(self, run: RunFolder, model: str | Path | Model | None, cache: int = 0) -> Evaluation:
        with run.writing():
            if not self.done(run):
                found = self._score(run, run.load_model(model, self.device), cache)
                store.save_json(run.evals / self.file, found)
            elif not cache:
                note(f"{run.path} is already scored with these settings.")
            run.claim("eval", {"file": self.file}, has_work=False)  # the report shows the latest
        return store.load_json(run.evals / self.file, Evaluation)

    def give_all(self, runs: Sequence[RunFolder], model: Model) -> None:
        """A dictionary that several runs share, as they do baselines, is scored once."""
        with progress("Scoring", len(runs), sum(done := [*map(self.done, runs)])) as advance:
            for run, was_done in zip(runs, done, strict=True):
                self.give(run, model, CACHE_BYTES)
                advance(not was_done)

    def _score(self, run: RunFolder, model: Model, cache: int) -> Evaluation:
        self.check(model)
        pair = run.load_dictionaries(model.device)
        keys = [(one.digest, repr(run.settings("survey"))) for one in pair]
        new = {key: i for i, key in enumerate(keys) if key not in self._answers}
        if new:
            l0 = max(run.settings("train")["l0"], Training.load(run.training).l0)
            limit = min(run.budget().heldout, int(MAX_FIRINGS / l0))
            rows = run.surveyed_corpus().heldout
            answers = self.paper.answers(
                [pair[i] for i in new.values()],
                [Survey.load(run.surveys[i]) for i in new.values()],
                Captured(model, [pair[0].site], rows, limit, Cache(run.cache, cache)),
                self.judge,
            )
            self._answers.update(zip(new, answers, strict=True))
        return self.paper.evaluation(self.judge, *(self._answers[key] for key in keys))
