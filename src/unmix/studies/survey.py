"""`unmix survey`: find what each latent of a run's dictionary fires on."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unmix.core import store
from unmix.core.display import note
from unmix.core.errors import UnmixError
from unmix.core.options import count
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.corpus import Corpus, tokenise
from unmix.inputs.model import Model
from unmix.inputs.sources import Source, Src
from unmix.reports.results import Surveyed
from unmix.studies.folder import Device, RunFolder
from unmix.studies.groups import alike
from unmix.studies.options import MAX_SEED, MAX_TOKENS
from unmix.surveys.survey import Survey
from unmix.surveys.tally import survey_all


def survey(
    folder: str | Path,
    text: Src | None = None,
    *,
    tokens: int | str | None = None,
    column: str | None = None,
    out: str | Path | None = None,
    model: str | Path | Model | None = None,
    seed: int | None = None,
    device: Device = None,
) -> Surveyed:
    """Survey the dictionary and its baseline in one pass, by default over the training text.

    A folder holds one survey. `out` starts a new run folder with the same dictionary.
    """
    run = RunFolder(folder)
    run.require_model()
    limit = None if tokens is None else count(tokens, "tokens", MAX_TOKENS, 1000)
    source = None if text is None else Source(text, column)
    if source:
        source.check()
    if out is not None:
        run = _branch(run, RunFolder(out))
    with run.writing():
        trained, done = run.settings("train"), run.surveys[0].exists()
        # An option left out means "as before", so that `run` accepts a survey made by hand.
        before = (
            run.settings("survey") if done else {"text": trained["text"], "tokens": None, "seed": 0}
        )
        chosen: dict[str, Any] = {
            "text": source.digest if source else before["text"],
            "tokens": limit or before["tokens"],
            "seed": before["seed"] if seed is None else count(seed, "seed", MAX_SEED, 0),
        }
        run.claim("survey", chosen, has_work=done)
        if done:
            note(f"{run.path} is already surveyed.")
        else:
            shutil.rmtree(run.survey_tokens, ignore_errors=True)
            known = chosen["text"] == trained["text"] and (limit or 0) <= trained["tokens"]
            if not (known or source):
                raise UnmixError(
                    f"{run.path} keeps only the {trained['tokens']:,} tokens of its training "
                    "budget. Pass --text to survey more."
                )
            model = run.load_model(model, device)
            run.budget().check_survey(run.path)
            limit = limit or run.budget().survey
            corpus = _corpus(run, model, None if known else source, limit)
            _survey([run], model, corpus, limit, chosen["seed"])
        shutil.rmtree(run.cache, ignore_errors=True)
    return Surveyed.of(Survey.load(run.surveys[0]), Survey.load(run.surveys[1]), run.path)


def survey_together(runs: Sequence[RunFolder], model: Model, seed: int) -> None:
    """Survey those of one home's runs that have no survey yet, over their training text."""
    left = [run for run in runs if not run.surveys[0].exists()]
    limit = runs[0].budget().short_survey
    for run in left:
        chosen = {"text": run.settings("train")["text"], "tokens": limit, "seed": seed}
        run.claim("survey", chosen, has_work=False)
    if left:
        _survey(left, model, Corpus.open(left[0].tokens), limit, seed)


def _corpus(run: RunFolder, model: Model, source: Source | None, limit: int) -> Corpus:
    if source:
        budget = run.budget()
        tokenise(
            source,
            None,
            model.tokenizer,
            run.survey_tokens,
            key=source.digest,
            context=budget.context,
            tokens=limit,
            heldout_tokens=budget.heldout,
        )
    return run.surveyed_corpus()


def _survey(runs: Sequence[RunFolder], model: Model, corpus: Corpus, limit: int, seed: int) -> None:
    if not corpus.train.count or corpus.heldout.count < 2:
        least = 40 * corpus.summary.context
        raise UnmixError(f"{corpus.summary.name} is too little: a survey needs {least:,} tokens.")
    for group in alike(runs, model.device):
        cache = Cache(runs[0].cache, 0)
        activations = Captured(model, [group.origin.site], corpus.train, limit, cache)
        distinct = list(group.distinct.values())
        found = survey_all(model, distinct, activations, corpus.summary.name, seed)
        for run, (ours, baseline) in group.shared_out(found):
            baseline.save(run.surveys[1])
            ours.save(run.surveys[0])  # last, since it marks the step as done


def _branch(run: RunFolder, new: RunFolder) -> RunFolder:
    """Copy a run's training, and nothing later, to another folder."""
    with new.writing():
        new.claim_training(run.settings("train"))
        if not new.training.exists():
            copies = {file: new.tokens / file.name for file in run.tokens.glob("*.*")}
            copies |= {file: new.path / file.name for file in (*run.dictionaries, run.training)}
            for file, copy in copies.items():
                with store.atomic(copy) as scratch:
                    shutil.copyfile(file, scratch)
    return new
