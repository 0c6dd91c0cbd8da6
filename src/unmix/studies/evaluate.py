"""`unmix eval`: score how interpretable a run's latents are."""

import hashlib
import re
from pathlib import Path

import torch

from unmix.core import store
from unmix.core.display import note
from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device
from unmix.evals.interpretability import score
from unmix.evals.pairs import read_pairs
from unmix.evals.scores import Evaluation
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.model import Model
from unmix.judges import load_judge
from unmix.judges.question import Judge
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import MAX_QUESTIONS, MAX_SEED, EvalOptions, count
from unmix.surveys.survey import Survey

MAX_FIRINGS = 2**24  # held in memory while sort queries are drawn


def evaluate(
    folder: str | Path,
    *,
    judge: str | Judge = EvalOptions.judge,
    pairs: str | Path | None = None,
    questions: int | str = EvalOptions.questions,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
) -> Evaluation:
    """Run the sort and contrastive evals on the dictionary and on its random baseline.

    Each combination of judge, pairs, questions and seed is stored on its own, and read back if
    asked for again, unless the judge left questions unanswered.
    """
    run = RunFolder(folder)
    run.require_model()
    run.require(run.surveys[0], "survey")
    where = model.device if isinstance(model, Model) else pick_device(device)
    return Exam(judge, pairs, questions, seed, where).give(run, model)


class Exam:
    """Making an Exam checks its inputs and loads the judge, so `run` can fail before training."""

    def __init__(
        self,
        judge: str | Judge,
        pairs: str | Path | None,
        questions: int | str,
        seed: int,
        device: torch.device,
    ) -> None:
        self.questions = count(questions, "questions", MAX_QUESTIONS)
        self.seed, self.device = count(seed, "seed", MAX_SEED, 0), device
        self.pairs = read_pairs(pairs)
        self.pairs_name = Path(pairs).name if pairs else "built in, model-written"
        self.judge = load_judge(judge, device)

    def check(self, model: Model) -> None:
        texts = [text for pair in self.pairs for text in (pair.positive, pair.negative)]
        for text, ids in zip(texts, model.tokenizer.encode(texts), strict=True):
            if len(ids) + 2 > model.max_context:
                raise UnmixError(f"A sentence in the pairs is too long for the model: {text[:60]}…")

    def give(self, run: RunFolder, model: str | Path | Model | None) -> Evaluation:
        settings = self.judge.name, self.pairs, self.questions, self.seed
        digest = hashlib.sha256(ascii(settings).encode()).hexdigest()[:10]
        stem = re.sub(r"[^\w.-]", "_", self.judge.name)[:60]
        path = run.evals / f"{stem}-{digest}.json"
        with run.writing():
            if path.exists() and not store.load_json(path, Evaluation).unanswered:
                note(f"{run.path} is already scored with these settings.")
            else:
                store.save_json(path, self._score(run, run.load_model(model, self.device)))
            run.claim("eval", {"file": path.name}, has_work=False)  # the report shows the latest
        return store.load_json(path, Evaluation)

    def _score(self, run: RunFolder, model: Model) -> Evaluation:
        self.check(model)
        dictionaries = run.load_dictionaries(model.device)
        rows = run.surveyed_corpus().heldout
        limit = min(run.budget().heldout, MAX_FIRINGS // run.settings("train")["l0"])
        return score(
            dictionaries,
            [Survey.load(path) for path in run.surveys],
            Captured(model, dictionaries[0].site, rows, limit, Cache(run.cache, 0)),
            self.judge,
            pairs=self.pairs,
            pairs_name=self.pairs_name,
            questions=self.questions,
            seed=self.seed,
        )
