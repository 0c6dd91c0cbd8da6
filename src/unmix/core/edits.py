"""Changes to activations, as values. `with model.edit(...)` applies them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.core.direction import Direction
from unmix.core.errors import UnmixError
from unmix.core.site import Site


class Edit:
    """Subclass this for an edit of your own, or wrap a function in `Apply`."""

    @property
    def where(self) -> str | Site:
        raise NotImplementedError

    def __call__(self, h: Tensor, content: Tensor) -> Tensor:
        """New activations for float32 h [text, position, n]; `content` is False at BOS."""
        raise NotImplementedError

    @property
    def reads(self) -> Site | None:
        """An earlier site whose activations the edit needs too. They arrive through `given`."""
        return None

    def given(self, source: Tensor) -> "Edit":
        return self


@dataclass(frozen=True, eq=False)
class _Along(Edit):
    direction: Direction

    @property
    def where(self) -> Site:
        if self.direction.site is None:
            raise UnmixError(
                f"The direction of {self.direction.origin} has no site. "
                "Give it one with Direction.along(direction.write, site)."
            )
        return self.direction.site

    def _vectors(self, h: Tensor) -> Tensor:
        write = self.direction.write
        if write.shape[1] != h.shape[-1]:
            raise UnmixError(
                f"The direction of {self.direction.origin} has width {write.shape[1]}, "
                f"but this model has width {h.shape[-1]} at {self.where}."
            )
        return write.to(h)


@dataclass(frozen=True, eq=False)
class Add(_Along):
    """h + strength · direction, at every position. `strength` is a number, or one for each text."""

    strength: float | Tensor = 1.0

    def __call__(self, h: Tensor, content: Tensor) -> Tensor:
        strength = torch.as_tensor(self.strength).to(h).reshape(-1, 1, 1)
        if len(strength) not in (1, len(h)):
            raise UnmixError(f"Add has {len(strength)} strengths for {len(h)} texts.")
        return h + strength * self._vectors(h).sum(0)


@dataclass(frozen=True, eq=False)
class Ablate(_Along):
    """Project the direction out of every position: h − (u·h)u, for the unit vector u."""

    def __call__(self, h: Tensor, content: Tensor) -> Tensor:
        vectors = self._vectors(h)
        return h - h @ torch.linalg.pinv(vectors) @ vectors


@dataclass(frozen=True, eq=False)
class Splice(Edit):
    """Replace activations by their reconstruction, or by a transcoder's prediction.

    BOS passes through, and by default so do outliers.
    """

    dictionary: Dictionary
    outliers: bool = False
    source: Tensor | None = field(default=None, repr=False)

    @property
    def where(self) -> Site:
        return self.dictionary.origin.output_site or self.dictionary.site

    @property
    def reads(self) -> Site | None:
        return self.dictionary.site if self.dictionary.origin.transcodes else None

    def given(self, source: Tensor) -> "Splice":
        return replace(self, source=source)

    def __call__(self, h: Tensor, content: Tensor) -> Tensor:
        x = h if self.source is None else self.source
        replaced = content if self.outliers else content & self.dictionary.origin.usual(x, h)
        again = self.dictionary.decode(self.dictionary.encode(x)).to(h)
        return torch.where(replaced[..., None], again, h)


@dataclass(frozen=True, eq=False)
class Apply(Edit):
    """Replace the activations h [text, position, n] at a site by `function(h)`."""

    site: str | Site
    function: Callable[[Tensor], Tensor]

    @property
    def where(self) -> str | Site:
        return self.site

    def __call__(self, h: Tensor, content: Tensor) -> Tensor:
        return self.function(h)
