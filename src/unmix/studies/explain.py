"""`unmix explain`: what a run's latents mean."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from unmix.chat.chat import Chat
from unmix.chat.options import ChatOptions
from unmix.chat.spending import Quote
from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device
from unmix.core.options import as_seed
from unmix.explanations.detection import Tests
from unmix.explanations.labels import RULES, Labeller, Labels, leading
from unmix.explanations.selves import SelfExplainer, SelfExplanations, check_site
from unmix.inputs.activations import Cache
from unmix.inputs.model import Model
from unmix.studies.folder import Device, RunFolder
from unmix.studies.report import report
from unmix.surveys.firings import Firings
from unmix.surveys.survey import Survey

Latents = int | Iterable[int] | None


def explain(
    folder: str | Path,
    latents: Latents = None,
    *,
    judge: str = "local",
    dry_run: bool = False,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Labels | Quote:
    """Label latents, by default all, and score each label. The labels join the run's report.

    With a language model as `judge`, it writes and tests the labels; `options` say how to ask it.
    Otherwise each label is a rule about tokens.
    """
    run, asking = RunFolder(folder), ChatOptions(**options)
    survey, chosen = _chosen(run, latents)
    where = model.device if isinstance(model, Model) else pick_device(device)
    chat = None if judge == "local" else Chat(judge, asking, run.replies, where)
    if dry_run and not chat:
        return Quote(RULES, len(chosen), 0, 0, 0, 0.0, 0.0)
    if chat and not dry_run:
        chat.check()
    with run.writing():
        labeller = _labeller(run, run.load_model(model, device, whole=False), survey, chosen, seed)
        if chat and dry_run:
            return labeller.quote(chat)
        found = labeller.by_model(chat) if chat else labeller.by_rules()
        _keep(run, found, chat.identity if chat else "rules")
        return replace(found, report=report(run.path))


def self_explain(
    folder: str | Path,
    latents: Latents,
    *,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
) -> SelfExplanations:
    """Let the model explain each latent's decoder vector. The tables join the run's report."""
    run = RunFolder(folder)
    if latents is None:
        raise UnmixError("--self takes seconds for each latent, so name the ones to explain.")
    survey, chosen = _chosen(run, latents)
    with run.writing():
        model = run.load_model(model, device)
        dictionary = Dictionary.load(run.path, model.device)
        check_site(model, dictionary.origin.target)
        _keep(run, _labeller(run, model, survey, chosen, seed).by_rules(), "rules")
        labels = leading(run.label_sets())
        explainer, stored, found = SelfExplainer(model, seed), run.explained(), []
        try:
            for latent in track(chosen, "Explaining", len(chosen)):
                one = explainer(latent, dictionary.decoder[latent])
                found.append(replace(one, label=labels.get(latent)))
        finally:
            stored |= {one.latent: one for one in found}
            store.save_json(run.self_explanations, SelfExplanations([*stored.values()]))
        return SelfExplanations(found, report(run.path))


def _chosen(run: RunFolder, latents: Latents) -> tuple[Survey, list[int]]:
    run.require_model()
    run.require(run.surveys[0], "survey")
    survey = Survey.load(run.path)
    given = range(survey.width) if latents is None else latents
    chosen = [*dict.fromkeys(map(int, given if isinstance(given, Iterable) else [given]))]
    if not chosen or not 0 <= min(chosen) <= max(chosen) < survey.width:
        raise UnmixError(f"Name latents by their numbers, from 0 to {survey.width - 1}.")
    return survey, chosen


def _labeller(
    run: RunFolder, model: Model, survey: Survey, chosen: list[int], seed: int
) -> Labeller:
    seed, heldout = as_seed(seed), run.heldout(model, Cache(run.cache, 0))
    blocks = track(heldout, "Reading held-out text", len(heldout))
    (firings,) = Firings.of([Dictionary.load(run.path, model.device)], blocks)
    return Labeller(survey, Tests(firings, model.tokenizer, seed), chosen)


def _keep(run: RunFolder, found: Labels, name: str) -> None:
    """Each author's labels add up in one file. A failure never replaces a label."""
    path = run.labels / f"{name}.json"
    kept = (
        {one.latent: one for one in store.load_json(path, Labels).labels} if path.exists() else {}
    )
    kept |= {one.latent: one for one in found.labels if one.text or one.latent not in kept}
    store.save_json(path, Labels.of(found.author, [kept[latent] for latent in sorted(kept)]))
    if found.author != RULES:
        run.claim("explain", {"file": path.name}, has_work=False)
