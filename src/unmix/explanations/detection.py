"""Detection: given only a label, say in which held-out texts the latent fires."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from unmix.core.example import Example
from unmix.core.stats import Estimate, share
from unmix.evals.sort import runs
from unmix.explanations.rules import Window
from unmix.inputs.tokenizer import Tokenizer
from unmix.surveys.firings import LENGTH, Firings

EACH, FEWEST = 10, 3  # texts of each kind
POOL = 2048  # random windows, from which the silent ones come


@dataclass(frozen=True)
class Test:
    """As many windows in which the latent fires as ones in which it is silent, shuffled."""

    windows: list[Window]
    fires: list[bool]

    def score(self, guesses: Sequence[bool]) -> Estimate:
        right = sum(guess == fires for guess, fires in zip(guesses, self.fires, strict=True))
        return share(right, len(self.fires))


class Tests:
    def __init__(self, heldout: Firings, tokenizer: Tokenizer, seed: int) -> None:
        self.heldout, self.tokenizer, self.seed = heldout, tokenizer, seed
        places = np.flatnonzero(heldout.text.segments.numpy() >= 0)
        self.places = np.sort(np.random.default_rng(seed).permutation(places)[:POOL])
        self.pool = list(self._windows(self.places.tolist()))

    def draw(self, latent: int, shown: Sequence[Example]) -> Test | None:
        """Firings are drawn in proportion to their squares, as in SAEBench. None if too few."""
        random, entries = np.random.default_rng([self.seed, latent]), self.heldout.entries(latent)
        luck = random.exponential(size=len(entries)) / self.heldout.values.numpy()[entries] ** 2
        places = self.heldout.places.numpy()[entries[luck.argsort()[: 4 * EACH]]].tolist()
        seen = {run for example in shown for run in runs(example.tokens)}
        firing: dict[int, Window] = {}
        for place, window in zip(places, self._windows(places), strict=True):
            apart = all(abs(place - other) >= LENGTH for other in firing)
            if apart and seen.isdisjoint(runs(window)):
                firing[place] = window
                seen.update(runs(window))
            if len(firing) == EACH:
                break
        silent = random.permutation(np.flatnonzero(self.heldout.silent(latent, self.places)))
        if (count := min(len(firing), len(silent))) < FEWEST:
            return None
        windows = [*firing.values()][:count] + [self.pool[i] for i in silent[:count]]
        order = random.permutation(2 * count).tolist()
        return Test([windows[i] for i in order], [i < count for i in order])

    def _windows(self, places: Sequence[int]) -> Iterator[Window]:
        rows = self.heldout.text.windows(torch.tensor(places, dtype=torch.long)).tolist()
        return (tuple(filter(None, self.tokenizer.pieces([i for i in r if i >= 0]))) for r in rows)
