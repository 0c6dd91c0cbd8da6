"""What a judge is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from unmix.core.example import Example

Feature = tuple[Example, ...]  # a latent, known to the judge only by its strongest examples


@dataclass(frozen=True)
class Question:
    """Two features and one text: which of them fires on it? (sort)

    Or one feature and two texts: on which of them does it fire? (contrastive)
    """

    features: tuple[Feature, ...]
    texts: tuple[str, ...]

    @property
    def options(self) -> list[tuple[Feature, str]]:
        """The two (feature, text) pairings. On exactly one, the feature fires."""
        return [(feature, text) for feature in self.features for text in self.texts]


@dataclass(frozen=True)
class Verdict:
    """Option 1 or 2; or None, for no answer, with the reason."""

    choice: int | None
    reason: str = ""


class Judge(Protocol):
    name: str
    description: str  # one sentence for reports

    def __call__(self, questions: Sequence[Question]) -> list[Verdict]: ...
