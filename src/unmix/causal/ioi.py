"""Indirect-object prompts (Wang et al. 2022), the example task. The lists are model-written."""

import random

from unmix.causal.task import Interchange
from unmix.inputs.model import Model

# For testing, and for learning: the two share no template, name, place or thing.
_TEMPLATES = (
    ["Then, {} and {} were working at the {place}. {giver} decided to give a {thing} to"],
    [
        "When {} and {} arrived at the {place}, {giver} handed a {thing} to",
        "While {} and {} were waiting by the {place}, {giver} passed a {thing} to",
        "After {} and {} left the {place} together, {giver} offered a {thing} to",
    ],
)
_NAMES = (
    "Alice Brian Carol David Emma Frank Grace Henry Jane Kevin Laura Mark Nancy Paul Rose Simon",
    "Adam Beth Chris Diana Eric Helen Jack Kate Luke Maria Nick Peter Rachel Sam Tim Victoria",
)
_PLACES = "office garden hospital library market", "station school beach church harbour"
_THINGS = "ring book drink basket ticket", "pen letter coat cake key"


def ioi(
    model: Model, count: int, *, learning: bool = False, counterfactual: bool = False, seed: int = 0
) -> list[Interchange]:
    """Pairs whose source has the other person give, and so has the other answer.

    If `counterfactual`, the source instead swaps the first two names (Makelov et al. 2023). Its own
    answer stays, but a patch that carries the giver's place in the sentence changes the base's.

    Only words that are one token for the model are used, if there are enough.
    """
    names, places, things = (
        _single(model, words[learning]) for words in (_NAMES, _PLACES, _THINGS)
    )
    chance, found = random.Random(seed), dict[Interchange, None]()
    for _ in range(20 * count):
        giver, other = chance.sample(names, 2)
        order = chance.sample([giver, other], 2)
        template = chance.choice(_TEMPLATES[learning])
        rest = {"place": chance.choice(places), "thing": chance.choice(things)}
        base, source = (template.format(*order, giver=name, **rest) for name in (giver, other))
        if counterfactual:
            source = template.format(*order[::-1], giver=giver, **rest)
        found[Interchange(base, source, other, giver)] = None
        if len(found) == count:
            break
    return list(found)


def _single(model: Model, listed: str) -> list[str]:
    words = listed.split()
    start, *whole = model.tokenizer.encode(["a", *(f"a {word}" for word in words)])
    single = [word for word, ids in zip(words, whole, strict=True) if len(ids) == len(start) + 1]
    return single if len(single) > 2 else words
