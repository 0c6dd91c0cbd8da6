"""Drawing tokens such that a text's luck does not depend on what else is in its batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unmix.core.hardware import chunk_bytes


class Sampler:
    """A `transformers` logits processor that draws each text's token and rules out the others.

    A token is found by one uniform number in the cumulative probabilities, which is several times
    as quick as `multinomial`. Texts with the same stream get the same numbers.
    It overwrites the logits, a few rows at a time while they are in the cache.
    """

    def __init__(self, temperature: float, seed: int, streams: Sequence[int]) -> None:
        self.temperature = temperature
        self.chances = [np.random.default_rng([seed % 2**63, stream]) for stream in streams]

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        draws = logits.new_tensor([[1 - chance.random()] for chance in self.chances])
        size = max(1, chunk_bytes(logits.device) // 4 // logits[0].nbytes)
        for rows, draw in zip(logits.split(size), draws.split(size), strict=True):
            summed = rows.div_(self.temperature).softmax(1).cumsum_(1)
            drawn = torch.searchsorted(summed, draw * summed[:, -1:]).clamp(max=rows.shape[1] - 1)
            rows.fill_(-torch.inf).scatter_(1, drawn, 0)
        return logits
