"""The simplest judge, as a control: another judge that only ties it is matching words."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from unmix.judges.question import Feature, Judge, Question, Verdict


class OverlapJudge(Judge):
    name = "overlap"
    description = "The overlap judge only looks for the words that a latent fired on."
    symmetric = True

    def __call__(self, questions: Sequence[Question]) -> list[Verdict]:
        known, verdicts = cache(_fired_on), []
        for question in questions:
            shared = [
                {word: fired[word] for word in _words(text) if word in fired}
                for feature, text in question.options
                for fired in [known(feature)]
            ]
            first, second = (sum(words.values()) for words in shared)
            reasons = (f"Option {i} shares {[*words]}." for i, words in enumerate(shared, 1))
            # Option 1 is right half of the time, so a tie scores chance.
            verdicts.append(Verdict(1 if first >= second else 2, " ".join(reasons)))
        return verdicts


_WORD = re.compile(r"\w+|[^\w ]")


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def _fired_on(feature: Feature) -> Counter[str]:
    """How many examples have their peak in each word."""
    found = Counter[str]()
    for example in feature:
        end = sum(map(len, example.tokens[: example.peak + 1]))
        matches = _WORD.finditer(example.text)
        found.update(match[0].lower() for match in matches if match.start() < end <= match.end())
    return found
