"""`unmix audit`: every kind of evidence about one concept, from the other commands' own parts."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unmix.causal.task import read_interchanges
from unmix.chat.options import ChatOptions
from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.direction import Direction
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed
from unmix.inputs.label_files import Columns, read_all
from unmix.inputs.labelled import Labelled, class_number, numbered
from unmix.inputs.model import Model
from unmix.probes.control import last_word
from unmix.probes.probe import Probe
from unmix.probes.split import Split
from unmix.reports.audit import Audit
from unmix.steering.material import Style, built_in, read_prompts
from unmix.studies import saved
from unmix.studies.audit_job import AuditJob, Inputs
from unmix.studies.causal_options import AuditOptions, DirectionOptions
from unmix.studies.folder import Device, RunFolder, model_for
from unmix.studies.probe import Sides, unseen
from unmix.studies.probe_options import ColumnOptions
from unmix.studies.sheets import study
from unmix.studies.steer_options import EffectOptions
from unmix.surveys.survey import Survey


def audit(
    model: str | Path | Model,
    *,
    out: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Audit:
    """Test a labelled concept, or a direction, in every way that the inputs allow.

    `options` are the flags of `unmix audit`. In Python, `data` and `test` may be `Labelled`,
    `direction` a `Direction`, and `pairs` and `neutral` lists.
    """
    given, names = DirectionOptions.take(options), ColumnOptions.take(options)
    effect, chat = EffectOptions.take(options), ChatOptions.take(options)
    wanted, seed = AuditOptions(**options), as_seed(seed)
    if wanted.data is None and given.direction is None:
        raise UnmixError("Give labelled texts as --data, a saved --direction, or both.")
    if given.direction is not None and wanted.site:
        raise UnmixError("A direction has its own site, so leave out --site.")
    direction = None if given.direction is None else saved.load_direction(*vars(given).values())
    columns, split, tests, notes = Columns(**vars(names)), None, [], []
    home = RunFolder(given.direction) if isinstance(given.direction, str | Path) else None
    seen, pooling = list[str](), "mean"
    if home and home.probing.exists():
        seen, fitted = store.load_json(home.sides, Sides).seen, Probe.load(home.path).fitted
        pooling = pooling if fitted.words else fitted.pooling
    elif direction and given.latent is None and (wanted.data or wanted.pairs):
        notes.append(
            "If the direction was fitted on these texts or pairs, the figures flatter it. Give "
            "new ones."
        )
    if wanted.data is not None:
        data = Labelled.joined(read_all(wanted.data, columns))
        data.refuse_strays()
        classes = sorted({label.casefold(): label for label in data.labels}.values())
        positive = classes[class_number(classes, given.positive)]
        split = _split(
            _asked(data, classes, positive, wanted), np.isin(data.identities, seen), seed, notes
        )
        for one in read_all(wanted.test, replace(columns, borrowed=True)):
            tests.append(_asked(unseen(one, seen, classes, False), classes, positive, wanted))
            if len(set(tests[-1].labels)) < 2:
                raise UnmixError(
                    f"{one.name} needs texts with the label '{positive}', and without."
                )
    neutral = read_prompts(wanted.neutral or built_in("neutral"), names.column)
    pairs = None if wanted.pairs is None else read_interchanges(wanted.pairs)
    folder = wanted.dictionary or (given.direction if given.latent is not None else None)
    run, texts, words = folder and RunFolder(folder), list(neutral), []
    if given.latent is not None and home and direction:
        if Dictionary.load(home.path, "cpu").origin.transcodes:  # its encoder reads another site
            along = Direction.along(direction.write, str(direction.site))
            direction = replace(direction, read=along.read, offset=along.offset)
        survey = Survey.load(home.path)
        texts += [example.text for example in survey.top(given.latent)]
        words = [word for token in survey.fires_on(given.latent)[:5] if (word := token.strip())]

    style = Style.of(model := model_for(model, device, folder).unedited(), wanted.chat)
    if run:
        run.load_model(model, device)
    inputs = Inputs(
        split,
        tests,
        direction,
        pairs,
        neutral,
        texts,
        words,
        run or None,
        given.latent,
        pooling,
        notes,
    )
    job = AuditJob(style, inputs, wanted, effect, chat, seed)
    read = [one.digest for one in ([split.data] if split else []) + tests], pairs, texts
    settings = {
        key: getattr(wanted, key) for key in ("ask", "answers", "samples", "chat", "counterfactual")
    }
    settings |= vars(effect) | {
        "data": store.file_name("", read),
        "direction": direction and saved.identity(direction, model),
        "dictionary": run and Dictionary.load(run.path, "cpu").digest,
        "site": [str(model.site(site)) for site in wanted.site or ()],
        "function": effect.function and time.time_ns(),  # what it does may have changed
        "pooling": pooling,
        "seed": seed,
    }
    concept = direction.origin if direction else f"'{positive}' of {data.name}"
    return study("audit", settings, out, lambda folder: job.run(folder, concept), model)


def _split(data: Labelled, seen: np.ndarray, seed: int, notes: list[str]) -> Split:
    """No text that the direction's probe has `seen` is tested on."""
    if not seen.any():
        return Split.of([[data], [], []], seed)
    if seen.all():
        raise UnmixError(f"The probe was fitted on all of {data.name}. Give new texts as --data.")
    notes.append(
        f"The probe was fitted on {seen.sum():,} of the texts, so none of those is tested on."
    )
    new = [data.only(~seen)]
    return Split.of([[data.only(seen)], [], new] if seen.mean() > 0.5 else [new, [], []], seed)


def _asked(data: Labelled, classes: list[str], positive: str, wanted: AuditOptions) -> Labelled:
    """As the model reads it, with the labels yes and no. The control keeps each text's last
    word."""
    if data.words or not all(isinstance(text, str) for text in data.texts):
        raise UnmixError(f"An audit takes plain texts with a label each, unlike {data.name}.")
    if (unknown := numbered(data.labels, classes) < 0).any():
        raise UnmixError(
            f"{data.name} has the label '{data.labels[int(unknown.argmax())][:40]}'. "
            f"The classes are {', '.join(classes)[:200]}; use those."
        )
    return replace(
        data,
        texts=[" ".join([text, wanted.ask or ""]) for text in data.texts],
        labels=["yes" if own == 0 else "no" for own in numbered(data.labels, [positive])],
        keys=data.keys or [last_word(text) or "." for text in data.texts],
    )
