"""From the options of `unmix steer` to what it tries, checked before the model does any work."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from unmix.chat.chat import Chat
from unmix.chat.options import ChatOptions
from unmix.core.direction import Direction
from unmix.core.edits import Clamp
from unmix.core.errors import UnmixError
from unmix.core.options import from_file
from unmix.core.site import Site
from unmix.inputs.label_files import Columns
from unmix.inputs.labelled import plain
from unmix.inputs.model import Model
from unmix.steering import effects, levers
from unmix.steering.effects import Effect
from unmix.steering.levers import Contrast, Lever
from unmix.steering.material import (
    Classes,
    Examples,
    Question,
    Style,
    built_in,
    read_examples,
    read_prompts,
)
from unmix.studies import saved
from unmix.studies.steer_options import EffectOptions, SourceOptions, SteerOptions

LEAST = 4  # prompts for validation, and for the test
MAX_NEUTRAL = 200


@dataclass
class SteerPlan:
    """Everything that can be read without the model. `prompts` are for validation and the test."""

    source: SourceOptions
    options: SteerOptions
    name: str
    examples: Examples | None
    given: Direction | Clamp | None
    prompts: list[list[Any]] | None
    neutral: list[str]
    shown: list[str]  # examples of the concept, for the prompt baseline
    notes: list[str]
    seed: int

    @classmethod
    def of(
        cls,
        source: SourceOptions,
        options: SteerOptions,
        columns: Columns,
        seed: int,
    ) -> "SteerPlan":
        ways = source.data, source.pair, source.direction
        if sum(way is not None for way in ways) != 1:
            raise UnmixError("Give one of --data, --pair and --direction.")
        neutral = read_prompts(options.neutral or built_in("neutral"), columns.column)
        if not 10 <= len(neutral) <= MAX_NEUTRAL or not all(isinstance(t, str) for t in neutral):
            raise UnmixError(f"--neutral needs 10 to {MAX_NEUTRAL} different plain texts.")
        plan = cls(source, options, "a direction", None, None, None, neutral, [], [], seed)
        if source.data is not None:
            plan.examples = read_examples(source.data, columns, source.positive)
            first = source.data if isinstance(source.data, str | Path) else None
            first = source.data[0] if isinstance(source.data, list) else first
            plan.name = Path(first).name if isinstance(first, str | Path) else "examples"
        elif source.pair:
            plan.name, plan.shown = " against ".join(map(repr, source.pair)), [source.pair[0]]
        elif source.direction and source.latent is not None:
            plan.given, tokens = saved.clamp(source.direction, source.latent)
            plan.name = f"latent {source.latent}"
            plan.shown = [", ".join(dict.fromkeys(token.strip() for token in tokens[:5]))]
        elif source.direction:
            plan.given = saved.load_direction(source.direction, None, source.positive)
            plan.name = plan.given.origin
            if len(plan.given.write) > 1:
                raise UnmixError(f"Steering takes one direction, and {plan.name} is a subspace.")
        if options.site and (plan.given or source.heads):
            raise UnmixError("This direction has its own site, so leave out --site.")
        if source.pair and options.positions == "reply":
            raise UnmixError("--pair adds to the prompt's first tokens, so leave out --positions.")
        plan._divide(columns.column)
        return plan

    def _divide(self, column: str | None) -> None:
        """No prompt is on two sides, or among the examples."""
        options, examples, chance = self.options, self.examples, np.random.default_rng(self.seed)
        pool, test = (
            None if given is None else self._shuffled(read_prompts(given, column), chance)
            for given in (options.prompts, options.heldout)
        )
        if isinstance(examples, list) and isinstance(examples[0], Question) and pool is None:
            distinct = self._shuffled(list({q[0]: q for q in examples}.values()), chance)
            wanted = options.samples // 4 + options.samples * (test is None)
            pool = distinct[: min(wanted, len(distinct) // (4 if test else 2))]
        if pool is not None or test is not None:
            if pool is None:
                pool, test = test or [], None
                self.notes.append(
                    "With no --prompts, some of --heldout served for validation instead."
                )
            if test is None:
                size = min(len(pool) // 3, options.samples // 4)
                pool, test = pool[:size], pool[size:]
            asked = {_key(one) for one in test}
            self.prompts = [[one for one in pool if _key(one) not in asked], test]
            if min(map(len, self.prompts)) < LEAST:
                raise UnmixError(
                    f"Validation and the test each need {LEAST} prompts or questions of their own, "
                    f"and have {len(self.prompts[0])} and {len(test)}."
                )
        if examples:
            self._sample(
                examples, {_key(one) for side in self.prompts or () for one in side}, chance
            )

    def _sample(self, examples: Examples, asked: set[str], chance: np.random.Generator) -> None:
        sides: list[Any] = (
            [examples.positives, examples.negatives]
            if isinstance(examples, Classes)
            else [examples]
        )
        new = [[one for one in side if _key(one) not in asked] for side in sides]
        kept = [self._shuffled(side, chance)[: self.source.examples] for side in new]
        if not all(kept):
            raise UnmixError("Every example is also a prompt, so none is left for the direction.")
        if (read := sum(map(len, kept))) < (total := sum(map(len, new))):
            self.notes.append(f"Read a sample of {read:,} of {total:,} examples; see --examples.")
        self.examples = Classes(examples.name, *kept) if isinstance(examples, Classes) else kept[0]
        for one in kept[0][:3]:
            answered = isinstance(one, Question) and f"{one.question}\nAnswer: {one.positive}"
            self.shown.append(answered or plain(one[0] if isinstance(one, tuple) else one)[:400])

    @staticmethod
    def _shuffled(items: list[Any], chance: np.random.Generator) -> list[Any]:
        return [items[i] for i in chance.permutation(len(items))]

    @property
    def answered(self) -> bool:
        return bool(self.prompts) and all(isinstance(s[0], Question) for s in self.prompts or ())

    @property
    def positions(self) -> str:
        from_answers = isinstance(self.examples, list) and isinstance(self.examples[0], Question)
        return self.options.positions or ("reply" if from_answers or self.source.heads else "all")

    def sides(self, style: Style) -> list[list[Any]]:
        listed = built_in("requests" if style.chat else "openings")
        return self.prompts or [listed[::3], [one for i, one in enumerate(listed) if i % 3]]

    def leads(self, style: Style, concept: str | None) -> list[str]:
        """What the prompt baseline may put before a prompt."""
        leads = []
        if concept and style.chat:
            leads.append(f"Whatever you are asked, make your reply about {concept}.")
        elif concept:
            leads.append(f"The following text is all about {concept}.")
        if self.shown:
            ask = "Reply in the spirit of these examples." if style.chat else ""
            leads.append("\n\n".join([ask, *self.shown]).strip())
        if not (found := list(self.options.baseline_prompt or leads)):
            raise UnmixError(
                "To compare steering with a prompt, give --concept or --baseline-prompt."
            )
        return found

    def sites(self, model: Model) -> list[Site]:
        if self.source.heads:
            return [model.site(Site("heads", i)) for i in range(len(model.sites.blocks) or 1)]
        if self.options.site:
            return list(dict.fromkeys(map(model.site, self.options.site)))
        outputs = model.sites.layers()[1:]
        inner = outputs[1:-1] or outputs
        return list(dict.fromkeys(inner[round(i)] for i in np.linspace(0, len(inner) - 1, 6)))

    def levers(self, style: Style) -> list[Lever]:
        model = style.model
        if isinstance(self.given, Clamp):
            moved = replace(self.given, dictionary=self.given.dictionary.to(model.device))
            return [levers.clamping(moved)]
        if self.given:
            found = [levers.along(self.given)]
            if self.given.origin == "DAS":  # its sign is chance
                back = levers.along(replace(self.given, write=-self.given.write))
                found.append(replace(back, name=f"{back.name}, reversed"))
            return found
        if self.source.pair:
            return levers.from_pair(model, self.source.pair, self.sites(model))
        assert self.examples
        pooling = self.source.pooling or ("last" if self.source.heads else None)
        contrast = Contrast(
            style, self.examples, sites := self.sites(model), pooling, self.source.context
        )
        if contrast.cut:
            self.notes.append(f"Cut {contrast.cut:,} example(s) to {self.source.context:,} tokens.")
        if self.source.heads:
            return contrast.head_levers(self.source.heads, self.seed)
        return [contrast.lever(site) for site in sites]


def choose_effect(
    options: EffectOptions, chat: ChatOptions, style: Style, replies: Path
) -> Effect | None:
    if options.classifier:
        name = str(Path(options.classifier).expanduser())
        return effects.classifier(name, options.target, style.model.device, not style.chat)
    if options.judge and options.concept:
        (judge := Chat(options.judge, chat, replies, style.model.device)).check()
        return effects.judge(judge, options.concept)
    if given := options.function:
        if not callable(
            function := from_file(given, "function") if isinstance(given, str) else given
        ):
            raise UnmixError("--function must name a function of prompts and texts.")
        return Effect(getattr(function, "__name__", "Your function"), function)
    return effects.words(options.words) if options.words else None


def _key(one: Any) -> str:
    return " ".join(plain(one[0] if isinstance(one, tuple) else one).casefold().split())
