"""A question together with what the judge must not see."""

from dataclasses import dataclass, replace

import numpy as np

from unmix.judges.question import Feature, Question
from unmix.surveys.survey import Survey

SHOWN = 10  # examples of each feature; a latent with fewer is too rare to ask about


@dataclass(frozen=True)
class Trial:
    """`answer` is the option that fired, 1 or 2; `strength` is its activation over the latent's
    maximum in the survey. Trials in one `cluster` are not independent."""

    latents: tuple[int, ...]
    texts: tuple[str, ...]
    answer: int
    strength: float
    cluster: str

    def swapped(self) -> "Trial":
        return replace(
            self, latents=self.latents[::-1], texts=self.texts[::-1], answer=3 - self.answer
        )


class Features:
    """The latents of a survey as a judge sees them."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.common: np.ndarray = survey.peaks.numpy()[:, SHOWN - 1] > 0
        self._shown: dict[int, Feature] = {}

    def __getitem__(self, latent: int) -> Feature:
        if latent not in self._shown:
            self._shown[latent] = tuple(self.survey.top(latent, SHOWN))
        return self._shown[latent]

    def strength(self, latent: int, activation: float) -> float:
        return activation / float(self.survey.maximum[latent])

    def question(self, trial: Trial) -> Question:
        return Question(tuple(self[latent] for latent in trial.latents), trial.texts)
