"""A line or small subspace at a site."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.site import Site

FILE = "direction.safetensors"


@dataclass(frozen=True)
class ModelId:
    """Enough to load a model again and to notice if it has changed."""

    name: str
    revision: str | None
    dtype: str
    fingerprint: str

    @property
    def short(self) -> str:
        """For reports, which get shared: a model's folder goes by its last name only."""
        return self.name if self.revision else Path(self.name).name

    def like(self, other: "ModelId") -> bool:
        """Whether they are the same weights, perhaps in two precisions."""
        named = (self.name, self.revision) == (other.name, other.revision)
        return self.fingerprint == other.fingerprint or (named and self.dtype != other.dtype)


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
    model: ModelId | None = field(default=None, repr=False)

    @classmethod
    def along(cls, vector: Tensor, site: str | Site) -> "Direction":
        """Your own [n] vector. It is written as given, and read in multiples of itself."""
        write = vector.reshape(1, -1)
        read = write / write.square().sum()
        return cls(Site.parse(site), read, write, torch.zeros_like(write[:, 0]), "a vector")

    def save(self, path: str | Path) -> None:
        """Write a .safetensors file, or direction.safetensors inside a folder."""
        store.save_object(store.tensor_file(path, FILE), self, [Direction, ModelId, Site])

    @staticmethod
    def load(path: str | Path) -> "Direction":
        if not (file := store.tensor_file(path, FILE)).exists():
            raise UnmixError(f"There is no direction at {path}.")
        return store.load_object(file, [Direction, ModelId, Site])

    def __call__(self, h: Tensor) -> Tensor:
        """The coordinates of activations [..., n], as [..., rank]."""
        return h @ self.read.to(h).T + self.offset.to(h)
