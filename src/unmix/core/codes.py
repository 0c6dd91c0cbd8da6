"""Sparse codes: which latents fire on which tokens, and how strongly."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pattern:
    """The selected (token, latent) entries of a [..., width] array, sorted by token.

    Tokens are numbered in row-major order over the leading dimensions.
    """

    tokens: Tensor
    latents: Tensor
    shape: tuple[int, ...]

    @cached_property
    def token_starts(self) -> Tensor:
        return _starts(self.tokens, math.prod(self.shape[:-1]))

    @cached_property
    def by_latent(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts entries by latent; in that order, latents' starts and the tokens."""
        latents, order = self.latents.int().sort(stable=True)
        return order, _starts(latents, self.shape[-1]), self.tokens.index_select(0, order)

    def sum_by_latent(self, values: Tensor) -> Tensor:
        """Each latent's total, added in a fixed order: on a GPU, `scatter_add` has none."""
        order, starts, _ = self.by_latent
        return F.embedding_bag(order, values.contiguous()[:, None], starts[:-1], mode="sum")[:, 0]


def _starts(ordered: Tensor, count: int) -> Tensor:
    """count + 1 offsets: group i is ordered[starts[i]:starts[i + 1]]."""
    groups = torch.arange(count + 1, device=ordered.device, dtype=ordered.dtype)
    return torch.searchsorted(ordered, groups)


@dataclass(frozen=True, eq=False, repr=False)
class Codes:
    """A sparse [..., width] array: `values[i]` is latent `latents[i]` on token `tokens[i]`."""

    pattern: Pattern
    values: Tensor

    @property
    def tokens(self) -> Tensor:
        return self.pattern.tokens

    @property
    def latents(self) -> Tensor:
        return self.pattern.latents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pattern.shape

    def with_values(self, values: Tensor) -> "Codes":
        return replace(self, values=values)

    def each(self, per_latent: Tensor) -> Tensor:
        """For each entry, its latent's number in `per_latent` [width]."""
        return _Each.apply(per_latent, self.pattern)

    def only(self, keep: Tensor) -> "Codes":
        """The entries that the mask `keep` marks."""
        kept = keep.nonzero()[:, 0]
        tokens, latents, values = (
            t.gather(0, kept) for t in (self.tokens, self.latents, self.values)
        )
        return Codes(Pattern(tokens, latents, self.shape), values)

    def to_dense(self) -> Tensor:
        flat = self.values.new_zeros(math.prod(self.shape[:-1]), self.shape[-1])
        return flat.index_put((self.tokens, self.latents), self.values).view(self.shape)

    def latent(self, index: int) -> Tensor:
        """One latent's activation on every token, without making the rest dense."""
        own = self.latents == range(self.shape[-1])[index]
        flat = self.values.new_zeros(math.prod(self.shape[:-1]))
        return flat.index_put((self.tokens[own],), self.values[own]).view(self.shape[:-1])

    def l0(self) -> Tensor:
        """How many latents fire on each token."""
        return self.pattern.token_starts.diff().view(self.shape[:-1])

    def __repr__(self) -> str:
        return f"Codes(shape={self.shape}, nonzero={len(self.values)})"


class _Each(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, per_latent: Tensor, p: Pattern) -> Tensor:
        ctx.pattern = p
        return per_latent.gather(0, p.latents)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.pattern.sum_by_latent(grad), None
