"""Blocks of activations as shuffled, normalised training batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unmix.core import ranks
from unmix.core.dictionary import Origin
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.inputs.activations import Activations

OUTLIER = 5  # times the median norm
GROUP = 32  # blocks shuffled together


@dataclass(frozen=True, eq=False)
class Frame:
    """Training sees x = (h − mean) · scale, for which E‖x‖² = n, and no h longer than `cutoff`."""

    site: Site | None
    mean: Tensor
    scale: float
    cutoff: float | None

    @classmethod
    def of(cls, site: Site | None, h: Tensor, keep_outliers: bool) -> "Frame":
        norms = h.norm(dim=1)
        cutoff = None if keep_outliers else OUTLIER * float(norms.median()) or None
        h = h[norms <= (cutoff or math.inf)]
        spread = float(h.var(0).mean().sqrt())
        if not spread > 1e-6 * float(h.abs().mean()):
            raise UnmixError(
                "The activations are the same on every token: there is nothing to learn."
            )
        return cls(site, h.mean(0), 1 / spread, cutoff)

    def __call__(self, h: Tensor) -> Tensor:
        return (h - self.mean).mul_(self.scale)

    def usual(self, h: Tensor) -> Tensor:
        return h.norm(dim=1) <= (self.cutoff or math.inf)


class Calibration:
    """The first tokens at each site, raw, and the frames that they fix."""

    def __init__(self, activations: Activations, tokens: int, keep_outliers: bool) -> None:
        count = min(len(activations), math.ceil(tokens * len(activations) / activations.tokens))
        blocks = [activations.block(i) for i in track(range(count), "Calibrating", count)]
        self._raw = {s: torch.cat([b.at[s][b.content] for b in blocks]) for s in blocks[0].at}
        self.frames = {site: Frame.of(site, h, keep_outliers) for site, h in self._raw.items()}

    def bound(self, origin: Origin) -> Origin:
        """The origin with its outlier cutoffs."""
        reads, writes = self.frames[origin.site], self.frames[origin.target]
        return replace(
            origin, cutoff=reads.cutoff, output_cutoff=writes.cutoff if origin.transcodes else None
        )

    def sample(self, site: Site | None, target: Site | None) -> tuple[Tensor, Tensor]:
        """Inputs and targets [tokens, n], without the tokens that are outliers in either."""
        h, output = self._raw[site], self._raw[target]
        usual = self.frames[site].usual(h) & self.frames[target].usual(output)
        h = h[usual]
        return h, h if site == target else output[usual]


class Stream:
    """Holds one group of blocks at a time, for any number of dictionaries to draw batches from.

    Turn t is group t, and the groups repeat without end. Shuffling is within a group, seeded by the
    seed and the turn, and BOS and outliers leave a batch only after it is dealt. So a batch is a
    function of its step alone, whatever else is being trained and however many ranks there are.
    Ranks capture a block each and then share them. `between` is called before each such round.
    """

    def __init__(
        self,
        activations: Activations,
        frames: Sequence[Frame],
        between: Callable[[], None] = lambda: None,
    ) -> None:
        self.frames, self.between = {frame.site: frame for frame in frames}, between
        self.activations = activations = activations.only(self.frames)
        blocks = range(len(activations))
        self._groups = [blocks[i : i + GROUP] for i in range(0, len(blocks), GROUP)]
        self._sizes = [
            sum(len(activations.members(i)) for i in group) * activations.length
            for group in self._groups
        ]
        size = self._sizes[0]
        self._x = {
            site: frame.mean.new_empty(size, len(frame.mean), dtype=torch.float16)
            for site, frame in self.frames.items()
        }
        self._keep = {site: x.new_empty(size, dtype=torch.bool) for site, x in self._x.items()}
        self._loaded: range | None = None

    def locate(self, step: int, size: int) -> tuple[int, int]:
        """The turn that a step falls in, and its place among that turn's batches."""
        counts = np.ceil(np.divide(self._sizes, size)).astype(np.int64)
        passes, step = divmod(step, int(counts.sum()))
        group = int(counts.cumsum().searchsorted(step, "right"))
        return passes * len(counts) + group, step - int(counts[:group].sum())

    def batches(
        self, site: Site | None, target: Site | None, size: int, seed: int, step: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Float32 inputs and targets [about `size`, n], from `step` to the end of its turn."""
        turn, start = self.locate(step, size)
        group, tokens = self._groups[turn % len(self._sizes)], self._sizes[turn % len(self._sizes)]
        if group != self._loaded:
            self._load(group)
        keep = (self._keep[site] & self._keep[target]).cpu().numpy()
        order = np.random.default_rng([seed, turn]).permutation(tokens)
        sizes = [int(kept.sum()) for kept in np.array_split(keep[order], math.ceil(tokens / size))]
        dealt = torch.from_numpy(order[keep[order]]).to(self._x[site].device)
        for rows in dealt.split(sizes)[start:]:
            x = self._x[site].index_select(0, rows).float()
            yield x, x if site == target else self._x[target].index_select(0, rows).float()

    def _load(self, group: range) -> None:
        self._loaded, count = None, ranks.count()
        rounds = [group[i : i + count] for i in range(0, len(group), count)]
        for blocks in track(rounds, "  capturing", len(rounds)):
            self.between()
            for index in blocks:
                if index % count == ranks.number():
                    self._capture(index)
            for index in blocks:
                for table in (*self._x.values(), *self._keep.values()):
                    ranks.share(table[self._span(index)], index % count)
        self._loaded = group

    def _capture(self, index: int) -> None:
        block, span = self.activations.block(index), self._span(index)
        for site, frame in self.frames.items():
            h = block.at[site].flatten(0, 1)
            self._keep[site][span] = block.content.flatten() & frame.usual(h)
            self._x[site][span] = frame(h)

    def _span(self, index: int) -> slice:
        """Where a block lies in its group. Only the very last can be shorter than the first."""
        size, own = (len(self.activations.members(i)) * self.activations.length for i in (0, index))
        return slice(start := index % GROUP * size, start + own)
