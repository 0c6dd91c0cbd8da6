"""Trying edits on a set of prompts: the samples, their effect and their fluency."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, stdtrit

from unmix.core.display import progress
from unmix.core.edits import Edit
from unmix.core.errors import UnmixError
from unmix.core.stats import Ratio
from unmix.inputs import endings
from unmix.inputs.labelled import plain
from unmix.steering.cost import Fluency
from unmix.steering.effects import Effect
from unmix.steering.material import Question, Style

ANSWERS = "Probability of the positive answer, out of the two"
QUESTION_SAMPLES = 16  # where answers give the effect, samples serve only to check fluency


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    seed: int


@dataclass
class Trial:
    """One edit, with `lead` before the prompts. `draws` number the samples that it gets."""

    edit: Edit
    lead: str = ""
    draws: Sequence[int] | None = None
    written: list[list[int]] | None = None
    effects: np.ndarray | None = None


class Trials:
    """Sample i continues prompt i mod their number, with the same luck under every edit.

    With no `effect`, the prompts are questions and the effect is their answers' probability.
    """

    def __init__(
        self,
        style: Style,
        prompts: list[Any],
        samples: int,
        effect: Effect | None,
        sampling: Sampling,
    ) -> None:
        self.style, self.model, self.effect, self.sampling = style, style.model, effect, sampling
        self.prompts = prompts[:samples]
        self.samples = samples if effect and sampling.temperature else len(self.prompts)
        self._advance: Callable[[float], None] = lambda _: None

    @contextmanager
    def showing(self, what: str, trials: int) -> Iterator[None]:
        """A progress bar for about this many trials."""
        with progress(what, trials * self.samples) as self._advance:
            yield
        self._advance = lambda _: None

    def check(self, lead: str) -> None:
        for prompt in self.prompts:
            answers = self.style.answers(prompt) if isinstance(prompt, Question) else []
            after = max([self.sampling.max_new_tokens, *map(len, answers)])
            if (length := len(self.style.prompt(prompt, lead)) + after) > self.model.max_context:
                raise UnmixError(
                    f"The prompt {shown(prompt)[:40]!r} needs {length:,} tokens with its reply"
                    f"{' and the instruction' * bool(lead)}, and {self.model.max_context:,} fit."
                )

    def measure(self, trials: Sequence[Trial]) -> None:
        """Fill in the effects. The trials have one lead."""
        if self.effect:
            self.write(trials)
            prompts = [shown(self.prompts[i]) for trial in trials for i in self._asked(trial)]
            texts = [text for trial in trials for text in self.texts(trial)]
            ends = np.cumsum([len(self._asked(trial)) for trial in trials])
            effects = np.split(self.effect(prompts, texts), ends[:-1])
        else:
            asked = [
                (self.style.prompt(q, trials[0].lead), self.style.answers(q)) for q in self.prompts
            ]
            pairs = [(prompt, answer) for prompt, answers in asked for answer in answers]
            edits = [trial.edit for trial in trials]
            losses = endings.summed_losses(self.model, pairs, edits, lambda n: self._advance(n / 2))
            effects = list(expit(losses[:, 1::2] - losses[:, ::2]))
        for trial, found in zip(trials, effects, strict=True):
            trial.effects = found

    def write(self, trials: Sequence[Trial]) -> None:
        trials = [trial for trial in trials if trial.written is None]
        jobs = [
            (trial.edit, self.style.prompt(self.prompts[i % len(self.prompts)], trial.lead), i)
            for trial in trials
            for i in self._draws(trial)
        ]
        written = endings.continued(self.model, jobs, **vars(self.sampling), share=True)
        for trial in trials:
            trial.written = [next(written) for _ in self._draws(trial)]
            self._advance(len(trial.written))

    def texts(self, trial: Trial) -> list[str]:
        self.write([trial])
        return [self.model.tokenizer.text(ids) for ids in trial.written or ()]

    def fluency(self, trial: Trial) -> Fluency:
        """Perplexity is that after the bare prompt, so a lead gets no credit for its own words."""
        self.write([trial])
        prompts = [self.style.prompt(self.prompts[i]) for i in self._asked(trial)]
        pairs = list(zip(prompts, trial.written or (), strict=True))
        self._advance(len(pairs))
        return Fluency.of(self.model, pairs, self._asked(trial))

    def ratio(self, trial: Trial) -> Ratio | None:
        """The mean effect, in clusters by prompt. None if no sample got a score."""
        assert trial.effects is not None
        prompts = np.array(self._asked(trial) if self.effect else range(len(self.prompts)))
        scored = np.isfinite(trial.effects)
        return Ratio.of(trial.effects[scored], 1, prompts[scored]) if scored.any() else None

    def _draws(self, trial: Trial) -> Sequence[int]:
        if not self.effect:
            return range(min(QUESTION_SAMPLES, self.samples))
        return trial.draws or range(self.samples)

    def _asked(self, trial: Trial) -> list[int]:
        return [i % len(self.prompts) for i in self._draws(trial)]


def null_ceiling(effects: Sequence[np.ndarray], sampled: bool) -> float:
    """The true effect that one null direction in twenty would exceed, from each one's effects.

    If those are `sampled`, much of the spread between their means is luck, which is taken out.
    """
    scored = [some for each in effects if len(some := each[np.isfinite(each)])]
    means, count = np.array([some.mean() for some in scored]), len(scored)
    luck = np.mean([some.var() / max(1, len(some) - 1) for some in scored]) if sampled else 0
    spread = np.sqrt(max(0, means.var(ddof=1) - luck) * (1 + 1 / count))
    return float(means.mean() + stdtrit(count - 1, 0.95) * spread)


def shown(prompt: Any) -> str:
    return prompt.question if isinstance(prompt, Question) else plain(prompt)
