"""Drawing tokens such that a text's luck does not depend on what else is in its batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Sampler:
    """A `transformers` logits processor that draws each text's token and rules out the others.

    A token is found by one uniform number in the cumulative probabilities, which is several times
    as quick as `multinomial`. Texts with the same stream get the same numbers.
    """

    def __init__(self, temperature: float, seed: int, streams: Sequence[int]) -> None:
        self.temperature = temperature
        self.chances = [np.random.default_rng([seed % 2**63, stream]) for stream in streams]

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        summed = (logits / self.temperature).softmax(1).cumsum(1)
        draws = summed.new_tensor([[1 - chance.random()] for chance in self.chances])
        drawn = torch.searchsorted(summed, draws * summed[:, -1:]).clamp(max=logits.shape[1] - 1)
        return torch.full_like(logits, -torch.inf).scatter(1, drawn, 0)
