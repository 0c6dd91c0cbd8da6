"""Labels that need no language model: the plain rule that best picks out a latent's examples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from unmix.core.example import Example

Window = tuple[str, ...]  # tokens
Clue = tuple[str, ...]  # its kind, then one word or two

# Each kind of clue, the simplest first, and how a rule of that kind begins.
KINDS = {
    "token": "",
    "pair": "",
    "ending": "tokens ending in ",
    "after": "the token after ",
    "near": "text with ",
}
MOST = 5  # clues in a rule
MARGIN = 0.1  # by which a less simple kind must fit better
UNCLEAR = 0.3


@dataclass(frozen=True)
class Rule:
    """`fit` is the share of the examples that have a clue, less the share of ordinary text."""

    clues: tuple[Clue, ...]
    fit: float

    def matches(self, window: Window) -> bool:
        words = " ".join([*map(_word, window), ""])
        # Every clue ends one of the words, which rules most windows out at once.
        if not any(f"{clue[1]} " in words for clue in self.clues):
            return False
        return not _anywhere(window).isdisjoint(self.clues)

    def __str__(self) -> str:
        spelled = (" after ".join(f"“{word}”" for word in words) for _, *words in self.clues)
        text = KINDS[self.clues[0][0]] + ", ".join(spelled)
        return f"unclear; perhaps {text}" if self.fit < UNCLEAR else text


class Rules:
    def __init__(self, ordinary: Sequence[Window]) -> None:
        self.total, self.ordinary = max(1, len(ordinary)), _index(map(_anywhere, ordinary))

    def __call__(self, examples: Sequence[Example]) -> Rule:
        index = _index([*_at(e.tokens, e.peak), *_near(e.tokens)] for e in examples)
        best, *others = (self._rule(kind, index, len(examples)) for kind in KINDS)
        for rule in others:
            best = rule if rule.fit > best.fit + MARGIN else best
        return best

    def _rule(self, kind: str, index: dict[Clue, set[int]], examples: int) -> Rule:
        """Add clues while each covers more of the examples than it does of ordinary text."""
        own = {clue: found for clue, found in index.items() if clue[0] == kind}
        # A word that is merely near the peak of one example is there by chance.
        own = {c: found for c, found in own.items() if len(found) > (kind != "token")}
        clues, hits, alarms, fit = list[Clue](), set[int](), set[int](), -1.0
        while own and len(clues) < MOST:
            fits = {
                clue: len(hits | found) / examples - len(alarms | self._alarms(clue)) / self.total
                for clue, found in own.items()
            }
            if fits[clue := max(fits, key=fits.__getitem__)] <= fit:
                break
            clues.append(clue)
            hits, alarms, fit = hits | own.pop(clue), alarms | self._alarms(clue), fits[clue]
        return Rule(tuple(clues), fit)

    def _alarms(self, clue: Clue) -> set[int]:
        return self.ordinary.get(clue, set())


def _index(texts: Iterable[Iterable[Clue]]) -> dict[Clue, set[int]]:
    found = defaultdict(set)
    for number, clues in enumerate(texts):
        for clue in clues:
            found[clue].add(number)
    return found


@lru_cache(2**18)
def _word(token: str) -> str:
    return token.strip().lower() or token.replace("\n", "⏎").replace(" ", "␣").replace("\t", "⇥")


def _at(tokens: Window, i: int) -> Iterator[Clue]:
    yield "token", (word := _word(tokens[i]))
    if word.isalpha():
        yield from (("ending", word[-n:]) for n in (3, 2) if len(word) > n)
    if i:
        yield "after", (before := _word(tokens[i - 1]))
        yield "pair", word, before


def _near(tokens: Window) -> Iterator[Clue]:
    return (("near", word) for word in map(_word, tokens) if len(word) > 2 and word.isalpha())


def _anywhere(tokens: Window) -> set[Clue]:
    return {*_near(tokens), *(clue for i in range(len(tokens)) for clue in _at(tokens, i))}
