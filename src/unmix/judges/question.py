"""What a judge is asked, and what it answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from unmix.core.example import Example

Feature = tuple[Example, ...]  # a latent, known to the judge only by its strongest examples

UNANSWERED = "unanswered"


@dataclass(frozen=True)
class Question:
    """Two features and one text: which of them fires on it? (sort)

    Or one feature and two texts: on which of them does it fire? (contrastive)
    As a control, that feature may have no examples.
    """

    features: tuple[Feature, ...]
    texts: tuple[str, ...]

    @property
    def options(self) -> list[tuple[Feature, str]]:
        """The two (feature, text) pairings. On exactly one, the feature fires."""
        return [(feature, text) for feature in self.features for text in self.texts]


@dataclass(frozen=True)
class Verdict:
    """Option 1 or 2, with the reasoning; or None, and perhaps what kind of `failure` it was."""

    choice: int | None
    reason: str = ""
    failure: str | None = None


class Judge:
    """Subclass this for a judge of your own."""

    name: str
    description = ""  # for reports
    symmetric = False  # whether it ignores the order of the options, so one order is enough
    repeatable = True  # whether asking again would change nothing

    @classmethod
    def on(cls, device: torch.device) -> "Judge":
        """How a judge that is given by name is made."""
        return cls()

    def __call__(self, questions: Sequence[Question]) -> list[Verdict]:
        raise NotImplementedError

    @property
    def identity(self) -> str:
        """Stored evals are found by this."""
        return self.name

    def check(self) -> None:
        """Raise before training, if judging could not succeed after it."""

    def prepare(self, questions: Iterable[Question]) -> None:
        """Sees all of a command's questions, before they are asked a dictionary at a time."""
