"""One pass over a corpus that keeps, for every latent at once, a fixed amount of evidence."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from unmix.core import ops
from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.inputs.activations import Activations
from unmix.inputs.model import Model
from unmix.surveys.firings import BEFORE, LENGTH, Firings
from unmix.surveys.survey import BINS, TOP, Survey

BLOCKS_AT_ONCE = {"cpu": 4, "cuda": 16}  # other devices leave the tally to the CPU
RUN_UP = 8  # examples that share this many tokens up to the peak are duplicates
RANDOM_WINDOWS = 256
NEIGHBOURS = 8
PROMOTED = 10
BYTES_PER_LATENT = (TOP + BINS) * LENGTH * 32  # at the peak, while a survey is finished

_HASH = torch.randint(2**40, (RUN_UP,), generator=torch.Generator().manual_seed(0))


def survey_all(
    model: Model, dictionaries: Sequence[Dictionary], activations: Activations, text: str, seed: int
) -> list[Survey]:
    """Survey several dictionaries on one pass over the activations."""
    device = model.device if model.device.type in BLOCKS_AT_ONCE else torch.device("cpu")
    tallies = [Tally(dictionary.width, seed, device) for dictionary in dictionaries]
    stream = track(activations, "Surveying", len(activations))
    while blocks := list(islice(stream, BLOCKS_AT_ONCE[device.type])):
        for tally, firings in zip(tallies, Firings.of(dictionaries, blocks, device), strict=True):
            tally.add(firings)
    each = track(dictionaries, "Collecting examples", len(tallies))
    return [tallies.pop(0).finish(model, dictionary, text) for dictionary in each]


class Tally:
    """Each latent has TOP + BINS slots, and each slot holds the best example offered so far.

    For a top slot, best is strongest. For a bin's slot, it is the highest of random tickets, which
    makes a uniform draw. A latent's maximum is not known in advance, so its histogram covers a
    power of two and doubles that by merging neighbouring bins.
    """

    def __init__(self, width: int, seed: int, device: torch.device) -> None:
        self.random = torch.Generator(device).manual_seed(seed)
        self.width, self.tokens = width, 0
        with device:
            self.maximum = torch.zeros(width)
            self.span = torch.zeros(width)
            self.histogram = torch.zeros(width, BINS, dtype=torch.long)
            self.tickets = torch.zeros(width, BINS, dtype=torch.long)
            self.ids = torch.full((width, TOP + BINS, LENGTH), -1, dtype=torch.int32)
            self.values = torch.zeros(width, TOP + BINS, LENGTH)
            self.documents = torch.full((width, TOP + BINS), -1, dtype=torch.int32)
            self.random_windows = torch.zeros(0, LENGTH, dtype=torch.long)
            self.random_tickets = torch.zeros(0)

    def add(self, firings: Firings) -> None:
        self.tokens += firings.tokens
        self.maximum.scatter_reduce_(0, firings.latents, firings.values, "amax")
        self._widen()
        self._add_to_bins(firings)
        self._add_to_top(firings)
        self._add_random_windows(firings)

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
        self.histogram += cells.bincount(minlength=self.width * BINS).view(-1, BINS)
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

        # They compete with what their latents already hold.
        touched = firings.latents[entries].unique()
        held = (table[touched, :TOP].flatten(0, 1) for table, _ in self._tables())
        pool = [
            torch.cat(both) for both in zip(held, self._examples(firings, entries), strict=True)
        ]
        latents = torch.cat([touched.repeat_interleave(TOP), firings.latents[entries]])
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

    def _add_random_windows(self, firings: Firings) -> None:
        places = (firings.text.segments >= 0).nonzero()[:, 0]
        drawn = torch.rand(len(places), generator=self.random, device=places.device)
        tickets = torch.cat([self.random_tickets, drawn])
        self.random_tickets, won = tickets.topk(min(RANDOM_WINDOWS, len(tickets)))
        self.random_windows = torch.cat([self.random_windows, firings.text.windows(places)])[won]

    def _tables(self) -> list[tuple[Tensor, int]]:
        return [(self.ids, -1), (self.values, 0), (self.documents, -1)]

    def _examples(self, firings: Firings, entries: Tensor) -> list[Tensor]:
        ids, values = firings.around(entries)
        return [ids.int(), values, firings.text.documents[firings.places[entries]].int()]

    def finish(self, model: Model, dictionary: Dictionary, text: str) -> Survey:
        """Add what the weights alone say, and turn ids into text so that no tokenizer is needed."""
        vars(self).update({name: t.cpu() for name, t in vars(self).items() if torch.is_tensor(t)})
        cosines, neighbours = dictionary.neighbours(NEIGHBOURS)
        promoted = torch.zeros(self.width, 0, dtype=torch.long)
        site = dictionary.origin.output_site or dictionary.site
        if factors := model.unembedded(dictionary.decoder, site):
            vectors, unembedding = factors
            known = unembedding[: len(model.tokenizer.wrapped)]  # the rest is padding
            promoted = ops.ranked(vectors, known, PROMOTED)[1]
        pieces: dict[str, int] = {}
        windows, random_windows, promoted = (
            _spell(ids, model, pieces)
            for ids in (self.ids, self.random_windows, promoted[..., None])
        )
        return Survey(
            tokens=self.tokens,
            text=text,
            pieces=list(pieces),
            counts=self.histogram.sum(1),
            maximum=self.maximum,
            bin_width=self.span / BINS,
            histogram=self.histogram,
            windows=windows,
            strengths=(self.values / self.maximum.clamp(min=1e-30)[:, None, None]).half(),
            peaks=self.values[..., BEFORE].clone(),
            documents=self.documents,
            random_windows=random_windows,
            neighbours=neighbours.int(),
            cosines=cosines,
            promoted=promoted[..., 0],
        )


def _best_of_each(groups: Tensor, values: Tensor) -> Tensor:
    """The index of the largest value in each group."""
    order = values.argsort(descending=True, stable=True)
    ordered, regrouped = groups[order].sort(stable=True)
    return order[regrouped][ordered.diff(prepend=ordered[:1] - 1) != 0]


def _spell(ids: Tensor, model: Model, pieces: dict[str, int]) -> Tensor:
    """Windows of ids as windows of numbers in `pieces`, which grows as needed."""

    def numbers(tokens: list[int]) -> list[int]:
        return [pieces.setdefault(piece, len(pieces)) for piece in model.tokenizer.pieces(tokens)]

    flat = ids.flatten(0, -2)
    table = torch.full((model.tokenizer.vocabulary + 1,), -1, dtype=torch.int32)  # -1 stays -1
    used = (flat.flatten() + 1).bincount(minlength=1)[1:].nonzero()[:, 0]
    table[used] = torch.tensor([numbers([token])[0] for token in used.tolist()], dtype=torch.int32)
    spelled = table[flat]
    # Only a window with part of a character in it needs decoding as a whole.
    partial = torch.tensor(["\ufffd" in piece for piece in pieces] + [False])
    for row in partial[spelled].any(1).nonzero()[:, 0].tolist():
        found = iter(numbers([token for token in flat[row].tolist() if token >= 0]))
        spelled.numpy()[row] = [next(found) if token >= 0 else -1 for token in flat[row].tolist()]
    return spelled.view(ids.shape)
