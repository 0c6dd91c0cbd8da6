"""Text to tokens and back: BOS, padding and chat templates are decided here, once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unmix.core.errors import UnmixError, first_line

# A string, chat messages, or token ids.
Document = str | list[dict[str, Any]] | list[int]


@dataclass(frozen=True)
class Tokens:
    """[text, position] tensors. `mask` is False at padding; `content` is also False at BOS.

    Where a row holds several texts, `tree` has each token's position and the tokens it attends to.
    Where it holds a reply too, `prompt` [text, 1] is the prompt's length. `past` is the cache of
    earlier tokens, and those tokens, from `Model.remember`.
    """

    ids: Tensor
    mask: Tensor
    content: Tensor
    tree: tuple[Tensor, Tensor] | None = None
    prompt: Tensor | None = None
    past: "tuple[Any, Tokens] | None" = None

    def whole(self) -> "Tokens":
        """With the earlier tokens in front."""
        if not self.past:
            return self
        earlier = self.past[1].ids, self.past[1].mask, self.past[1].content
        own = self.ids, self.mask, self.content
        ids, mask, content = (torch.cat(pair, 1) for pair in zip(earlier, own, strict=True))
        return Tokens(ids, mask, content)


# A document or a list of them; or, used as given, ids [text, position] or a tokenizer's output.
Inputs = Document | Sequence[Document] | Tensor | Tokens | Mapping[str, Any]


class Tokenizer:
    """Wraps a `transformers` tokenizer, and changes none of its settings."""

    def __init__(self, wrapped: Any, vocabulary: int, *, bos: bool, closes: bool) -> None:
        self.wrapped, self.vocabulary, self.bos = wrapped, vocabulary, bos
        starts = (wrapped.bos_token_id, wrapped.cls_token_id, wrapped.eos_token_id)
        if all(token is None for token in starts):
            raise UnmixError("This tokenizer has no BOS, CLS or EOS token. Set its bos_token.")
        # Starts every text, and separates documents in a corpus.
        self.marker: int = next(token for token in starts if token is not None)
        # An encoder expects its texts to end with SEP.
        self._end = [wrapped.sep_token_id] if closes and wrapped.sep_token_id is not None else []
        self._decode = lru_cache(2**18)(self._decode_uncached)

    def encode(self, documents: Sequence[Document], *, reply: bool = False) -> list[list[int]]:
        """Each document's ids, without a leading marker. `reply` opens the assistant's turn."""
        texts = {i: self.render(d, reply) for i, d in enumerate(documents) if not _is_ids(d)}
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

    def locate(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's ids, and the characters that each of them covers."""
        if not self.wrapped.is_fast:
            raise UnmixError("Word labels need a tokenizer that gives offsets; this one does not.")
        found = self.wrapped(
            list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return list(zip(found["input_ids"], found["offset_mapping"], strict=True))

    @property
    def added(self) -> int:
        """How many tokens `framed` puts round a text."""
        return self.bos + len(self._end)

    @property
    def framing(self) -> list[int]:
        """The ids that are not content."""
        return [self.marker, *self._end]

    def batch(self, texts: Inputs, for_generation: bool) -> Tokens:
        if isinstance(texts, Tokens):
            return texts
        if isinstance(texts, Tensor):
            return self.wrap(torch.atleast_2d(texts))
        if isinstance(texts, Mapping):
            ids, mask = (torch.as_tensor(texts[key]) for key in ("input_ids", "attention_mask"))
            return self.wrap(torch.atleast_2d(ids), torch.atleast_2d(mask).bool())
        documents: list[Any] = [texts] if isinstance(texts, str) else list(texts)
        if documents and isinstance(documents[0], int | dict):  # one list of ids, or one chat
            documents = [documents]
        encoded = self.encode(documents, reply=for_generation)
        rows = [self.framed(ids) for ids in encoded]
        if not rows or not all(map(len, rows)):
            raise UnmixError("There is no text to run the model on.")
        return self.padded(rows, "left" if for_generation else "right")

    def padded(self, rows: Sequence[Sequence[int] | np.ndarray], side: str) -> Tokens:
        padded = pad_sequence([torch.as_tensor(row).long() for row in rows], True, -1, side)
        return self.wrap(padded.where(padded >= 0, self.marker), padded >= 0)

    def framed(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """A text's ids as the model reads them."""
        return np.concatenate([[self.marker] * self.bos, ids, self._end]).astype(np.int32)

    def wrap(self, ids: Tensor, mask: Tensor | None = None) -> Tokens:
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        return Tokens(ids, mask, mask & ~torch.isin(ids, ids.new_tensor(self.framing)))

    @property
    def chats_have_bos(self) -> bool:
        """Whether the chat template itself begins with the marker."""
        text = self.render([{"role": "user", "content": "."}], True)
        return text.startswith(self.wrapped.decode([self.marker]))

    def text(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
        special = set(self.wrapped.all_special_ids)
        return "".join(self.pieces([token for token in ids if token not in special]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """One string for each token, such that joining them gives the text.

        A character split over several tokens goes to the last of them; the others are empty.
        """
        pieces = [self._decode((token,)) for token in ids]
        if "\ufffd" not in "".join(pieces):
            return pieces
        pieces.clear()
        pending: tuple[int, ...] = ()  # the tokens since the last whole character
        shown = 0
        for left, token in zip(reversed(range(len(ids))), ids, strict=True):
            text = self._decode(pending := (*pending, token))
            whole = text.rstrip("\ufffd") if left and len(pending) < 16 else text
            pieces.append(whole[shown:])
            pending, shown = ((), 0) if whole == text else (pending, max(shown, len(whole)))
        return pieces

    def _decode_uncached(self, ids: tuple[int, ...]) -> str:
        # Decoders drop the space at the start of a text, so put something before it.
        before, whole = (
            self.wrapped.decode([self.marker, *tail], clean_up_tokenization_spaces=False)
            for tail in ((), ids)
        )
        return whole.removeprefix(before)

    def render(self, document: Any, reply: bool) -> str:
        """A chat as its template spells it."""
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


def is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) and value else [None]
    return all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns)


def _is_ids(document: Document) -> bool:
    return not isinstance(document, str) and (not document or isinstance(document[0], int))
