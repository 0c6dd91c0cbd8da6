"""A line or small subspace at a site."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmix.core.site import Site


@dataclass(frozen=True, eq=False)
class Direction:
    """`h @ read.T + offset` gives coordinates; adding `coordinates @ write` moves along them.

    `read` and `write` are [rank, n] and `offset` is [rank].
    """

    site: Site | None
    read: Tensor = field(repr=False)
    write: Tensor = field(repr=False)
    offset: Tensor = field(repr=False)
    origin: str
    model: str | None = None

    @classmethod
    def along(cls, vector: Tensor, site: str | Site) -> "Direction":
        """Your own [n] vector. It is written as given, and read in multiples of itself."""
        write = vector.reshape(1, -1)
        read = write / write.square().sum()
        return cls(Site.parse(site), read, write, torch.zeros_like(write[:, 0]), "a vector")

    def __call__(self, h: Tensor) -> Tensor:
        """The coordinates of activations [..., n], as [..., rank]."""
        return h @ self.read.to(h).T + self.offset.to(h)
