"""Batches that waste little: rows of about one length, in which texts share their beginnings.

In a causal model a token's activation depends only on what comes before it. So texts that begin
alike can be a tree in one row, where each token attends to its ancestors, and the common
beginning is computed once. Templates, pairs and system prompts make that most of the work.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from unmix.core.hardware import free_memory
from unmix.inputs.model import Model
from unmix.inputs.tokenizer import Tokens


@dataclass(frozen=True)
class Batch:
    """`places` says where each token of each of the `texts` is, counting through all the rows."""

    tokens: Tokens
    texts: np.ndarray
    places: list[np.ndarray]


@dataclass
class _Row:
    parts: list[np.ndarray] = field(default_factory=list)
    places: dict[int, np.ndarray] = field(default_factory=dict)
    size: int = 0

    def add(self, text: int, ids: np.ndarray, shared: int) -> None:
        """Its first `shared` tokens are those of the text added last."""
        new = np.arange(self.size, self.size + len(ids) - shared, dtype=np.int32)
        old = next(reversed(self.places.values()), new)[:shared]
        self.parts.append(ids[shared:])
        self.places[text], self.size = np.concatenate([old, new]), self.size + len(new)


def batches(model: Model, texts: Sequence[np.ndarray], width: int, share: bool) -> Iterator[Batch]:
    """`texts` are ids as the model reads them, BOS included. A token takes `width` floats."""
    fitting = free_memory(model.device) // (32 * width)
    budget = min(1024 if model.device.type == "cpu" else 16384, fitting)
    rows = _rows(model, texts, share and model.can_branch(max(map(len, texts))))
    sizes = np.array([row.size for row in rows])
    left = np.argsort(-sizes, kind="stable")  # if memory runs out, it does so at once
    while len(left):
        most = left[: max(1, budget // sizes[left[0]])]
        # A smaller batch is worth it, down to a third, if it saves padding.
        alike = int((sizes[most] > 0.95 * sizes[left[0]]).sum())
        chosen, left = np.split(left, [max(alike, len(most) // 3)])
        yield _batch(model, [rows[i] for i in chosen])


def _rows(model: Model, texts: Sequence[np.ndarray], share: bool) -> list[_Row]:
    """In alphabetical order, a text joins the row before it if that costs less than its own."""
    # Attention costs as much as all the rest in a row of about this many tokens.
    even = 2.5 * model.module.get_input_embeddings().embedding_dim

    def cost(size: int) -> float:
        return size * (1 + size / even)

    rows, last = list[_Row](), texts[0][:0]
    for text in sorted(range(len(texts)), key=lambda i: texts[i].tobytes()):
        ids, both = texts[text], min(len(last), len(texts[text]))
        shared = int(np.cumprod(ids[:both] == last[:both]).sum()) * share
        size = rows[-1].size + len(ids) - shared if shared else 0
        if (
            not shared
            or size > model.max_context
            or cost(size) >= cost(rows[-1].size) + cost(len(ids))
        ):
            rows.append(_Row())
            shared = 0
        rows[-1].add(text, last := ids, shared)
    return rows


def _batch(model: Model, rows: list[_Row]) -> Batch:
    tokens = model.tokenizer.padded([np.concatenate(row.parts) for row in rows], "right")
    shape, length = tokens.ids.shape, tokens.ids.shape[1]
    if any(len(row.places) > 1 for row in rows):
        positions, visible = np.zeros(shape, np.int64), np.zeros((*shape, length), bool)
        visible |= np.eye(length, dtype=bool)
        for i, row in enumerate(rows):
            for places in row.places.values():
                positions[i, places] = np.arange(len(places))
                visible[i, places[:, None], places] = True
        tokens = replace(
            tokens, tree=(torch.from_numpy(positions), torch.from_numpy(visible).tril())
        )
    texts = np.array([text for row in rows for text in row.places])
    flat = [p + i * length for i, row in enumerate(rows) for p in row.places.values()]
    return Batch(model.tokenize(tokens), texts, flat)
