"""The result of a survey: statistics and examples for every latent."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.example import Example
from unmix.surveys.firings import BEFORE

FILE = "survey.safetensors"
TOP = 16  # strongest examples kept for each latent
BINS = 32  # of each latent's histogram; one example is drawn from each
NEIGHBOURS = 8
BANDS = 4  # equal parts of the range from 0 to a latent's maximum


@dataclass(frozen=True)
class _Header:
    tokens: int
    text: str
    pieces: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """What a dictionary's latents did on `tokens` tokens of `text`, BOS and outliers left out.

    Example slots run over the `TOP` strongest, best first, and then one for each histogram bin.
    Tokens are numbers in `pieces`, or -1 where a window or a whole slot is empty.
    """

    tokens: int
    text: str
    pieces: list[str]
    counts: Tensor  # [latent]
    maximum: Tensor  # [latent]
    bin_width: Tensor  # [latent]
    histogram: Tensor  # [latent, BINS], from 0
    windows: Tensor  # [latent, slot, position], tokens
    strengths: Tensor  # [latent, slot, position], activation / maximum
    peaks: Tensor  # [latent, slot], the activation that each example was kept for
    documents: Tensor  # [latent, slot]
    random_windows: Tensor  # [window, position], tokens
    neighbours: Tensor  # [latent, rank]; a baseline's have no ranks, here or below
    cosines: Tensor  # [latent, rank]
    promoted: Tensor  # [latent, rank], tokens; no ranks if the site has no known route to logits

    @property
    def width(self) -> int:
        return len(self.counts)

    @property
    def frequency(self) -> Tensor:
        """The share of tokens on which each latent fires."""
        return self.counts / self.tokens

    def top(self, latent: int, count: int = TOP) -> list[Example]:
        """The strongest examples, no two from one context or with the same run-up to the peak."""
        return self._examples(latent, self.top_slots(latent)[:count])

    def band(self, latent: int, band: int, count: int = BINS) -> list[Example]:
        """Random examples spread over a quarter of the range: band 0 is the faintest, 3 the top."""
        return self._examples(latent, self.band_slots(latent, band, count))

    def band_slots(self, latent: int, band: int, count: int) -> list[int]:
        peaks, windows = self.peaks.numpy()[latent].tolist(), self.windows.numpy()[latent]
        low, high = (peaks[0] * edge / BANDS for edge in (band, band + 1))
        inside = (slot for slot in reversed(range(TOP, TOP + BINS)) if low < peaks[slot] <= high)
        slots = list({windows[slot].tobytes(): slot for slot in inside}.values())
        count = min(count, len(slots))
        return [slots[i * len(slots) // count] for i in range(count)]

    def fires_on(self, latent: int) -> list[str]:
        """The peak tokens of the strongest examples, most common first."""
        peaks = self.windows.numpy()[latent, self.top_slots(latent), BEFORE].tolist()
        pieces = Counter(self.pieces[token] for token in peaks)
        return [piece for piece, _ in pieces.most_common() if piece]

    def promotes(self, latent: int) -> list[str]:
        """The next tokens whose logits the latent's direction raises most, directly."""
        return [self.pieces[token] for token in self.promoted[latent].tolist()]

    def ordinary(self) -> list[tuple[str, ...]]:
        """Windows drawn at random from the text, as tokens."""
        pieces = ((self.pieces[t] for t in row if t >= 0) for row in self.random_windows.tolist())
        return [tuple(filter(None, row)) for row in pieces]

    def top_slots(self, latent: int) -> list[int]:
        return np.flatnonzero(self.peaks.numpy()[latent, :TOP]).tolist()

    def _examples(self, latent: int, slots: list[int]) -> list[Example]:
        windows = self.windows.numpy()[latent, slots].tolist()
        values = self.strengths.numpy()[latent, slots].astype(float) * float(self.maximum[latent])
        return [
            Example.of((self.pieces[t], v) for t, v in zip(window, row, strict=True) if t >= 0)
            for window, row in zip(windows, values.tolist(), strict=True)
        ]

    def save(self, path: Path) -> None:
        tensors = {name: t for name, t in vars(self).items() if isinstance(t, torch.Tensor)}
        store.save_tensors(path, tensors, _Header(self.tokens, self.text, self.pieces))

    @classmethod
    def load(cls, path: str | Path) -> "Survey":
        """Read a run folder's survey, or a file written by `save`."""
        if not (file := store.tensor_file(path, FILE)).exists():
            raise UnmixError(f"There is no survey at {path}. `unmix survey` makes one.")
        tensors, header = store.load_tensors(file, _Header)
        return cls(header.tokens, header.text, header.pieces, **tensors)

    def __repr__(self) -> str:
        return f"Survey({self.width} latents on {self.tokens:,} tokens of {self.text})"
