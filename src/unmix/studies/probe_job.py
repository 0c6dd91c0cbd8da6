"""The work of `unmix probe`: capture once, search every site, and measure the chosen probe."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.core.direction import Direction
from unmix.core.display import track
from unmix.core.hardware import require_disk, require_memory
from unmix.core.stats import Estimate, Ratio, auroc
from unmix.inputs import pretrained
from unmix.inputs.labelled import Labelled, numbered
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded, Spool, View, widths
from unmix.inputs.tokenizer import is_chat
from unmix.probes.classifier import Classifier, log_odds
from unmix.probes.control import control_task
from unmix.probes.kinds import KINDS, Along, FitSettings
from unmix.probes.ngrams import NGrams
from unmix.probes.probe import Fitted, Probe
from unmix.probes.search import Fit, Search
from unmix.probes.split import SIDES, TEST, Split, related
from unmix.reports.probing import Baseline, Mistake, Probing, Score, Transfer
from unmix.studies.probe_options import ProbeOptions

MISTAKES = 20


@dataclass(frozen=True, eq=False)
class Found:
    kind: str
    view: View
    fit: Fit


class ProbeJob:
    """Checks everything that can be checked without running the model on the data."""

    def __init__(
        self,
        model: Model,
        split: Split,
        options: ProbeOptions,
        dictionary: Dictionary | None,
        seed: int,
        direction: Direction | None = None,
    ) -> None:
        self.direction = direction
        self.model, self.split, self.options, self.seed = model, split, options, seed
        self.kinds = options.kind or ["sparse" if dictionary else "linear"]
        pooling = options.pooling or ("last" if model.causal else "mean")
        if dictionary:
            self.views = [View(dictionary.site, options.pooling or "max", dictionary)]
        else:
            sites = dict.fromkeys(map(model.site, options.site or model.sites.layers()))
            self.views = [View(site, pooling) for site in sites]
        self.encoded = Encoded.of(model, split.data, options.context)
        self.control, self.control_labels = control_task(split, options.control, seed)
        self._on_embeddings: Classifier | None = None

    def check_room(self, folder: Path) -> None:
        sizes = 4 * len(self.split.data.labels) * np.array(widths(self.model, self.views))
        fix = "Name fewer sites with --site, or probe a sample of the data."
        require_disk(sizes.sum(), folder, "Probing", fix)
        weights = self.model.nbytes * self.options.untrained
        require_memory(2.5 * sizes.max() + weights, self.model.device, "Probing", fix)

    def run(self, cache: Path) -> tuple[Probe, Probing]:
        split = self.split
        spool = Spool(cache / "model", self.model, self.encoded, self.views)
        by_site, by_strength = self._sweep(spool, self.kinds, self.control_labels)
        chosen = max(by_site, key=lambda found: found.fit.merit)
        (x,) = spool.read(chosen.view, [split.items[TEST]], self.model.device)
        probe, logits = self._probe(chosen), chosen.fit.classifier(x).cpu()
        test, y, clusters = split.data.only(split.sides == TEST), split.y[TEST], split.test_clusters
        right, rivals = chosen.fit.right, self._rivals(chosen.kind, test, y)
        if self.options.untrained:
            shutil.rmtree(cache / "model")
            rivals["untrained"] = self._untrained(cache / "untrained", chosen.kind)
        top = self._score(chosen)
        return probe, Probing(
            site=top.site,
            kind=top.kind,
            strength=top.strength,
            accuracy=top.accuracy,
            auroc=_auroc(logits, y, clusters),
            control=top.control,
            selectivity=top.selectivity,
            control_task=self.control,
            baselines=_baselines(right, rivals, clusters),
            model=self.model.id.short,
            data=split.data.name,
            pooling=chosen.view.pooling,
            sizes={side: len(items) for side, items in zip(SIDES, split.items, strict=True)},
            recall={
                name: _share(right[y == i], clusters[y == i]).accuracy() if i in y else None
                for i, name in enumerate(split.classes)
            },
            latents=probe.latents,
            by_site=list(map(self._score, by_site)),
            by_strength=list(map(self._score, by_strength)),
            mistakes=_mistakes(test, logits, right, split.classes),
            notes=[*split.notes, *self._notes()],
        )

    def transfer(
        self, probe: Probe, whole: Labelled, fresh: Labelled, groups: list[str]
    ) -> Transfer:
        """On the `fresh` part of a file: the texts that the probe was not fitted or chosen on."""
        y, clusters = numbered(fresh.labels, probe.classes), related(fresh)[fresh.owners]
        logits = probe.logits(self.model, fresh)
        right, rivals = logits.argmax(1).numpy() == y, self._rivals(probe.fitted.kind, fresh, y)
        return Transfer(
            whole.name,
            whole.digest,
            len(whole.texts) - len(fresh.texts),
            _share(right, clusters).accuracy(),
            _auroc(logits, y, clusters),
            _baselines(right, rivals, clusters),
            sum(map(set(groups).__contains__, fresh.group_identities)),
        )

    def _sweep(
        self, spool: Spool, kinds: Sequence[str], control: list[np.ndarray] | None
    ) -> tuple[list[Found], list[Found]]:
        """Each kind's best fit at each site; and at its best site, its fit at every strength."""
        by_site, by_strength, y = list[Found](), list[Found](), self.split.y
        for kind in kinds:
            strengths, found = self._strengths(kind), dict[View, Fit]()
            for view in track(self.views, f"Fitting {KINDS[kind].title}", len(self.views)):
                search = self._search(kind, spool.read(view, self.split.items, self.model.device))
                (found[view],) = search.controlled([search.best(y, strengths)], control)
                del search
            best = max(found, key=lambda view: found[view].merit)
            path = [found[best]]
            if len(strengths) > 1:
                search = self._search(kind, spool.read(best, self.split.items, self.model.device))
                path = search.controlled(search.path(y, strengths, whole=True), control)
                found[best] = max(path, key=lambda fit: fit.merit)
                del search
            by_site += [Found(kind, view, fit) for view, fit in found.items()]
            by_strength += [Found(kind, best, fit) for fit in path]
        return by_site, by_strength

    def _search(self, kind: str, x: Sequence[Tensor], free: bool = False) -> Search:
        settings = FitSettings(len(self.split.classes), self.options.hidden, self.seed)
        if self.direction and not free:
            return Search(Along(x[0], settings, self.direction.read), x)
        return Search(KINDS[kind](x[0], settings), x)

    def _strengths(self, kind: str) -> Sequence[float]:
        given: dict[str, Sequence[float]] = {
            "L2": sorted(self.options.l2 or (), reverse=True),
            "Latents": sorted(self.options.latents or ()),
        }
        return given.get(KINDS[kind].regulariser or "") or KINDS[kind].strengths

    def _rivals(self, kind: str, data: Labelled, y: np.ndarray) -> dict[str, np.ndarray]:
        """Which of the labels y each baseline gets right. The majority is y's own."""
        return {
            "majority": y == np.bincount(y[y >= 0]).argmax(),
            "ngrams": y == self._ngrams(data.items),
            "embeddings": y == self._embeddings("linear" if kind == "sparse" else kind, data),
        }

    @cached_property
    def _ngrams(self) -> NGrams:
        return NGrams(self.split, self.seed)

    def _embeddings(self, kind: str, data: Labelled) -> np.ndarray:
        """What the same kind of probe predicts from the mean of the input embeddings."""
        view = View(self.model.sites.embeddings, "mean")
        if self._on_embeddings is None:
            x = self.encoded.read(self.model, view, lambda x: x)
            sides = [x[items] for items in self.split.items]
            del x
            fit = self._search(kind, sides, free=True).best(self.split.y, self._strengths(kind))
            self._on_embeddings = fit.classifier
        encoded = Encoded.of(self.model, data, self.options.context)
        return encoded.read(self.model, view, self._on_embeddings).argmax(1).cpu().numpy()

    def _untrained(self, cache: Path, kind: str) -> np.ndarray:
        """The same search, on a model with random weights."""
        module = pretrained.untrained(self.model.module, self.seed)
        module = module.to(self.model.device, self.model.module.dtype)
        blank = Model(module, self.model.tokenizer.wrapped, bos=self.model.tokenizer.bos)
        by_site, _ = self._sweep(Spool(cache, blank, self.encoded, self.views), [kind], None)
        return max(by_site, key=lambda found: found.fit.merit).fit.right

    def _probe(self, found: Found) -> Probe:
        dictionary = found.view.dictionary
        fitted = Fitted(
            kind=found.kind,
            classes=self.split.classes,
            site=found.view.site,
            pooling=found.view.pooling,
            words=bool(self.split.data.words),
            context=self.options.context,
            model=self.model.id,
            bos=self.model.tokenizer.bos,
            dictionary=dictionary.header if dictionary else None,
            chats=all(map(is_chat, self.split.data.texts)),
        )
        return Probe(fitted, found.fit.classifier, dictionary)

    def _score(self, found: Found) -> Score:
        fit, clusters = found.fit, self.split.test_clusters
        task = _share(fit.right, clusters)
        control = None if fit.control_right is None else _share(fit.control_right, clusters)
        return Score(
            found.kind,
            str(found.view.site),
            fit.strength,
            fit.validation,
            task.accuracy(),
            control.accuracy() if control else None,
            task.minus(control, paired=True) if control else None,
        )

    def _notes(self) -> list[str]:
        notes = []
        if cut := int(self.encoded.cut.sum()):
            notes.append(f"Cut {cut:,} text(s) to their first {self.options.context:,} tokens.")
        if shared := self.encoded.shared:
            notes.append(f"{shared:,} word(s) share a token with the word before, as in “don't”.")
        return notes


