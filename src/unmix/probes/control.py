"""The control task of Hewitt and Liang 2019: a random label for each key, on every side alike."""

import re
from dataclasses import dataclass

import numpy as np

from unmix.probes.split import TEST, TRAIN, Split

LEAST_RECURRING = 0.8  # the share of test labels whose key occurs in training
LEAST_KEYS = 10


@dataclass(frozen=True)
class Control:
    """`ceiling` is the share of test labels that memorising could get right."""

    key: str
    ceiling: float
    not_applicable: str | None

    def __str__(self) -> str:
        if self.not_applicable:
            return f"A control task keyed on {self.key} is not applicable: {self.not_applicable}."
        return (
            f"The control task gives a random label to {self.key}; "
            f"{self.ceiling:.0%} of the test labels have a key that occurs in training."
        )


def control_task(
    split: Split, name: str | None, seed: int
) -> tuple[Control, list[np.ndarray] | None]:
    """The control, and each side's labels if a probe could both pass and fail it.

    If keys do not recur, every probe scores chance, and a high selectivity would mean nothing.
    """
    data = split.data
    if data.words:
        key, keys = "each word type", data.keys or data.items
    elif data.keys:
        key, keys = "each key", data.keys
    else:
        key, keys = "each last word", [last_word(text) for text in data.items]
    distinct, numbers = np.unique(np.array(keys, object), return_inverse=True)
    drawn = np.random.default_rng([seed, 1]).choice(split.y[TRAIN], len(distinct))
    train, test = numbers[split.items[TRAIN]], numbers[split.items[TEST]]
    recurs, reason = np.isin(test, train), None
    if recurs.mean() < LEAST_RECURRING:
        reason = f"only {recurs.mean():.0%} of the test labels have a key that occurs in training"
    elif (found := len(np.unique(test[recurs]))) < LEAST_KEYS:
        reason = f"only {found} different key(s) recur"
    elif np.bincount(test).max() > len(test) / 2 or len(np.unique(drawn[train])) < 2:
        reason = "most of its labels would be the same"
    control = Control(f"each {name}" if name else key, float(recurs.mean()), reason)
    return control, None if reason else [drawn[numbers[items]] for items in split.items]


def last_word(text: str) -> str:
    return "".join(re.findall(r"\w+", text[-200:].casefold())[-1:])
