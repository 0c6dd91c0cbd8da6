"""`unmix attribute`: which of a dictionary's latents cause this output?"""

from pathlib import Path
from typing import Any

import numpy as np

from unmix.causal.attribution import Attribution
from unmix.causal.passes import MEAN, Passes
from unmix.causal.task import Decision, fitting, read_interchanges, several_tokens
from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.edits import Clamp, Edit, Splice
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed, count
from unmix.core.stats import Estimate, Ratio
from unmix.inputs.model import Model
from unmix.reports.patching import Attributed, Cause
from unmix.steering.material import Style
from unmix.studies.folder import Device, RunFolder
from unmix.studies.patch import sampled
from unmix.studies.sheets import named, study

MAX_PROMPTS = 256


def attribute(
    folder: str | Path,
    prompt: str | None = None,
    *,
    answer: str | None = None,
    against: str | None = None,
    pairs: Any = None,
    top: int = 10,
    chat: bool = False,
    out: str | Path | None = None,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
) -> Attributed:
    """Rank a run's latents by their part in a logit difference, and ablate the `top` ones.

    The difference is `answer` less `against` after the prompt, or that of the base prompts of
    `pairs`. By default the answer is the likeliest token, against the mean of all.
    """
    run, top, seed = RunFolder(folder), count(top, "top", 200), as_seed(seed)
    if bool(prompt) == (pairs is not None) or (pairs is not None and (answer or against)):
        raise UnmixError("Give a prompt, perhaps with --answer and --against; or else --pairs.")
    if against and (not answer or answer == against):
        raise UnmixError("--against needs a different --answer to set it against.")
    notes: list[str] = []
    if prompt:
        rows = [(prompt, [one for one in (answer, against) if one])]
    else:
        found = dict.fromkeys((p.base, p[2:]) for p in read_interchanges(pairs))
        rows = sampled(list(found), MAX_PROMPTS, seed, notes)
    style = Style.of(model := run.load_model(model, device).unedited(), chat)
    dictionary = Dictionary.load(run.path, model.device)
    decisions = [Decision.of(style, *row) if row[1] else _likeliest(style, row[0]) for row in rows]
    prompts = [
        fitting(style, row[0], decision) for row, decision in zip(rows, decisions, strict=True)
    ]
    answers = np.array([[*decision.tokens, MEAN][:2] for decision in decisions])
    notes += several_tokens(decisions)
    if (context := dictionary.origin.context) and max(map(len, prompts)) > context:
        notes.append(
            f"The dictionary was trained on {context} tokens at a time; a prompt is longer."
        )
    notes += ["One prompt gives no intervals; --pairs does."] * (len(rows) == 1)
    spelt = [repr(model.tokenizer.pieces([token])[0]) for token in decisions[0].tokens]
    output = (
        f"{' over '.join(spelt)} after {prompt[-80:]!r}"
        if prompt
        else f"the answers in {named(pairs, 'the pairs')}"
    )

    def work(_: RunFolder) -> Attributed:
        job = Attribution(model, dictionary, prompts, answers)
        return _verified(job, run, output, top, seed, notes)

    data = store.file_name("", (prompts, answers.tolist()))
    links = [run.report.exists() and str(run.report.resolve()), run.surveys[0].exists()]
    settings = {"data": data, "dictionary": (dictionary.digest, links), "top": top, "seed": seed}
    return study("attribute", settings, out, work, model)


def _likeliest(style: Style, prompt: str) -> Decision:
    ids = fitting(style, prompt, Decision([], [], False))
    return Decision(
        [], [int(Passes(style.model, [ids], np.zeros((1, 2)), []).logits().argmax())], False
    )


def _verified(
    job: Attribution, run: RunFolder, output: str, top: int, seed: int, notes: list[str]
) -> Attributed:
    found, dictionary = job.estimated(), job.dictionary
    sizes, parts = np.abs(found.latents.sum(0)), found.latents.tocsc()
    if not (firing := sorted(found.where, key=lambda latent: -sizes[latent])):
        raise UnmixError(f"No latent at {dictionary.site} fires where it could reach this output.")
    chosen, others = (
        firing[:top],
        np.random.default_rng(seed).permutation(firing[top:])[:top].tolist(),
    )
    each: list[Edit] = [Clamp(dictionary, latent, 0.0) for latent in chosen + others]
    joint = [Clamp(dictionary, some, 0.0) for some in (chosen, others) if some]
    falls = found.differences - job.under([*each, Splice(dictionary), *joint])
    error, together, *random = falls[len(each) :]

    def mean(values: np.ndarray) -> Estimate:
        return Ratio.of(values, 1, range(len(values))).estimate()

    if (difference := mean(found.differences)).low <= 0:
        notes.append(
            "The model does not clearly prefer this answer, so there may be little to explain."
        )
    survey = run.load_survey()
    causes = [
        Cause(
            latent,
            mean(parts[:, [latent]].toarray()[:, 0]),
            mean(fall),
            found.where[latent],
            survey.fires_on(latent)[:3] if survey else None,
            run.link(latent),
        )
        for latent, fall in zip(chosen, falls, strict=False)
    ]
    if not causes[0].link:
        notes.append(
            "For links to the latents' pages, run `unmix survey` and `unmix report` first."
        )
    return Attributed(
        model=job.model.id.short,
        site=str(dictionary.site),
        output=output,
        difference=difference,
        causes=causes,
        error=Cause(None, mean(found.error), mean(error)),
        together=mean(together),
        random=mean(random[0]) if random else None,
        largest_random=float(np.abs(falls[len(chosen) : len(each)].mean(1)).max())
        if others
        else None,
        notes=notes,
    )
