"""Where latents fired in a stretch of text, and the windows of text around those places."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.inputs.activations import Block

BEFORE, AFTER = 12, 4
OFFSETS = torch.arange(-BEFORE, AFTER + 1)
LENGTH = len(OFFSETS)


@dataclass(frozen=True)
class Text:
    """Rows of tokens laid end to end; a `place` is a position in that line."""

    ids: Tensor
    documents: Tensor
    segments: Tensor  # equal within one row and document; -1 at BOS

    @classmethod
    def of(cls, ids: Tensor, documents: Tensor, content: Tensor) -> "Text":
        begins = documents.diff(prepend=documents[:, :1] - 1) != 0
        segments = begins.flatten().cumsum(0).where(content.flatten(), -1)
        return cls(ids.flatten(), documents.flatten(), segments)

    def windows(self, places: Tensor) -> Tensor:
        """Ids [place, LENGTH] around each place; -1 outside its row or document."""
        around = places[:, None] + OFFSETS.to(places)
        inside = around.clamp(0, len(self.ids) - 1)
        same = (around == inside) & (self.segments[inside] == self.segments[places, None])
        return self.ids[inside].where(same, -1)


@dataclass(frozen=True)
class Firings:
    """Every firing on a text, sorted by latent and then by place."""

    text: Text
    tokens: int  # those encoded: not BOS, not outliers
    latents: Tensor
    places: Tensor
    values: Tensor

    @classmethod
    def of(
        cls,
        dictionaries: Sequence[Dictionary],
        blocks: Iterable[Block],
        device: str | torch.device = "cpu",
    ) -> list["Firings"]:
        """For each of several dictionaries of one origin. Holds one block at a time."""
        parts: list[list[tuple[Tensor, ...]]] = [[] for _ in dictionaries]
        origin, rows, start, tokens = dictionaries[0].origin, [], 0, 0
        for block in blocks:
            h = block.at[origin.site].flatten(0, 1)
            scored = (block.content.flatten() & origin.usual(h)).nonzero()[:, 0]
            x = h.index_select(0, scored)
            for part, dictionary in zip(parts, dictionaries, strict=True):
                codes = dictionary.encode(x, fast=True)
                part.append((codes.latents, scored[codes.tokens] + start, codes.values))
            rows.append((block.ids, block.documents, block.content))
            start, tokens = start + len(h), tokens + len(x)
        text, found = Text.of(*_joined(rows, device)), []
        for latents, places, values in (_joined(part, device) for part in parts):
            order = latents.int().argsort(stable=True)
            found.append(cls(text, tokens, latents[order], places[order], values[order]))
        return found

    def entries(self, latent: int) -> np.ndarray:
        """Where one latent's firings are in the list."""
        return np.arange(*self.latents.numpy().searchsorted([latent, latent + 1]))

    def silent(self, latent: int, places: np.ndarray) -> np.ndarray:
        """Whether the latent is silent in the whole window round each place."""
        own = self.places.numpy()[self.entries(latent)]
        return own.searchsorted(places - BEFORE) == own.searchsorted(places + AFTER, "right")

    def around(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and that latent's activations, each [entry, LENGTH], in the entries' windows."""
        ids = self.text.windows(self.places[entries])
        # A latent's firings in a window are among the entry's neighbours in the sorted list.
        near = (entries[:, None] + OFFSETS.to(entries)).clamp(0, len(self.places) - 1)
        column = self.places[near] - self.places[entries, None] + BEFORE
        own = (
            (self.latents[near] == self.latents[entries, None]) & (column >= 0) & (column < LENGTH)
        )
        values = self.values.new_zeros(len(entries), LENGTH + 1)
        values.scatter_(1, column.where(own, LENGTH), self.values[near])
        return ids, values[:, :LENGTH].where(ids >= 0, 0)


def _joined(parts: Sequence[tuple[Tensor, ...]], device: str | torch.device) -> list[Tensor]:
    return [torch.cat(column).to(device) for column in zip(*parts, strict=True)]
