"""Blocks of activations as shuffled, normalised training batches."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.inputs.activations import Activations

OUTLIER = 5  # times the median norm
GROUP = 32  # blocks shuffled together


@dataclass(frozen=True)
class Frame:
    """Training sees x = (h − mean) · scale, for which E‖x‖² = n, and no h longer than `cutoff`."""

    mean: Tensor
    scale: float
    cutoff: float | None

    def __call__(self, h: Tensor) -> Tensor:
        return (h - self.mean).mul_(self.scale)


def calibrate(activations: Activations, tokens: int, keep_outliers: bool) -> tuple[Frame, Tensor]:
    """Fix the frame on the first `tokens`. Also returns those tokens, raw, outliers left out."""
    count = min(len(activations), math.ceil(tokens * len(activations) / activations.tokens))
    blocks = map(activations.block, track(range(count), "Calibrating", count))
    h = torch.cat([block.h[block.content] for block in blocks])
    norms = h.norm(dim=1)
    cutoff = None if keep_outliers else OUTLIER * float(norms.median()) or None
    h = h[norms <= (cutoff or math.inf)]
    spread = float(h.var(0).mean().sqrt())
    if not spread > 1e-6 * float(h.abs().mean()):
        raise UnmixError("The activations are the same on every token: there is nothing to learn.")
    return Frame(h.mean(0), 1 / spread, cutoff), h


def batches(
    activations: Activations, frame: Frame, size: int, seed: int, start: int = 0
) -> Iterator[Tensor]:
    """Float32 batches [about `size`, n], without end, beginning at step `start`.

    Shuffling is within groups of blocks, seeded by `seed` and the group, and BOS and outliers
    leave a batch only after it is dealt. So a batch is a function of its step alone.
    """
    groups = [range(len(activations))[i : i + GROUP] for i in range(0, len(activations), GROUP)]
    sizes = [sum(len(activations.members(i)) for i in g) * activations.length for g in groups]
    x = frame.mean.new_empty(sizes[0], activations.width, dtype=torch.float16)
    keep = x.new_empty(sizes[0], dtype=torch.bool)
    loaded = None
    for turn, (group, tokens) in enumerate(itertools.cycle(zip(groups, sizes, strict=True))):
        count = math.ceil(tokens / size)
        if start >= count:
            start -= count
            continue
        if group != loaded:
            _load(activations, group, frame, x, keep)
            loaded = group
        order = torch.from_numpy(np.random.default_rng([seed, turn]).permutation(tokens))
        for rows in order.to(x.device).tensor_split(count)[start:]:
            yield x.index_select(0, rows[keep[rows]]).float()
        start = 0


def _load(activations: Activations, group: range, frame: Frame, x: Tensor, keep: Tensor) -> None:
    filled = 0
    for index in track(group, "  capturing", len(group)):
        block = activations.block(index)
        h = block.h.flatten(0, 1)
        span = slice(filled, filled := filled + len(h))
        keep[span] = block.content.flatten() & (h.norm(dim=1) <= (frame.cutoff or math.inf))
        x[span] = frame(h)
