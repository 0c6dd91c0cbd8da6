"""Changes to activations, as values. `with model.edit(...)` applies them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import store
from unmix.core.dictionary import Dictionary, Origin
from unmix.core.direction import Direction, ModelId
from unmix.core.errors import UnmixError
from unmix.core.site import Site

FILE = "edit.safetensors"


@dataclass(frozen=True)
class Places:
    """The tokens that an edit is looking at: in generation, only the newest.

    `content` and `positions` are [text, position]: False at BOS and padding, and counted from 0 at
    a text's first token. `prompt` [text, 1] is how many tokens of each text were given.
    """

    content: Tensor
    positions: Tensor
    prompt: Tensor


class Edit:
    """Subclass this for an edit of your own, or wrap a function in `Apply`. `a + b` does both."""

    @property
    def where(self) -> str | Site:
        raise NotImplementedError

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        """New activations for float32 h [text, position, n]."""
        raise NotImplementedError

    @property
    def model(self) -> ModelId | None:
        """The only model that it is meant for."""
        return None

    @property
    def reads(self) -> Site | None:
        """An earlier site whose activations the edit needs too. They arrive through `given`."""
        return None

    def given(self, source: Tensor) -> "Edit":
        return self

    def parts(self, writers: Callable[[], list[Site]]) -> Sequence["Edit"]:
        """Itself as edits at one site each. `writers` gives the sites that add to the stream."""
        return [self]

    def scaled(self, factor: float) -> "Edit":
        """With its strength multiplied."""
        if not hasattr(self, "strength"):
            raise UnmixError(f"{type(self).__name__} has no strength to change.")
        return replace(self, strength=self.strength * factor)  # type: ignore[type-var]

    def at(self, positions: str | int | Iterable[int]) -> "Edit":
        """Only at some positions: "prompt", "reply", or numbers; −1 is the prompt's last token.

        "reply" starts at the prompt's last token, which is where the first new one is chosen.
        """
        if not isinstance(positions, str):
            given = positions if isinstance(positions, Iterable) else [positions]
            return At(self, [operator.index(position) for position in given])
        if positions not in ("all", "prompt", "reply"):
            raise UnmixError(f"Positions are all, prompt, reply or numbers; not '{positions}'.")
        return self if positions == "all" else At(self, positions)

    def __add__(self, other: "Edit") -> "Edit":
        return Together([self, other])

    def save(self, path: str | Path) -> None:
        """Write a .safetensors file, or edit.safetensors inside a folder."""
        store.save_object(store.tensor_file(path, FILE), self, _SAVED)

    @staticmethod
    def load(path: str | Path) -> "Edit":
        if not (file := store.tensor_file(path, FILE)).exists():
            raise UnmixError(f"There is no edit at {path}. `unmix steer` makes one.")
        return store.load_object(file, _SAVED)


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

    @property
    def model(self) -> ModelId | None:
        return self.direction.model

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

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        return h + _per_text(self.strength, h) * self._vectors(h).sum(0)


@dataclass(frozen=True, eq=False)
class AddInTurn(_Along):
    """Adds the direction's first vector at position 0, its second at position 1, and so on."""

    strength: float | Tensor = 1.0

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        vectors = F.pad(self._vectors(h), (0, 0, 0, 1))
        turn = at.positions.clamp(max=len(vectors) - 1).where(at.positions < at.prompt, -1)
        return h + _per_text(self.strength, h) * vectors[turn]


@dataclass(frozen=True, eq=False)
class Ablate(_Along):
    """Project the direction out of every position: h − (u·h)u, for the unit vector u.

    `everywhere` does so to the embeddings and to every attention's and MLP's output, so that the
    residual stream never holds any of it.
    """

    everywhere: bool = False

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        vectors = self._vectors(h)
        return h - h @ torch.linalg.pinv(vectors) @ vectors

    def parts(self, writers: Callable[[], list[Site]]) -> Sequence[Edit]:
        if not self.everywhere:
            return [self]
        if not self.where.in_stream:
            raise UnmixError(
                f"{self.where} is not in the residual stream, so ablate it only there."
            )
        return [Ablate(replace(self.direction, site=site)) for site in writers()]


@dataclass(frozen=True, eq=False)
class Erase(_Along):
    """Set the direction's coordinates to zero, by moving along what it writes. BOS passes
    through."""

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        vectors = self._vectors(h)
        return h - self.direction(h) @ vectors * at.content[..., None]


@dataclass(frozen=True, eq=False)
class Patch(Edit):
    """Take the prompt's activations from `source` [text, position, n], with their ends lined up.

    So sources of several lengths must be padded on the left.
    With orthonormal rows V as the `basis`, only that subspace is taken: h + (source − h)VᵀV.
    A `mask` that broadcasts to the source limits it further.
    """

    site: str | Site
    source: Tensor = field(repr=False)
    basis: Tensor | None = field(default=None, repr=False)
    mask: Tensor | None = field(default=None, repr=False)

    @property
    def where(self) -> str | Site:
        return self.site

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        source = self.source.to(h)
        if source.ndim != 3 or source.shape[2] != h.shape[2] or len(source) not in (1, len(h)):
            raise UnmixError(
                f"Cannot patch {list(h.shape)} at {self.site} from {list(source.shape)}."
            )
        columns = at.positions - at.prompt + source.shape[1]
        inside = (at.positions >= 0) & (columns >= 0) & (columns < source.shape[1])
        texts = torch.arange(len(h), device=h.device)[:, None]
        index = texts % len(source), columns.clamp(0, source.shape[1] - 1)
        change = (source[index] - h) * inside[..., None]
        if self.mask is not None:
            change = change * self.mask.to(h.device).expand(*source.shape[:2], -1)[index]
        if self.basis is not None:
            change = change @ self.basis.to(h).T @ self.basis.to(h)
        return h + change


