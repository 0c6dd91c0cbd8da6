"""A fixed amount of evidence for every latent at once, however long the text."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unmix.surveys.firings import BEFORE, LENGTH, Firings
from unmix.surveys.survey import BINS, TOP

RUN_UP = 8  # examples that share this many tokens up to the peak are duplicates
RANDOM_WINDOWS = 256
BYTES_PER_LATENT = (TOP + BINS) * LENGTH * 18  # at the peak, with a chunk's contenders

_HASH = torch.randint(2**40, (RUN_UP,), generator=torch.Generator().manual_seed(0))


class Tally:
    """Each latent has TOP + BINS slots, and each slot holds the best example offered so far.

    For a top slot, best is strongest. For a bin's slot, it is the highest of random tickets, which
    makes a uniform draw. A latent's maximum is not known in advance, so its histogram covers a
    power of two and doubles that by merging neighbouring bins.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.random = torch.Generator(device)
        with device:
            self.tokens = torch.zeros((), dtype=torch.long)
            self.maximum = torch.zeros(width)
            self.span = torch.zeros(width)
            self.histogram = torch.zeros(width, BINS, dtype=torch.long)
            self.tickets = torch.zeros(width, BINS, dtype=torch.long)
            self.ids = torch.full((width, TOP + BINS, LENGTH), -1, dtype=torch.int32)
            self.values = torch.zeros(width, TOP + BINS, LENGTH)
            self.documents = torch.full((width, TOP + BINS), -1, dtype=torch.int32)
            self.random_windows = torch.zeros(0, LENGTH, dtype=torch.long)
            self.random_tickets = torch.zeros(0)

    def state(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def add(self, firings: Firings, seed: Sequence[int]) -> None:
        self.random.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.tokens += firings.tokens
        self.maximum.scatter_reduce_(0, firings.latents, firings.values, "amax")
        self._widen()
        self._add_to_bins(firings)
        self._add_to_top(firings)
        places = (firings.text.segments >= 0).nonzero()[:, 0]
        tickets = torch.rand(len(places), generator=self.random, device=places.device)
        self._offer_random_windows(tickets, firings.text.windows(places))

    def merge(self, other: "Tally") -> None:
        """As if this one had read the other's text too. Uses up the other."""
        self.tokens += other.tokens
        self.maximum = other.maximum = self.maximum.maximum(other.maximum)
        self._widen()
        other._widen()
        self.histogram += other.histogram
        won, self.tickets = other.tickets > self.tickets, self.tickets.maximum(other.tickets)
        for (mine, _), (theirs, _) in zip(self._tables(), other._tables(), strict=True):
            mine[:, TOP:][won] = theirs[:, TOP:][won]
        latents, slots = other.values[:, :TOP, BEFORE].nonzero().T
        self._offer_to_top(latents, [table[latents, slots] for table, _ in other._tables()])
        self._offer_random_windows(other.random_tickets, other.random_windows)

    def _widen(self) -> None:
        needed = self.maximum.log2().ceil().exp2()
        self.span = self.span.where(self.span > 0, needed)
        while len(latents := (self.span < needed).nonzero()[:, 0]):
            self.span[latents] *= 2
            pairs = len(latents), BINS // 2, 2
            counts = self.histogram[latents].view(pairs).sum(2)
            tickets, winner = self.tickets[latents].view(pairs).max(2)
            self.histogram[latents] = torch.cat([counts, torch.zeros_like(counts)], 1)
            self.tickets[latents] = torch.cat([tickets, torch.zeros_like(tickets)], 1)
            kept = TOP + torch.arange(0, BINS, 2).to(winner) + winner
            for table, empty in self._tables():
                table[latents, TOP : TOP + BINS // 2] = table[latents[:, None], kept]
                table[latents, TOP + BINS // 2 :] = empty

    def _add_to_bins(self, firings: Firings) -> None:
        """A bin holds the values above its lower edge, up to and including its upper edge."""
        bins = (firings.values / self.span[firings.latents] * BINS).ceil().long().clamp(1, BINS) - 1
        cells = firings.latents * BINS + bins
        self.histogram += cells.bincount(minlength=self.histogram.numel()).view(-1, BINS)
        tickets = torch.randint(1, 2**62, cells.shape, generator=self.random, device=cells.device)
        best = self.tickets.view(-1).scatter_reduce_(0, cells, tickets, "amax")
        won = (tickets == best[cells]).nonzero()[:, 0]
        for (table, _), new in zip(self._tables(), self._examples(firings, won), strict=True):
            table[firings.latents[won], TOP + bins[won]] = new

    def _add_to_top(self, firings: Firings) -> None:
        # Contenders beat their latent's weakest top example, and are the best of their context.
        peaks = self.values[:, :TOP, BEFORE]
        entries = (firings.values > peaks[:, -1][firings.latents]).nonzero()[:, 0]
        latents, segments = firings.latents[entries], firings.text.segments[firings.places[entries]]
        entries = entries[_best_of_each(latents << 32 | segments, firings.values[entries])]
        self._offer_to_top(firings.latents[entries], self._examples(firings, entries))

    def _offer_to_top(self, latents: Tensor, examples: list[Tensor]) -> None:
        """The examples compete with what their latents already hold."""
        touched = latents.unique()
        held = (table[touched, :TOP].flatten(0, 1) for table, _ in self._tables())
        pool = [torch.cat(both) for both in zip(held, examples, strict=True)]
        latents = torch.cat([touched.repeat_interleave(TOP), latents])
        run_up = (pool[0][:, BEFORE + 1 - RUN_UP : BEFORE + 1] * _HASH.to(latents)).sum(1)
        peaks = pool[1][:, BEFORE]
        kept = _best_of_each(latents << 40 | run_up % 2**40, peaks)
        kept = kept[peaks[kept].argsort(descending=True, stable=True)]
        kept = kept[latents[kept].argsort(stable=True)]
        rank = torch.arange(len(kept), device=kept.device)
        rank -= torch.searchsorted(latents[kept], latents[kept])
        kept, rank = kept[rank < TOP], rank[rank < TOP]
        for (table, _), rows in zip(self._tables(), pool, strict=True):
            table[latents[kept], rank] = rows[kept]

    def _offer_random_windows(self, tickets: Tensor, windows: Tensor) -> None:
        tickets = torch.cat([self.random_tickets, tickets])
        self.random_tickets, won = tickets.topk(min(RANDOM_WINDOWS, len(tickets)))
        self.random_windows = torch.cat([self.random_windows, windows])[won]

    def _tables(self) -> list[tuple[Tensor, int]]:
        return [(self.ids, -1), (self.values, 0), (self.documents, -1)]

    def _examples(self, firings: Firings, entries: Tensor) -> list[Tensor]:
        ids, values = firings.around(entries)
        return [ids.int(), values, firings.text.documents[firings.places[entries]].int()]


def _best_of_each(groups: Tensor, values: Tensor) -> Tensor:
    """The index of the largest value in each group."""
    order = values.argsort(descending=True, stable=True)
    ordered, regrouped = groups[order].sort(stable=True)
    return order[regrouped][ordered.diff(prepend=ordered[:1] - 1) != 0]
