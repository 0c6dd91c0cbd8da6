"""`unmix probe`: can a label be read from a model, and is that more than it seems?"""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.direction import Direction
from unmix.core.display import note
from unmix.core.edits import Add
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed
from unmix.inputs.label_files import Columns, Data, read_all
from unmix.inputs.labelled import Labelled, numbered
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded
from unmix.inputs.tokenizer import is_chat
from unmix.probes.probe import Probe
from unmix.probes.split import TEST, Split
from unmix.reports.probing import Probing
from unmix.studies import saved
from unmix.studies.folder import Device, RunFolder, model_for
from unmix.studies.probe_job import ProbeJob
from unmix.studies.probe_options import ColumnOptions, ProbeOptions
from unmix.studies.report import report_probe

Files = Data | Sequence[Data]


@dataclass(frozen=True)
class Sides:
    """What a probe has seen, as digests of texts and groups; its test data; and its columns."""

    seen: list[str]
    texts: list[Any]
    labels: list[str]
    clusters: list[int]
    groups: list[str] = field(default_factory=list)
    columns: Columns = field(default_factory=Columns)

    @classmethod
    def of(cls, split: Split, names: ColumnOptions) -> "Sides":
        held = split.sides == TEST
        test, used = split.data.only(held), split.data.only(~held)
        seen, groups = (
            sorted(set(digests)) for digests in (used.identities, used.group_identities)
        )
        clusters, columns = split.clusters[held].tolist(), Columns(**vars(names), borrowed=True)
        return cls(seen, [*test.texts], [*test.labels], clusters, groups, columns)


def probe(
    model: str | Path | Model,
    data: Files,
    *,
    test: Files | None = None,
    validation: Files | None = None,
    heldout: Files | None = None,
    dictionary: str | Path | Dictionary | None = None,
    direction: Direction | None = None,
    out: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Probing:
    """Fit probes at every layer, choose one on validation data, and test it beside its controls.

    Data is a file or a `Labelled`, or a list of them. `options` are the flags of `unmix probe`.
    With a `direction`, the probe reads only along that, at its site.
    The same call again gives the saved result, and tries the probe on any new `test` files.
    """
    names, wanted = ColumnOptions.take(options), ProbeOptions(**options)
    seed, columns = as_seed(seed), Columns(**vars(names), control=wanted.control)
    _check_sparse(wanted, dictionary is not None)
    if direction:
        if wanted.kind or wanted.site or wanted.untrained or dictionary is not None:
            raise UnmixError("A direction takes a linear probe at its own site, and no other.")
        wanted = replace(wanted, site=[str(Add(direction).where)])
    if out:
        RunFolder(out).check_writable()
    parts = [read_all(given, columns) for given in (data, validation, heldout)]
    if not parts[0]:
        raise UnmixError("No data was given. Pass --data with a table or a CoNLL-U file.")
    split = Split.of(parts, seed)
    if wanted.context and split.data.words:
        raise UnmixError("--context would cut off labelled words. Split long sentences instead.")
    others = read_all(test, (sides := Sides.of(split, names)).columns)
    if all(map(is_chat, split.data.texts)):
        others = [one.as_chats() for one in others]
    fresh = [unseen(one, sides.seen, split.classes, bool(split.data.words)) for one in others]

    model = model_for(model, device, dictionary).unedited()
    if dictionary is not None:
        dictionary = _dictionary(dictionary, model)
    job = ProbeJob(model, split, wanted, dictionary, seed, direction)
    for one in others:
        if cut := Encoded.of(model, one, wanted.context).cut.sum():
            note(f"{one.name}: cutting {cut:,} text(s) to their first {wanted.context:,} tokens.")
    settings = vars(wanted) | {
        "model": model.identity,
        "site": [str(view.site) for view in job.views] if wanted.site else None,
        "dictionary": dictionary.digest if dictionary else None,
        "seed": seed,
    }
    if direction:
        settings["direction"] = saved.identity(direction, model)
    for key, part in zip(("data", "validation", "heldout"), parts, strict=True):
        settings[key] = [one.digest for one in part]
    name = store.file_name("probe-" + parts[0][0].name.split(".")[0], settings)
    run = RunFolder(out or Path("runs", name))

    with run.writing():
        if run.settings("probe") not in ({}, store.plain(settings)):  # an abandoned start
            shutil.rmtree(run.cache, ignore_errors=True)
        run.claim_study("probe", settings, has_work=run.probing.exists())
        if not run.probing.exists():
            job.check_room(run.cache)
            fitted, found = job.run(run.cache)
            fitted.save(run.path)
            store.save_json(run.sides, sides)
            store.save_json(run.probing, replace(found, conclusion=found.concluded()))
        shutil.rmtree(run.cache, ignore_errors=True)
        found, fitted = store.load_json(run.probing, Probing), Probe.load(run.path, model.device)
        for whole, new in zip(others, fresh, strict=True):
            if whole.digest not in [done.digest for done in found.transfer]:
                found = replace(
                    found,
                    transfer=[*found.transfer, job.transfer(fitted, whole, new, sides.groups)],
                )
                store.save_json(run.probing, found := replace(found, conclusion=found.concluded()))
        return replace(found, report=report_probe(run, run.report))


def unseen(
    data: Labelled,
    seen: Collection[str],
    classes: list[str],
    words: bool,
    groups: Sequence[str] = (),
) -> Labelled:
    """The texts of other data that are new to a probe, after checking that it can label them."""
    if bool(data.words) != words:
        raise UnmixError(f"{data.name} does not label {'words' if words else 'whole texts'}.")
    unknown = np.flatnonzero(numbered(data.labels, classes) < 0)
    if len(unknown) > len(data.labels) / 2 * words:  # a treebank may have a few tags of its own
        raise UnmixError(
            f"{data.name} has the label '{data.labels[unknown[0]][:40]}', in "
            f"{data.describe(data.owners[unknown[0]])}.\n"
            f"The probe's classes are {', '.join(classes)[:200]}; use those."
        )
    new = ~np.isin(data.identities, list(seen))
    if groups and data.groups:
        new &= ~np.isin(data.group_identities, groups)
    if not new.any():
        raise UnmixError(f"Every text or group in {data.name} has been used already.")
    return data.only(new)


def _check_sparse(options: ProbeOptions, has_dictionary: bool) -> None:
    if not has_dictionary:
        if options.latents or "sparse" in (options.kind or ()):
            raise UnmixError("A sparse probe reads latents. Name their run with --dictionary.")
    elif options.kind not in (None, ["sparse"]) or options.site or options.l2 or options.untrained:
        raise UnmixError(
            "--dictionary fits a sparse probe at the dictionary's own site. "
            "Leave out --kind, --site, --l2 and --untrained."
        )


def _dictionary(given: str | Path | Dictionary, model: Model) -> Dictionary:
    found = given if isinstance(given, Dictionary) else Dictionary.load(given, model.device)
    was = found.origin.model
    if was and (was.fingerprint, found.origin.bos) != (model.id.fingerprint, model.tokenizer.bos):
        raise UnmixError(f"The dictionary was trained on {was.short}, not on {model.id.short}.")
    return found.to(model.device)
