"""The sort eval: given two features' examples, which of them fires on a new text?"""

from collections.abc import Iterator

import numpy as np
import torch

from unmix.core.dictionary import Dictionary
from unmix.evals.trial import Features, Trial
from unmix.inputs.tokenizer import Tokenizer
from unmix.surveys.firings import Firings
from unmix.surveys.survey import NEIGHBOURS

REPEAT = 8  # a query repeats a shown example if they share this many tokens in a row


class Sort:
    """Queries come from held-out documents, so none shares a document with a shown example."""

    def __init__(
        self, dictionary: Dictionary, features: Features, heldout: Firings, tokenizer: Tokenizer
    ) -> None:
        self.dictionary, self.features = dictionary, features
        self.heldout, self.tokenizer = heldout, tokenizer
        fired = np.bincount(heldout.latents.numpy(), minlength=features.survey.width) > 0
        self.askable: np.ndarray = features.common & fired

    def trials(
        self, count: int, seed: int, *, nearest: bool = False, only: np.ndarray | None = None
    ) -> tuple[list[Trial], int]:
        """Up to `count` trials on distinct pairs, and how many pairs had no fair query.

        A coin picks which of the pair supplies the query; the right answer alternates. With the
        mask `only`, the query is always from one of those latents, and its partner from all.
        """
        latents = np.flatnonzero(self.askable)
        # Both kinds of pair start from the same latents, so a judge reads their examples once.
        order = np.random.default_rng(seed).permutation(latents).tolist()
        order = order if only is None else [latent for latent in order if only[latent]]
        random = np.random.default_rng([seed, nearest])
        trials: list[Trial] = []
        asked, skipped, neighbours = set(), 0, self._neighbours(order)
        for first in order * (1 if nearest else 1 + 2 * count // max(1, len(order))):
            if len(trials) == count:
                break
            others = next(neighbours) if nearest else random.choice(latents, 8).tolist()
            second = next((i for i in others if i != first and self.askable[i]), None)
            if second is None:
                skipped += 1
                continue
            both = [first, second]
            firing, silent = random.permutation(both).tolist() if only is None else both
            if (firing, silent) in asked:
                continue
            asked.add((firing, silent))
            if query := self._query(firing, silent, random):
                answer = 1 + len(trials) % 2
                pair = (firing, silent) if answer == 1 else (silent, firing)
                trials.append(Trial(pair, (query[0],), answer, query[1], str(firing)))
            else:
                skipped += 1
        return trials, skipped

    def _neighbours(self, latents: list[int]) -> Iterator[list[int]]:
        """Exact at any width, and found only for as many latents as get asked about."""
        for i in range(0, len(latents), 512):
            yield from self.dictionary.neighbours(NEIGHBOURS, latents[i : i + 512])[1].tolist()

    def _query(
        self, firing: int, silent: int, random: np.random.Generator
    ) -> tuple[str, float] | None:
        """A window round a uniformly drawn firing, in which the other latent is silent."""
        own = self.heldout.entries(firing)
        alone = self.heldout.silent(silent, self.heldout.places.numpy()[own])
        shown = {
            run
            for example in self.features[firing] + self.features[silent]
            for run in runs(example.tokens)
        }
        entries = torch.from_numpy(random.permutation(own[alone])[:16])
        for ids, values in zip(*self.heldout.around(entries), strict=True):
            tokens = tuple(filter(None, self.tokenizer.pieces(ids[ids >= 0].tolist())))
            if shown.isdisjoint(runs(tokens)):
                return "".join(tokens), self.features.strength(firing, float(values.max()))
        return None


def runs(tokens: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [tokens[i : i + REPEAT] for i in range(max(1, len(tokens) - REPEAT + 1))]
