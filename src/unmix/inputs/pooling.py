"""One vector for each text or word, at many sites from one forward pass."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.inputs import packing
from unmix.inputs.kernels import quick_products, replaced
from unmix.inputs.labelled import Labelled, plain
from unmix.inputs.model import Model
from unmix.inputs.tokenizer import Document


@dataclass(frozen=True, eq=False)
class View:
    """What a probe reads: a site's activations, or a dictionary's latents there, pooled."""

    site: Site
    pooling: str
    dictionary: Dictionary | None = None

    def per_token(self, h: Tensor) -> Tensor:
        """No latent fires on an outlier."""
        if self.dictionary is None:
            return h
        return self.dictionary.encode(h).to_dense() * self.dictionary.origin.usual(h)[..., None]

    def pool(self, h: Tensor, members: Tensor, sizes: Tensor) -> Tensor:
        """Vectors for bags of the tokens h [token, n]. `members` lists each bag's, in turn."""
        if self.pooling == "last":
            return self.per_token(h[members[sizes.cumsum(0) - 1]])
        starts = sizes.cumsum(0) - sizes
        return F.embedding_bag(members, self.per_token(h), starts, mode=self.pooling)


@dataclass(frozen=True, eq=False)
class Encoded:
    """Each text's ids, and [item, 2] for each: the first token of each item, and its end.

    An item is whatever gets a vector: the whole text, or one of its words.
    """

    ids: list[np.ndarray]
    items: list[np.ndarray]
    cut: np.ndarray  # the texts that lost their end

    @classmethod
    def of_texts(cls, model: Model, texts: Sequence[Document], context: int | None) -> "Encoded":
        parts = (model.tokenizer.encode(texts[i : i + 512]) for i in range(0, len(texts), 512))
        whole = [np.array(ids, np.int32) for part in parts for ids in part]
        ids = [one[: context and context - model.tokenizer.added] for one in whole]
        cut = np.array([len(one) < len(all_) for one, all_ in zip(ids, whole, strict=True)], bool)
        return cls(ids, [np.array([[0, len(one)]]) for one in ids], cut)

    @classmethod
    def of(cls, model: Model, data: Labelled, context: int | None) -> "Encoded":
        """Refuses data of which the model cannot read every item."""
        if not data.words:
            found = cls.of_texts(model, data.texts, context)
        else:
            found = cls([], [], np.zeros(len(data.texts), bool))
            for i in range(0, len(data.texts), 512):
                located = model.tokenizer.locate(data.texts[i : i + 512])
                for (ids, offsets), words in zip(located, data.words[i : i + 512], strict=True):
                    starts, ends = [a for a, _ in offsets], [b for _, b in offsets]
                    overlap = [(bisect_right(ends, a), bisect_left(starts, b)) for a, b in words]
                    found.ids.append(np.array(ids, np.int32))
                    found.items.append(np.array(overlap).reshape(-1, 2))
        return found.checked(model, data.texts, data.name, can_cut=not data.words)

    def checked(self, model: Model, texts: Sequence[Any], name: str, can_cut: bool) -> "Encoded":
        if problems := self.problems(model):
            text, problem = next(iter(problems.items()))
            cutting = f", or cut them with --context {model.max_context} when probing or steering"
            raise UnmixError(
                f"{name}: {model.id.short} cannot read {len(problems):,} of the texts. "
                f"The first, {plain(texts[text])[:40]!r}, {problem}.\nChange or remove them"
                f"{cutting if can_cut and 'long' in problem else ''}."
            )
        return self

    def problems(self, model: Model) -> dict[int, str]:
        """Why the model cannot read some of the texts."""
        found, room = {}, model.max_context - model.tokenizer.added
        for text, (ids, items) in enumerate(zip(self.ids, self.items, strict=True)):
            content = np.append(0, (ids[:, None] != model.tokenizer.framing).all(1).cumsum())
            if len(ids) > room:
                found[text] = f"is {len(ids):,} tokens long, and {room:,} fit"
            elif (content[items[:, 1]] <= content[items[:, 0]]).any():
                found[text] = "has a word of which the tokenizer keeps nothing"
        return found

    def only(self, texts: np.ndarray) -> "Encoded":
        kept = np.flatnonzero(texts)
        return Encoded([self.ids[i] for i in kept], [self.items[i] for i in kept], self.cut[kept])

    def by_token(self, model: Model) -> "Encoded":
        """The same texts, with each token of content as an item."""
        content = (np.flatnonzero(~np.isin(ids, model.tokenizer.framing)) for ids in self.ids)
        return Encoded(self.ids, [np.stack([at, at + 1], 1) for at in content], self.cut)

    @property
    def shared(self) -> int:
        """How many words start inside the last token of the word before."""
        return sum(int((items[1:, 0] < items[:-1, 1]).sum()) for items in self.items)

    def batches(self, model: Model, width: int, *, share: bool) -> Iterator[packing.Batch]:
        return packing.batches(model, list(map(model.tokenizer.framed, self.ids)), width, share)

    def pooled(self, model: Model, views: Sequence[View]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Batch by batch, the items' numbers and their vectors in each view."""
        firsts = np.cumsum([0, *map(len, self.items)])
        for batch in self.batches(model, sum(widths(model, views)), share=True):
            tokens, texts = batch.tokens, batch.texts
            counts = firsts[texts + 1] - firsts[texts]
            before = np.cumsum([model.tokenizer.bos, *map(len, batch.places[:-1])]).repeat(counts)
            starts, ends = np.concatenate([self.items[i] for i in texts]).T + before
            members, bags = _ranges(starts, ends - starts)
            members = torch.from_numpy(np.concatenate(batch.places)).long()[members]
            kept = tokens.content.flatten().cpu()[members]
            members, sizes = members[kept].to(model.device), bags[kept].bincount().to(model.device)
            captured = model.capture(tokens, [view.site for view in views])
            vectors = [
                view.pool(h.flatten(0, 1), members, sizes)
                for view, h in zip(views, captured, strict=True)
            ]
            if not all(part.sum().isfinite() for part in vectors):
                raise UnmixError(f"{model.name} gives NaN or infinity. Load it in float32.")
            yield _ranges(firsts[texts], counts)[0], vectors

    def read(self, model: Model, view: View, then: Callable[[Tensor], Tensor]) -> Tensor:
        """What `then` makes of each item's vector, in the items' order."""
        with self.reading(
            model, None if view.site == model.sites.embeddings else "Reading"
        ) as advance:
            found = [(advance(items), then(x)) for items, (x,) in self.pooled(model, [view])]
        numbers, values = map(torch.cat, zip(*found, strict=True))
        return values[numbers.argsort()]

    @contextmanager
    def reading(self, model: Model, what: str | None) -> Iterator[Callable[[Tensor], Tensor]]:
        """A long pass gets quick kernels and a bar. Yields what to call with each batch's items."""
        counts = np.array([len(items) for items in self.items])
        tokens = np.repeat([len(ids) for ids in self.ids] / counts, counts)  # for each item
        if not what or tokens.sum() < 4096:
            yield lambda items: items
            return
        with progress(what, tokens.sum()) as advance, replaced(quick_products(model.module)):

            def done(items: Tensor) -> Tensor:
                advance(tokens[items.numpy()].sum())
                return items

            yield done


class Spool:
    """Many views on disk, to be read one at a time. A finished folder is not captured again."""

    def __init__(self, folder: Path, model: Model, encoded: Encoded, views: Sequence[View]) -> None:
        self.files = {view: folder / f"{i}.bin" for i, view in enumerate(views)}
        index = folder / "index.safetensors"
        if not index.exists():
            folder.mkdir(parents=True, exist_ok=True)
            order = list[Tensor]()
            with encoded.reading(model, "Capturing") as advance:
                for numbers, vectors in encoded.pooled(model, views):
                    for path, part in zip(self.files.values(), vectors, strict=True):
                        with path.open("ab" if order else "wb") as file:
                            file.write(part.cpu().contiguous().numpy().data)
                    order.append(advance(numbers))
            for path in self.files.values():  # the index must not outlast them in a power cut
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            store.save_tensors(index, {"rows": torch.cat(order).argsort()}, {})
        self.rows = store.load_tensors(index, dict)[0]["rows"]

    def read(self, view: View, items: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
        """[item, n] for each array of items' numbers."""
        saved = np.memmap(self.files[view], np.float32, "c").reshape(len(self.rows), -1)
        return [
            torch.from_numpy(saved).index_select(0, self.rows[part]).to(device) for part in items
        ]


def widths(model: Model, views: Sequence[View]) -> list[int]:
    blank = torch.full((1, 2), model.tokenizer.marker)
    captured = model.capture(blank, [view.site for view in views])
    return [view.per_token(h).shape[-1] for view, h in zip(views, captured, strict=True)]


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[Tensor, Tensor]:
    """The numbers in some ranges, one range after another, and the range that each is from."""
    which = np.repeat(np.arange(len(sizes)), sizes)
    numbers = np.arange(len(which)) + (starts - (sizes.cumsum() - sizes))[which]
    return torch.from_numpy(numbers), torch.from_numpy(which)
