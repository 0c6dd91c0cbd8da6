"""Activations in fixed blocks, and their cache on disk."""

import copy
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from unmix.core import ranks, store
from unmix.core.errors import UnmixError
from unmix.core.hardware import fast_dtype
from unmix.core.site import Site
from unmix.inputs.corpus import Rows
from unmix.inputs.model import Model

BLOCK = 4096  # tokens


@dataclass(frozen=True)
class Block:
    """`at` each site, float32 [row, position, n]; the rest are [row, position].

    BOS is not `content`. Activations from a file have the site None.
    """

    at: dict[Site | None, Tensor]
    content: Tensor
    ids: Tensor
    documents: Tensor


class Activations:
    """Rows of activations, dealt into blocks so that each block samples the whole source.

    Block i is always the same rows, so any block can be made again without those before it.
    """

    def __init__(self, rows: int, length: int, limit: int | None = None) -> None:
        self.length, self._rows = length, rows
        self.rows = min(rows, math.ceil(limit / length)) if limit else rows
        self._per_block = max(1, BLOCK // length)
        # Steps of about rows / φ visit every row once, spread evenly, with no table to store.
        self._stride = round(rows * 0.618)
        while math.gcd(self._stride, rows) != 1:
            self._stride += 1

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def __len__(self) -> int:
        return math.ceil(self.rows / self._per_block)

    def __iter__(self) -> Iterator[Block]:
        return map(self.block, range(len(self)))

    def members(self, block: int) -> list[int]:
        turns = range(self.rows)[block * self._per_block : (block + 1) * self._per_block]
        return [turn * self._stride % self._rows for turn in turns]

    def first(self, tokens: int) -> list[int]:
        """The rows that supply the first `tokens`."""
        count = math.ceil(tokens / self.length)
        blocks = range(min(len(self), math.ceil(count / self._per_block)))
        return [row for block in blocks for row in self.members(block)][:count]

    def documents(self, tokens: int) -> int:
        """How many documents the first `tokens` come from."""
        return len(self.first(tokens))

    def block(self, index: int) -> Block:
        raise NotImplementedError

    def only(self, sites: Iterable[Site | None]) -> "Activations":
        """The same tokens at just these sites."""
        return self


@dataclass(frozen=True)
class Cache:
    """A folder for captured blocks, and the bytes it may hold."""

    folder: Path
    budget: float


class Captured(Activations):
    """A model's activations at some sites, from one forward pass.

    With a `cache`, they are computed in the fast precision and rounded to 16 bits, stored or not,
    so that no result depends on the disk budget. Without one they are exact float32.
    """

    def __init__(
        self,
        model: Model,
        sites: Iterable[Site | None],
        text: Rows,
        limit: int | None = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(text.count, text.context, limit)
        self.model, self.text, self.cache = model.unedited(), text, cache
        self.widths = {site: model.width(site) for site in dict.fromkeys(sites) if site}
        self._made_by = model.id.fingerprint, fast_dtype(model.device)

    def only(self, sites: Iterable[Site | None]) -> "Captured":
        fewer = copy.copy(self)
        fewer.widths = {site: self.widths[site] for site in sites if site}
        return fewer

    def documents(self, tokens: int) -> int:
        return len(self.text.take(self.first(tokens))[1].unique()) if self.rows else 0

    def block(self, index: int) -> Block:
        ids, documents = self.text.take(self.members(index))
        sites = list(self.widths)
        found = self._cached(index, ids, self.cache) if self.cache else self._capture(ids, sites)
        content = self.model.tokenizer.wrap(ids).content.to(self.model.device)
        return Block(dict(zip(sites, found, strict=True)), content, ids, documents)

    def _capture(self, ids: Tensor, sites: Sequence[Site]) -> list[Tensor]:
        rows = max(1, 1024 // self.length) if self.model.device.type == "cpu" else len(ids)
        fast = self.cache is not None
        parts = [self.model.capture(part, list(sites), fast=fast) for part in ids.split(rows)]
        found = [torch.cat(column) for column in zip(*parts, strict=True)]
        for site, h in zip(sites, found, strict=True):
            if not h.sum().isfinite():
                raise UnmixError(
                    f"{self.model.name} gives NaN or infinite activations at {site}.\n"
                    "Check its weights; if it is in float16, load it in float32 or bfloat16."
                )
        return found

    def _cached(self, index: int, ids: Tensor, cache: Cache) -> list[Tensor]:
        packed, missing = {}, {}
        for site in self.widths:
            key = hashlib.sha256(repr((self._made_by, site)).encode() + ids.numpy().tobytes())
            path = cache.folder / f"{key.hexdigest()[:24]}.safetensors"
            try:
                stored = store.load_tensors(path, dict)[0]
                packed[site] = {name: t.to(self.model.device) for name, t in stored.items()}
            except UnmixError:  # not there, or cut short by a power failure
                missing[site] = path
        size = self._per_block * self.length * sum(2 * n + 8 for n in self.widths.values())
        captured = self._capture(ids, list(missing)) if missing else []
        for (site, path), h in zip(missing.items(), captured, strict=True):
            packed[site] = _pack(h)
            if (index + 1) * size <= cache.budget and index % ranks.count() == ranks.number():
                store.save_tensors(path, packed[site], {}, durable=False)
        return [
            parts["values"].float().mul_(parts["scale"]).add_(parts["centre"])
            for parts in map(packed.__getitem__, self.widths)
        ]


def _pack(h: Tensor) -> dict[str, Tensor]:
    """Centre in float32, then scale each token into float16's range."""
    centre = h.flatten(0, 1)[1::31].median(0).values
    h = h - centre
    scale = h.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return {"values": h.div_(scale).half(), "scale": scale, "centre": centre}
