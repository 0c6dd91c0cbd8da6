"""Text to tokens and back: BOS, padding and chat templates are decided here, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jinja2
import torch
from torch import Tensor

from unmix.core.errors import UnmixError, first_line

# A string, chat messages, or token ids.
Document = str | list[dict[str, Any]] | list[int]


@dataclass(frozen=True)
class Tokens:
    """[text, position] tensors. `mask` is False at padding; `content` is also False at BOS."""

    ids: Tensor
    mask: Tensor
    content: Tensor


class Tokenizer:
    """Wraps a `transformers` tokenizer, and changes none of its settings."""

    def __init__(self, wrapped: Any, vocabulary: int, bos: bool) -> None:
        self.wrapped, self.vocabulary, self.bos = wrapped, vocabulary, bos
        starts = (wrapped.bos_token_id, wrapped.cls_token_id, wrapped.eos_token_id)
        if all(token is None for token in starts):
            raise UnmixError("This tokenizer has no BOS, CLS or EOS token. Set its bos_token.")
        # Starts every text, and separates documents in a corpus.
        self.marker: int = next(token for token in starts if token is not None)
        self._pieces: dict[int, str] = {}

    def encode(self, documents: Sequence[Document], *, reply: bool = False) -> list[list[int]]:
        """Each document's ids, without a leading marker. `reply` opens the assistant's turn."""
        texts = {i: self._text(d, reply) for i, d in enumerate(documents) if not _is_ids(d)}
        encoded: list[Any] = list(documents)
        if texts:
            options = {
                "add_special_tokens": False,
                "return_attention_mask": False,
                "verbose": False,
            }
            found = self.wrapped(list(texts.values()), **options)["input_ids"]
            for i, ids in zip(texts, found, strict=True):
                encoded[i] = ids
        for ids in encoded:
            if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
                raise UnmixError(
                    f"Token ids run from {min(ids)} to {max(ids)}, but this model's run from 0 to "
                    f"{self.vocabulary - 1}. Were they made with another model's tokenizer?"
                )
        return [ids[1:] if ids[:1] == [self.marker] else ids for ids in encoded]

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool = False) -> Tokens:
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row) for row in rows], True, -1, "left" if left else "right"
        )
        return self.wrap(ids.where(ids >= 0, self.marker), ids >= 0)

    def wrap(self, ids: Tensor, mask: Tensor | None = None) -> Tokens:
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        return Tokens(ids, mask, mask & (ids != self.marker))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """One string for each token, such that joining them gives the text.

        A character split over several tokens goes to the last of them; the others are empty.
        """
        pieces: list[str] = []
        for split, group in groupby(ids, lambda token: "\ufffd" in self._piece(token)):
            run = list(group)
            if split:
                pieces += [""] * (len(run) - 1) + [self._decode(run)]
            else:
                pieces += [self._pieces[token] for token in run]
        return pieces

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._decode([token])
        return self._pieces[token]

    def _decode(self, ids: list[int]) -> str:
        # Decoders drop the space at the start of a text, so put something before it.
        before, whole = (
            self.wrapped.decode([self.marker, *tail], clean_up_tokenization_spaces=False)
            for tail in ([], ids)
        )
        return whole.removeprefix(before)

    def _text(self, document: Any, reply: bool) -> str:
        if isinstance(document, str):
            return document
        if not self.wrapped.chat_template:
            raise UnmixError(
                "The text holds chat messages, but this model has no chat template.\n"
                "Use a chat model, or give the conversations as plain text."
            )
        try:
            return self.wrapped.apply_chat_template(
                document, tokenize=False, add_generation_prompt=reply
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UnmixError(f"The chat template refused a chat: {first_line(error)}") from error


def _is_ids(document: Document) -> bool:
    return not isinstance(document, str) and (not document or isinstance(document[0], int))
