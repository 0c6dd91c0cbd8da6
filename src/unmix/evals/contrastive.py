"""The contrastive eval: a feature fires on one of two near-identical sentences. Which?"""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest

import numpy as np
import torch
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.evals.pairs import Pair
from unmix.evals.trial import Features, Trial
from unmix.inputs.model import Model


def peak_activations(
    model: Model, dictionaries: Sequence[Dictionary], texts: Sequence[str]
) -> list[Tensor]:
    """For each dictionary, [text, latent]: the maximum over tokens, BOS and outliers left out."""
    tokens = model.tokenize(texts)
    h = model.capture(tokens, dictionaries[0].site)
    scored = tokens.content & dictionaries[0].origin.usual(h)
    text, peaks = scored.nonzero()[:, 0], []
    for dictionary in dictionaries:
        codes = dictionary.encode(h[scored])
        cells = text[codes.tokens] * dictionary.width + codes.latents
        peak = h.new_zeros(len(texts) * dictionary.width)
        peaks.append(
            peak.scatter_reduce_(0, cells, codes.values, "amax").view(len(texts), -1).cpu()
        )
    return peaks


def contrastive_trials(
    model: Model,
    dictionaries: Sequence[Dictionary],
    features: Sequence[Features],
    pairs: Sequence[Pair],
    count: int,
    seed: int,
) -> list[tuple[list[Trial], int]]:
    """For each dictionary: up to `count` trials spread evenly over the pairs, and how many pairs
    had no latent to ask about."""
    pairs = [pairs[i] for i in np.random.default_rng([seed, 2]).permutation(len(pairs))[:count]]
    draws = [np.random.default_rng([seed, 4]) for _ in dictionaries]
    found: list[list[list[tuple[Pair, int, int, float]]]] = [[] for _ in dictionaries]
    for start in range(0, len(pairs), 16):
        batch = pairs[start : start + 16]
        texts = [text for pair in batch for text in (pair.positive, pair.negative)]
        peaks = peak_activations(model, dictionaries, texts)
        for by_pair, peak, known, random in zip(found, peaks, features, draws, strict=True):
            for pair, both in zip(batch, peak.view(len(batch), 2, -1), strict=True):
                differs = ((both > 0).sum(0) == 1) & torch.from_numpy(known.common)
                latents = random.permutation(differs.nonzero()[:, 0].numpy()).tolist()
                value, side = (part.tolist() for part in both[:, latents].max(0))
                by_pair.append([(pair, *one) for one in zip(latents, side, value, strict=True)])

    results = []
    for by_pair, known in zip(found, features, strict=True):
        trials: list[Trial] = []
        in_turn = filter(None, chain.from_iterable(zip_longest(*by_pair)))
        # The right answer alternates, so it is balanced overall and within each concept.
        for pair, latent, side, value in sorted(islice(in_turn, count), key=lambda t: t[0].concept):
            answer, texts = 1 + len(trials) % 2, [pair.positive, pair.negative]
            if side + 1 != answer:
                texts.reverse()
            strength = known.strength(latent, value)
            trials.append(Trial((latent,), tuple(texts), answer, strength, pair.concept))
        results.append((trials, sum(not choices for choices in by_pair)))
    return results