@dataclass(frozen=True, eq=False)
class _Through(Edit):
    """An edit that encodes with a dictionary: for a transcoder, the `source` at its input."""

    dictionary: Dictionary
    source: Tensor | None = field(default=None, repr=False, kw_only=True)

    @property
    def where(self) -> Site:
        return self.dictionary.origin.output_site or self.dictionary.site

    @property
    def model(self) -> ModelId | None:
        return self.dictionary.origin.model

    @property
    def reads(self) -> Site | None:
        return self.dictionary.site if self.dictionary.origin.transcodes else None

    def given(self, source: Tensor) -> Self:
        return replace(self, source=source)


@dataclass(frozen=True, eq=False)
class Splice(_Through):
    """Replace activations by their reconstruction, or by a transcoder's prediction.

    BOS passes through, and by default so do outliers.
    """

    outliers: bool = False

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        x = h if self.source is None else self.source
        replaced = at.content if self.outliers else at.content & self.dictionary.origin.usual(x, h)
        again = self.dictionary.decode(self.dictionary.encode(x)).to(h)
        return torch.where(replaced[..., None], again, h)


@dataclass(frozen=True, eq=False)
class Clamp(_Through):
    """Set a latent z to c = strength · maximum, and keep the error: h + (c − z) · its decoder row.

    Each of a list of latents is read before any is set. BOS and outliers pass through.
    """

    latent: int | list[int]
    strength: float | Tensor = 1.0
    maximum: float = 1.0

    def __post_init__(self) -> None:
        for latent in self.latents:
            if not 0 <= latent < (width := self.dictionary.width):
                raise UnmixError(f"There is no latent {latent}: they run from 0 to {width - 1}.")

    @property
    def latents(self) -> list[int]:
        return self.latent if isinstance(self.latent, list) else [self.latent]

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        x = h if self.source is None else self.source
        codes = self.dictionary.encode(x)
        z = torch.stack([codes.latent(latent) for latent in self.latents], -1).to(h)
        rows = self.dictionary.decoder[self.latents].to(h)
        change = (_per_text(self.strength, h) * self.maximum - z) @ rows
        return h + change * (at.content & self.dictionary.origin.usual(x, h))[..., None]


@dataclass(frozen=True, eq=False)
class Apply(Edit):
    """Replace the activations h [text, position, n] at a site by `function(h)`."""

    site: str | Site
    function: Callable[[Tensor], Tensor]

    @property
    def where(self) -> str | Site:
        return self.site

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        return self.function(h)


@dataclass(frozen=True, eq=False)
class Together(Edit):
    edits: list[Edit]

    def parts(self, writers: Callable[[], list[Site]]) -> Sequence[Edit]:
        return [part for edit in self.edits for part in edit.parts(writers)]

    def scaled(self, factor: float) -> Edit:
        return Together([edit.scaled(factor) for edit in self.edits])


@dataclass(frozen=True, eq=False)
class _Limited(Edit):
    edit: Edit

    @property
    def where(self) -> str | Site:
        return self.edit.where

    @property
    def model(self) -> ModelId | None:
        return self.edit.model

    @property
    def reads(self) -> Site | None:
        return self.edit.reads

    def given(self, source: Tensor) -> Edit:
        return replace(self, edit=self.edit.given(source))

    def parts(self, writers: Callable[[], list[Site]]) -> Sequence[Edit]:
        return [replace(self, edit=part) for part in self.edit.parts(writers)]

    def scaled(self, factor: float) -> Edit:
        return replace(self, edit=self.edit.scaled(factor))


@dataclass(frozen=True, eq=False)
class At(_Limited):
    """What `Edit.at` returns."""

    positions: str | list[int]

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        if isinstance(self.positions, str):
            past = at.positions - at.prompt
            chosen = past >= -1 if self.positions == "reply" else past < 0
        else:
            numbers = at.positions.new_tensor(self.positions)
            wanted = numbers.where(numbers >= 0, numbers + at.prompt)
            chosen = (at.positions[..., None] == wanted[:, None]).any(-1)
        return torch.where(chosen[..., None], self.edit(h, at), h)


@dataclass(frozen=True, eq=False)
class ForRows(_Limited):
    """An edit to some of a batch's texts, so that one pass can try many edits."""

    rows: slice

    def given(self, source: Tensor) -> Edit:
        return super().given(source[self.rows])

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        own = Places(*(part[self.rows] for part in vars(at).values()))
        return h.slice_scatter(self.edit(h[self.rows], own), 0, self.rows.start, self.rows.stop)


def _per_text(strength: float | Tensor, h: Tensor) -> float | Tensor:
    if isinstance(strength, int | float):
        return strength
    strengths = torch.as_tensor(strength).to(h).reshape(-1, 1, 1)
    if len(strengths) not in (1, len(h)):
        raise UnmixError(f"The edit has {len(strengths)} strengths for {len(h)} texts.")
    return strengths


# Their names and fields are part of the file format.
_SAVED: list[Any] = [Add, AddInTurn, Ablate, Erase, Patch, Splice, Clamp, Together, At]
_SAVED += [Direction, Dictionary, Origin, ModelId, Site]
