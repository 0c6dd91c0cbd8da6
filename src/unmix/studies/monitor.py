"""`unmix monitor`: set a probe's threshold at a false-positive rate, and see what it catches."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from unmix.core import store
from unmix.core.display import note
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed
from unmix.inputs.label_files import read_all
from unmix.inputs.labelled import Labelled, numbered
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded
from unmix.probes import monitor as monitors
from unmix.probes import probe as probes
from unmix.probes.monitor import Calibration, Monitor, Scorer
from unmix.probes.probe import Probe
from unmix.probes.split import LEAST, related
from unmix.probes.threshold import negatives_needed, threshold
from unmix.reports.monitoring import Check, Monitoring
from unmix.studies.folder import Device, RunFolder
from unmix.studies.probe import Files, Sides, unseen
from unmix.studies.probe_options import ColumnOptions, RateOptions
from unmix.studies.report import report_probe

CALIBRATED_ON = "calibration.json"


@dataclass(frozen=True)
class _Used:
    seen: list[str]


class _Sample:
    """Labelled texts that are new to the probe, and which of them are positive."""

    def __init__(
        self, whole: Labelled, seen: list[str], groups: list[str], probe: Probe, positive: int
    ) -> None:
        whole = whole.as_chats() if probe.fitted.chats else whole
        self.data = data = unseen(whole, seen, probe.classes, False, groups)
        self.source = whole.name, whole.digest, len(whole.texts) - len(data.texts)
        self.positive, self.clusters = (
            numbered(data.labels, probe.classes) == positive,
            related(data),
        )

    def encode(self, model: Model, context: int | None) -> None:
        self.encoded = Encoded.of(model, self.data, context)
        if cut := self.encoded.cut.sum():
            note(f"{self.data.name}: cutting {cut:,} text(s) to their first {context:,} tokens.")

    def divide(self, options: RateOptions, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The negatives that set the threshold, and a mask of the texts that then measure it.

        The bound needs independent negatives, so a cluster gives one, drawn at random.
        """
        assert options.rate
        chance, needed = (
            np.random.default_rng(seed),
            negatives_needed(options.rate, options.wanted_confidence),
        )
        shuffled = chance.permutation(np.flatnonzero(~self.positive))
        drawn = chance.permutation(
            shuffled[np.unique(self.clusters[shuffled], return_index=True)[1]]
        )
        if len(drawn) < needed + LEAST:
            raise UnmixError(
                f"A rate of {100 * options.rate:g}% needs {needed:,} unrelated negatives to set it "
                f"and {LEAST} to measure it, and {self.data.name} has {len(drawn):,} that are new "
                "to the probe.\nGive more with --data, or raise --rate."
            )
        drawn = drawn[: max(needed, len(drawn) // 2)]
        return drawn, ~np.isin(self.clusters, self.clusters[drawn])

    def check(self, scores: np.ndarray, limit: float, kept: Any = slice(None)) -> Check:
        return Check.of(self.source, scores[kept], self.positive[kept], self.clusters[kept], limit)


def monitor(
    folder: str | Path,
    *,
    data: Files | None = None,
    test: Files | None = None,
    out: str | Path | None = None,
    model: str | Path | Model | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Monitoring:
    """Calibrate the folder's probe at `rate`, and measure it on held-out and on `test` data.

    `options` are the flags of `unmix monitor`. With no `rate`, the saved threshold is measured.
    """
    names, wanted = ColumnOptions.take(options), RateOptions(**options)
    home, run, seed = RunFolder(folder), RunFolder(out or folder), as_seed(seed)
    probe = Probe.load(home.path, device)
    if probe.fitted.words or not home.sides.exists():
        raise UnmixError(f"A monitor needs the folder of a probe for whole texts, unlike {folder}.")
    sides, sample = store.load_json(home.sides, Sides), None
    columns = replace(sides.columns, **{k: name for k, name in vars(names).items() if name})
    if wanted.rate is None:
        positive = Monitor.load(home.path, device).scorer.positive
        if wanted != RateOptions() or data or out:
            raise UnmixError("To set another threshold, give its --rate too.")
    else:
        positive = probe.number(wanted.positive)
        own = Labelled(sides.texts, sides.labels, sides.clusters, name="The probe's test data")
        own = own.only(numbered(own.labels, probe.classes) >= 0)
        given = read_all(data, replace(columns, borrowed=not (names.column or names.group)))
        groups = sides.groups if given else []
        sample = _Sample(Labelled.joined(given or [own]), sides.seen, groups, probe, positive)
        drawn, rest = sample.divide(wanted, seed)
    used = (
        [sample.data.identities[i] for i in drawn]
        if sample
        else store.load_json(run.path / CALIBRATED_ON, _Used).seen
    )
    others = read_all(test, replace(columns, borrowed=True))
    shifted = [_Sample(one, sides.seen + used, [], probe, positive) for one in others]
    run.check_writable()

    if sample or shifted:
        model = probe.model(model, device)
        if wanted.per_token and not model.causal:
            raise UnmixError("--per-token needs a model that reads from left to right.")
        for one in filter(None, [sample, *shifted]):
            one.encode(model, probe.fitted.context)
    with run.writing():
        _copy_probe(home, run)
        if sample:
            settings = {
                "data": sample.source[1],
                "rate": wanted.rate,
                "confidence": wanted.wanted_confidence,
                "positive": probe.classes[positive],
                "per-token": wanted.per_token,
                "seed": seed,
            }
            run.claim("monitor", settings, has_work=run.monitoring.exists())
            if not run.monitoring.exists():
                assert isinstance(model, Model)
                scores = Scorer(probe, positive, wanted.per_token)(model, sample.encoded)
                found = _calibrated(sample, scores, drawn, rest, wanted, probe.classes[positive])
                store.save_json(run.path / CALIBRATED_ON, _Used(used))
                store.save_json(run.path / monitors.FILE, found.calibration)
                store.save_json(run.monitoring, found)
        found, saved = store.load_json(run.monitoring, Monitoring), Monitor.load(run.path, device)
        for one in shifted:
            if one.source[1] not in [done.digest for done in found.shifted]:
                assert isinstance(model, Model)
                check = one.check(saved.scorer(model, one.encoded), saved.threshold)
                store.save_json(
                    run.monitoring, found := replace(found, shifted=[*found.shifted, check])
                )
        return replace(found, report=report_probe(run, run.report))


def _calibrated(
    sample: _Sample,
    scores: np.ndarray,
    drawn: np.ndarray,
    rest: np.ndarray,
    options: RateOptions,
    positive: str,
) -> Monitoring:
    assert options.rate
    rate, confidence = options.rate, options.wanted_confidence
    # Scores move by rounding from batch to batch, and a tie with the threshold must stay unflagged.
    limit = threshold(scores[drawn], rate, confidence)
    limit += 1e-3 * max(1, abs(limit))
    longest = max(len(sample.encoded.ids[i]) for i in drawn)
    calibration = Calibration(
        positive, limit, rate, confidence, options.per_token, len(drawn), longest
    )
    spare = len(scores) - len(drawn) - int(rest.sum())
    notes = [
        f"{spare:,} duplicate(s) or group members of the calibrating negatives are not measured."
    ]
    return Monitoring(calibration, sample.check(scores, limit, rest), [], notes * bool(spare))


def _copy_probe(home: RunFolder, run: RunFolder) -> None:
    """A second threshold gets a folder of its own, with a copy of the probe."""
    if run.path.resolve() == home.path.resolve():
        return
    run.claim_study("probe", home.settings("probe"), has_work=run.probing.exists())
    for name in (probes.FILE, home.sides.name, home.probing.name):
        if not run.probing.exists():
            with store.atomic(run.path / name) as scratch:
                shutil.copyfile(home.path / name, scratch)
