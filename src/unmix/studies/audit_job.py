"""The work of `unmix audit`: each question is put to the module that answers it."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmix.causal import maps, removal
from unmix.causal.erasure import Erasers
from unmix.causal.matching import matches
from unmix.causal.scores import Unable
from unmix.causal.subspace import Subspace
from unmix.causal.task import Decision, Interchange, Task, fitting
from unmix.chat.options import ChatOptions
from unmix.core.direction import Direction
from unmix.core.errors import UnmixError
from unmix.core.stats import auroc
from unmix.inputs.labelled import Labelled, Verbatim
from unmix.inputs.pooling import Encoded, View
from unmix.probes.split import TEST, TRAIN, Split
from unmix.reports import evidence
from unmix.reports.audit import NOT_TESTED, Audit, Evidence
from unmix.steering.material import Cloze, Style
from unmix.studies.causal_options import AuditOptions
from unmix.studies.folder import RunFolder
from unmix.studies.patch import sampled
from unmix.studies.probe import probe
from unmix.studies.steer import steer
from unmix.studies.steer_job import NoSetting
from unmix.studies.steer_options import EffectOptions

FITTED_TOKENS = 20_000
ASK = "Give --data with --ask and --answers"
NEXT_WORD = "Give a model that predicts the next word."


@dataclass(frozen=True)
class Inputs:
    """`texts` stand in for labelled ones where there are none; `words` are what a latent fires
    on; `pooling` is how the direction is read, unless there is a question."""

    split: Split | None
    tests: list[Labelled]
    direction: Direction | None
    pairs: list[Interchange] | None
    neutral: list[str]
    texts: list[str]
    words: list[str]
    run: RunFolder | None
    latent: int | None
    pooling: str
    notes: list[str]


@dataclass(frozen=True)
class Side:
    """Texts to fit on, or to test on, as the model reads them."""

    texts: list[str]
    encoded: Encoded
    positive: np.ndarray | None
    clusters: np.ndarray


class AuditJob:
    def __init__(
        self,
        style: Style,
        inputs: Inputs,
        options: AuditOptions,
        effect: EffectOptions,
        chat: ChatOptions,
        seed: int,
    ) -> None:
        self.style, self.model, self.inputs, self.options = style, style.model, inputs, options
        self.effect, self.chat, self.seed, self.notes = effect, chat, seed, inputs.notes
        self.fit, self.test = self._side(TRAIN), self._side(TEST)
        self.given_task = inputs.pairs and Task.of(
            style, sampled(inputs.pairs, options.samples, seed, self.notes), options.counterfactual
        )
        if (options.answers or inputs.pairs) and not self.model.causal:
            raise UnmixError(
                f"{self.model.id.short} predicts no next word, so it takes no --answers or --pairs."
            )
        if options.answers and Decision.of(style, self.test.texts[0], options.answers).shared:
            raise UnmixError(
                "The --answers begin with the same token. Move their common start into --ask, or "
                "choose other words."
            )
        # With a question, everything is read where it is answered.
        self.pooling = "last" if options.answers else inputs.pooling

    def _side(self, side: int) -> Side:
        if split := self.inputs.split:
            chosen = np.random.default_rng(self.seed).permutation(split.items[side])
            positive = np.array(split.data.labels)[chosen] == "yes"
            # Each class in turn, so that a small sample has both.
            turns = np.where(positive, positive.cumsum(), (~positive).cumsum()).argsort(
                kind="stable"
            )
            turns = turns[: self.options.samples if side == TEST else 4000]
            chosen, positive = chosen[turns], positive[turns]
            texts, clusters = [split.data.texts[i] for i in chosen], split.clusters[chosen]
        else:
            texts, positive = self.inputs.texts[side == TEST :: 2], None
            clusters = np.arange(len(texts))
        ids = [self.style.prompt(text)[self.model.tokenizer.bos :] for text in texts]
        encoded = Encoded.of_texts(self.model, ids, None).checked(
            self.model, texts, "The texts", False
        )
        return Side(texts, encoded, positive, clusters)

    def run(self, folder: RunFolder, concept: str) -> Audit:
        if folder.settings("audit") != folder.settings(
            "started"
        ):  # by an audit with other settings
            for name in ("probe", "steering"):
                shutil.rmtree(folder.path / name, ignore_errors=True)
            folder.claim("started", folder.settings("audit"), has_work=False)
        found = self._probed(folder)
        found["steers"] = self._steered(folder)
        found["needed"], found["carries"] = self._removed(), self._patched()
        found["matched"] = self._matched()
        self.direction.save(folder.path)
        return Audit(
            model=self.model.id.short,
            concept=concept,
            site=str(self.site),
            evidence=found,
            notes=self.notes,
        )

    def _probed(self, folder: RunFolder) -> dict[str, Evidence]:
        split, given = self.inputs.split, self.inputs.direction
        if given:
            self.site = self.model.site(given.site or "")
        if not split:
            lacking = Evidence(NOT_TESTED, "Give labelled texts as --data.")
            return dict.fromkeys(["readable", "beyond_words", "transfers"], lacking)

        def read(data: Labelled) -> Labelled:
            if not self.style.chat:
                return data
            rendered = (self.model.tokenizer.render(chat, True) for chat in data.as_chats().texts)
            return replace(data, texts=list(map(Verbatim, rendered)), groups=data.groups)

        sides = [read(split.data.only(split.sides == side)) for side in range(3)]
        found = probe(
            self.model,
            sides[0],
            validation=sides[1],
            heldout=sides[2],
            test=list(map(read, self.inputs.tests)),
            direction=given,
            site=self.options.site,
            pooling=self.pooling,
            out=folder.path / "probe",
            seed=self.seed,
        )
        self.site = self.model.site(found.site)
        self.notes += found.notes
        return evidence.of_probe(found)

    def _vectors(self, encoded: Encoded, pooling: str) -> Tensor:
        return encoded.read(self.model, View(self.site, pooling), Tensor.cpu)

    @cached_property
    def _fitted(self) -> Tensor:
        return self._vectors(self.fit.encoded, self.pooling)

    @cached_property
    def direction(self) -> Direction:
        """The one given, turned towards the concept; or else the gap between the class means."""
        given, positive = self.inputs.direction, self.fit.positive
        if positive is None:
            assert given
            return given
        gap = self._fitted[positive].mean(0) - self._fitted[~positive].mean(0)
        if not given:
            found = Direction.along(gap, self.site)
            return replace(found, origin="a difference of means", model=self.model.id)
        signs = (given.write.cpu() @ gap >= 0) * 2.0 - 1
        read, write = (part.cpu() * signs[:, None] for part in (given.read, given.write))
        return replace(given, read=read, write=write, offset=given.offset.cpu() * signs)

    @cached_property
    def _task(self) -> Task | None:
        """Each test text is patched from one of the other class."""
        if not (answers := self.options.answers) or self.test.positive is None:
            return None
        texts = np.array(self.test.texts, object)
        sides = zip(texts[self.test.positive], texts[~self.test.positive], strict=False)
        pairs = [Interchange(a, b, *answers) for a, b in sides if a != b]
        return Task.of(self.style, pairs + [Interchange(p[1], p[0], p[3], p[2]) for p in pairs])

    @cached_property
    def _before(self) -> Any:
        return self._task and maps.unpatched(self.model, self._task)

    @cached_property
    def _answered(self) -> bool:
        """Whether the model's answers follow the labels at all."""
        if not self._task:
            return False
        half = len(self._before.base) // 2
        differences = np.concatenate([self._before.base[:half], self._before.source[:half]])
        found = auroc(differences, np.arange(2 * half) < half, range(2 * half))
        if found and found.low > 0.5:
            self.notes += self._task.notes
            if found.value < 0.8:
                self.notes.append(
                    f"The model's answers follow the labels only weakly: AUROC {found:.2f}."
                )
            return True
        self.notes.append(
            f"The model's answers do not follow the labels (AUROC {found:.2f}), so removing is "
            "measured on its loss instead. Try another --ask."
        )
        return False

    def _steered(self, folder: RunFolder) -> Evidence:
        options, effect, inputs = self.options, self.effect, self.inputs
        if not self.model.causal:
            return Evidence(NOT_TESTED, NEXT_WORD)
        if len(self.direction.write) > 1:
            return Evidence(NOT_TESTED, "Give a direction of rank 1.")
        how: dict[str, Any] = vars(effect) | {"samples": options.samples}
        shown = [", ".join(inputs.words)] * bool(inputs.words)
        if self.fit.positive is not None:
            answer = f" {options.answers[0].strip()}" if options.answers else ""
            positives = np.array(self.fit.texts, object)[self.fit.positive][:3]
            shown = ["\n".join(text[-400:] + answer for text in positives)]
        if effect.classifier or effect.words or effect.judge or effect.function:
            pass
        elif options.answers and inputs.split:
            validation = [inputs.split.data.texts[i] for i in inputs.split.items[1]]
            how["positions"] = "reply"
            for name, texts in (("prompts", validation), ("heldout", self.test.texts)):
                how[name] = [Cloze(text, *options.answers) for text in texts]
        elif inputs.words:
            how["words"] = inputs.words
        else:
            return Evidence(NOT_TESTED, f"{ASK}; or give --classifier, --words or --judge.")
        if not (effect.concept or shown):
            return Evidence(NOT_TESTED, "Give --concept, for the prompt to compare with.")
        try:
            found = steer(
                self.model,
                direction=self.direction,
                neutral=inputs.neutral,
                baseline_prompt=None if effect.concept else shown,
                chat=options.chat,
                max_new_tokens=16,
                out=folder.path / "steering",
                seed=self.seed,
                **how | vars(self.chat),
            )
        except NoSetting as error:
            return Evidence("no", str(error).splitlines()[0])
        return evidence.of_steering(found)

    def _removed(self) -> Evidence:
        fit, test, given = self.fit, self.test, self.inputs.direction
        if not self.model.causal:
            return Evidence(NOT_TESTED, NEXT_WORD)
        if not self._answered and max(map(len, test.encoded.ids)) < 2:
            return Evidence(NOT_TESTED, f"{ASK}, or texts of more than one token.")
        if self._answered:
            x, labels, tested = self._fitted, fit.positive, self._vectors(test.encoded, "last")
        else:
            lengths = np.array([len(ids) for ids in fit.encoded.ids])
            some = lengths.cumsum() - lengths < FITTED_TOKENS
            tokens = fit.encoded.only(some).by_token(self.model)
            x, tested = (
                self._vectors(tokens, "last"),
                self._vectors(test.encoded.by_token(self.model), "last"),
            )
            counts = [len(items) for items in tokens.items]
            labels = None if fit.positive is None else fit.positive[some].repeat(counts)
        erasers = Erasers(x, self.site)
        erase = erasers.flattening(given) if given else erasers.leace(labels)  # type: ignore[arg-type]
        if self._answered and self.options.answers and test.positive is not None:
            decisions = [Decision.of(self.style, text, self.options.answers) for text in test.texts]
            prompts = [fitting(self.style, *one) for one in zip(test.texts, decisions, strict=True)]
            asked = prompts, np.array([decision.tokens for decision in decisions])
            found = removal.from_answers(
                self.model, erasers, erase, tested, asked, test.positive, test.clusters, self.seed
            )
        else:
            found = removal.from_text(
                self.model, erasers, erase, tested, test.encoded.ids, self.seed
            )
        return evidence.of_removal(found, self._answered, bool(given))

    def _patched(self) -> Evidence:
        if task := self.given_task:
            before = maps.unpatched(self.model, task)
            try:
                self.notes += [*task.notes, *before.check()]
            except Unable as error:
                return Evidence(NOT_TESTED, f"{str(error).splitlines()[0]} Give other --pairs.")
        elif self._task and self._answered:
            task, before = self._task, self._before
        else:
            return Evidence(NOT_TESTED, f"{ASK} that the model gets right; or give --pairs.")
        return evidence.of_patch(
            Subspace.of(self.model, task, before, self.direction, -1, self.seed)
        )

    def _matched(self) -> Evidence:
        if not (run := self.inputs.run):
            return Evidence(NOT_TESTED, "Give a run's folder as --dictionary.")
        sides = []
        for side in (self.fit, self.test):
            if side.positive is not None:
                sides.append((side.encoded, torch.from_numpy(side.positive).float(), side.clusters))
            else:
                tokens = side.encoded.by_token(self.model)
                target = self.direction(self._vectors(tokens, "last"))[:, 0]
                sides.append((tokens, target, side.clusters.repeat([len(i) for i in tokens.items])))
        dictionaries = run.load_dictionaries(self.model.device)
        pooling = "last" if self.options.answers else "max"
        own, random = matches(self.model, dictionaries, pooling, sides, self.inputs.latent)
        survey = run.load_survey()
        words = {m.latent: survey.fires_on(m.latent)[:2] if survey else [] for m in own}
        links = [run.link(one.latent) for one in own]
        return evidence.of_matches(own, random[:1], words, links, self.fit.positive is not None)