def _share(right: np.ndarray, clusters: np.ndarray) -> Ratio:
    return Ratio.of(right, 1, clusters)


def _baselines(
    right: np.ndarray, rivals: dict[str, np.ndarray], clusters: np.ndarray
) -> dict[str, Baseline]:
    ours, theirs = _share(right, clusters), {k: _share(r, clusters) for k, r in rivals.items()}
    return {k: Baseline(r.accuracy(), ours.minus(r, paired=True)) for k, r in theirs.items()}


def _auroc(logits: Tensor, y: np.ndarray, clusters: np.ndarray) -> Estimate | None:
    if logits.shape[1] > 2:
        return None
    return auroc(log_odds(logits, 1).numpy()[y >= 0], y[y >= 0] == 1, clusters[y >= 0])


def _mistakes(
    data: Labelled, logits: Tensor, right: np.ndarray, classes: list[str]
) -> list[Mistake]:
    """The most confident first, and no text or word twice."""
    logs, predicted = logits.double().log_softmax(1).max(1)
    wrong = [i for i in logs.argsort(descending=True, stable=True).tolist() if not right[i]]
    first = {data.items[i]: i for i in reversed(wrong)}
    found = []
    for i in [i for i in wrong if first[data.items[i]] == i][:MISTAKES]:
        before, after = "", ""
        if data.words:
            text, (start, end) = data.texts[data.owners[i]], data.spans[i]
            before = "…" * (start > 60) + text[max(0, start - 60) : start]
            after = text[end : end + 60] + "…" * (len(text) > end + 60)
        guess = classes[int(predicted[i])], float(logs[i].exp())
        found.append(Mistake(before, data.items[i][:500], after, data.labels[i], *guess))
    return found
