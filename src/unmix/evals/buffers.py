"""Per-token figures, gathered a block at a time."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor


class Buffers:
    """Each column grows in one buffer.

    A list of small tensors would be scattered between the large ones that made them, and that
    memory could not be used again: the process would grow with every block.
    """

    def __init__(self) -> None:
        self._bytes: dict[str, bytearray] = defaultdict(bytearray)
        self._types: dict[str, np.dtype] = {}

    def add(self, **figures: Tensor) -> None:
        for name, values in figures.items():
            array = values.cpu().numpy()
            self._types[name] = np.dtype((array.dtype, array.shape[1:]))
            self._bytes[name] += array.tobytes()

    def __getitem__(self, name: str) -> Tensor:
        return torch.from_numpy(np.frombuffer(self._bytes[name], self._types[name]))
