"""`unmix survey`: find what each latent of a run's dictionary fires on."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unmix.core import ranks, store
from unmix.core.display import note, track
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed, count
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.corpus import Corpus, tokenise
from unmix.inputs.model import Model
from unmix.inputs.sources import Source, Src
from unmix.reports.forecast import Forecast
from unmix.reports.results import Surveyed, Training
from unmix.studies import forecast
from unmix.studies.folder import Device, RunFolder
from unmix.studies.groups import Group, alike
from unmix.studies.options import MAX_TOKENS
from unmix.surveys.finishing import finish
from unmix.surveys.gathering import gather
from unmix.surveys.survey import Survey
from unmix.surveys.tally import Tally


def survey(
    folder: str | Path,
    text: Src | None = None,
    *,
    tokens: int | str | None = None,
    column: str | None = None,
    out: str | Path | None = None,
    model: str | Path | Model | None = None,
    dry_run: bool = False,
    seed: int | None = None,
    device: Device = None,
) -> Surveyed | Forecast:
    """Survey the dictionary and its baseline in one pass, by default over the training text.

    A folder holds one survey. `out` starts a new run folder with the same dictionary. The same
    call again continues where it stopped.
    """
    run = RunFolder(folder)
    run.require_model()
    limit = None if tokens is None else count(tokens, "tokens", MAX_TOKENS, 1000)
    seed = None if seed is None else as_seed(seed)
    source = None if text is None else Source(text, column)
    if source:
        source.check()
    if not (source or run.settings("train")["text"] or run.survey_tokens.exists()):
        raise UnmixError(f"{run.path} keeps no text. Pass --text to survey it.")
    if dry_run:
        origin, budget = Training.load(run.training).origin, run.budget()
        model, rows = (
            run.load_model(model, device, whole=False),
            source or run.surveyed_corpus().train,
        )
        return forecast.surveying(model, origin, budget, rows, limit or budget.survey, run.path)
    with ranks.together():
        if out is not None:
            ranks.led(partial(_branch, run, run := RunFolder(out)))
        with run.writing():
            if chosen := ranks.led(partial(_claim, run, source, limit, seed)):
                model, budget = run.load_model(model, device, whole=False), run.budget()
                run.require_shared(model.device)
                budget.check_survey(run.path)
                limit, source = (
                    chosen["tokens"] or budget.survey,
                    None if _known(run, chosen) else source,
                )
                corpus = ranks.leader_first(partial(_corpus, run, model, source, limit))
                _survey([run], model, corpus, limit, chosen["seed"])
            return ranks.led(partial(_summary, run))


def _claim(
    run: RunFolder, source: Source | None, limit: int | None, seed: int | None
) -> dict[str, Any] | None:
    """The survey's settings, or None if it is done."""
    trained, done = run.settings("train"), run.surveys[0].exists()
    begun = done or any(run.tallies.glob("*.safetensors"))
    # An option left out means "as before", so that `run` accepts a survey made by hand.
    before = (
        run.settings("survey") if begun else {"text": trained["text"], "tokens": None, "seed": 0}
    )
    chosen = {
        "text": source.digest if source else before["text"],
        "tokens": limit or before["tokens"],
        "seed": before["seed"] if seed is None else seed,
    }
    run.claim("survey", chosen, has_work=begun)
    if done:
        note(f"{run.path} is already surveyed.")
        return None
    if _known(run, chosen):
        shutil.rmtree(run.survey_tokens, ignore_errors=True)
    elif not (source or begun):
        raise UnmixError(f"{run.path} does not keep that much text. Pass --text to survey it.")
    return chosen


def _known(run: RunFolder, chosen: dict[str, Any]) -> bool:
    """Whether the run's own tokens are the ones to survey."""
    trained = run.settings("train")
    own = trained["text"] is not None and chosen["text"] == trained["text"]
    return own and (chosen["tokens"] or 0) <= trained["tokens"]


def _summary(run: RunFolder) -> Surveyed:
    for scratch in (run.cache, run.tallies):
        shutil.rmtree(scratch, ignore_errors=True)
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
            key=repr((source.digest, limit)),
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
        folder = next(iter(group.digests)).tallies
        tallies = gather(list(group.distinct.values()), activations, seed, folder)
        ranks.led(partial(_keep, group, tallies, model, corpus.summary.name))


def _keep(group: Group, tallies: list[Tally], model: Model, text: str) -> None:
    browsed = {ours for ours, _ in group.digests.values()}
    found = (
        finish(tallies.pop(0), model, one if digest in browsed else None, text)
        for digest, one in track(group.distinct.items(), "Collecting examples", len(tallies))
    )
    for run, (ours, baseline) in group.shared_out(found):
        baseline.save(run.surveys[1])
        ours.save(run.surveys[0])  # last, since it marks the step as done
        shutil.rmtree(run.tallies, ignore_errors=True)


def _branch(run: RunFolder, new: RunFolder) -> None:
    """Copy a run's training, and nothing later, to another folder."""
    with new.writing():
        new.claim_training(run.settings("train"))
        if not new.training.exists():
            copies = {file: new.tokens / file.name for file in run.tokens.glob("*.*")}
            copies |= {file: new.path / file.name for file in (*run.dictionaries, run.training)}
            if run.imported_labels.exists():
                copies = {run.imported_labels: new.imported_labels} | copies
            for file, copy in copies.items():
                with store.atomic(copy) as scratch:
                    shutil.copyfile(file, scratch)
