"""Per-token figures, gathered a block at a time."""

from collections import defaultdict

import torch
from torch import Tensor


class Columns:
    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, **figures: Tensor) -> None:
        for name, values in figures.items():
            self._parts[name].append(values.cpu())

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat(self._parts[name])
