"""Sparse products: one dense product a step, where a dense autoencoder spends five or six.

`top_k`, `above` and `batch_top_k` compute z = x Wᵀ + b without gradients and keep a few entries.
`attach` makes those entries differentiable and `decode` sums their decoder rows. Every other
product, forward and backward, touches the selected entries only, unless there are so many that a
dense product is quicker. Weights are [latents, n]; x is [tokens, n].
Selection computes in the precision of the W it is given, and returns values in that of x.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import ranks
from unmix.core.codes import Codes, Pattern
from unmix.core.hardware import chunk_bytes, products

CROWDED = 0.15  # the share of entries selected at which dense products win
_SAME_SIZE_INT = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_split = ContextVar("split", default=False)

P = ParamSpec("P")
Selection = Callable[Concatenate[Tensor, P], Codes]


@contextmanager
def split_among_ranks() -> Iterator[None]:
    """All ranks have the same x and W here, so each selects for its own share of the tokens."""
    before = _split.set(ranks.count() > 1)
    try:
        yield
    finally:
        _split.reset(before)


def _splittable(select: Selection[P]) -> Selection[P]:
    @wraps(select)
    def whole(x: Tensor, /, *arguments: P.args, **keywords: P.kwargs) -> Codes:
        if not _split.get():
            return select(x, *arguments, **keywords)
        first, last = (len(x) * (ranks.number() + i) // ranks.count() for i in (0, 1))
        own = select(x[first:last], *arguments, **keywords)
        width = own.shape[1]
        places, values = ranks.joined((own.tokens + first) * width + own.latents, own.values)
        return Codes(Pattern(places // width, places % width, (len(x), width)), values)

    return whole


@_splittable
@torch.no_grad()
def top_k(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
    """The positive entries among each token's k largest z."""
    values, latents = [], []
    for z in products(x, weight, bias):
        latents.append(largest(_bits(z), k))
        values.append(z.gather(1, latents[-1]))
    value, latent = torch.cat(values).flatten().to(x.dtype), torch.cat(latents).flatten()
    kept = (value > 0).nonzero()[:, 0]
    pattern = Pattern(kept // k, latent.index_select(0, kept), (len(x), len(weight)))
    return Codes(pattern, value.index_select(0, kept))


@_splittable
@torch.no_grad()
def above(x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor | float = 0.0) -> Codes:
    """The entries of z that exceed the threshold: one number, or one for each latent."""
    threshold = torch.as_tensor(threshold).to(bias).expand_as(bias)
    places, margins, start = [], [], 0
    for margin in products(x, weight, bias - threshold):
        found = _true(_bits(margin).clamp_(min=0).bool().flatten())
        places.append(found + start)
        margins.append(margin.flatten().index_select(0, found))
        start += margin.numel()
    place = torch.cat(places)
    pattern = Pattern(place // len(weight), place % len(weight), (len(x), len(weight)))
    excess = Codes(pattern, torch.cat(margins).to(x.dtype))
    return excess.with_values(excess.values + excess.each(threshold))


@torch.no_grad()
def batch_top_k(x: Tensor, weight: Tensor, bias: Tensor, k: int, guess: float = 0.0) -> Codes:
    """The positive entries among the k · tokens largest z of the whole batch.

    A `guess` a little under the smallest of them saves time. A wrong one only costs time.
    """
    for floor in (guess, guess / 2, 0.0):
        found = above(x, weight, bias, floor)
        if len(found.values) >= k * len(x) or not floor:
            break
    largest = found.values.topk(min(k * len(x), len(found.values)), sorted=False).indices
    return found.only(torch.zeros_like(found.values, dtype=torch.bool).index_fill_(0, largest, 1))


def attach(selected: Codes, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
    """The selected entries of x Wᵀ + b, now with gradients to x, W and b."""
    return selected.with_values(_Attach.apply(x, weight, bias, selected.values, selected.pattern))


def decode(codes: Codes, weight: Tensor, nonzero: Codes | None = None) -> Tensor:
    """codes.to_dense() @ weight, as [tokens, n].

    If many entries are zeros that are there only for their gradients, pass the rest as `nonzero`.
    """
    if _crowded(codes.pattern):
        return codes.to_dense().flatten(0, -2) @ weight
    return _Decode.apply(codes.values, weight, codes.pattern, nonzero or codes)


def norms(weight: Tensor) -> Tensor:
    """weight.norm(dim=1), with a gradient that takes one pass over the weights."""
    return _Norms.apply(weight)


def ungated(weight: Tensor, gate_bias: Tensor, r: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """A gated encoder as a weight, a bias and a threshold.

    The gate opens exactly where the magnitude, eʳ x Wᵀ + b, exceeds b − eʳ b_gate.
    """
    return r.exp()[:, None] * weight, bias, (bias - r.exp() * gate_bias).relu()


def _crowded(p: Pattern) -> bool:
    return len(p.latents) > CROWDED * math.prod(p.shape)


def _bits(z: Tensor) -> Tensor:
    """Positive floats sort as their bits do, and integers compare several times faster."""
    return z.view(_SAME_SIZE_INT[z.element_size()])


def _true(mask: Tensor) -> Tensor:
    """Where a flat mask is true. Looking at eight entries at a time is ten times as fast."""
    if len(mask) % 8:
        return mask.nonzero()[:, 0]
    words = mask.view(torch.int64)
    busy = words.nonzero()[:, 0]
    within = words.index_select(0, busy).view(torch.bool).nonzero()[:, 0]
    return busy.index_select(0, within >> 3) << 3 | within & 7


def largest(z: Tensor, k: int, fold: int = 4) -> Tensor:
    """Columns of each row's k largest entries: exact, and quicker than `topk` on wide rows.

    Fold the row into groups. The k largest entries lie in the k groups with the largest maxima.
    """
    rows, width = z.shape
    if width < 3 * fold * k:
        return z.topk(k, sorted=False).indices
    stride = width // fold
    groups = largest(z[:, : fold * stride].unflatten(1, (fold, stride)).amax(1), k)
    members = torch.arange(0, fold * stride, stride, device=z.device)[:, None]
    columns = (groups[:, None] + members).flatten(1)
    if width % fold:
        rest = torch.arange(fold * stride, width, device=z.device)
        columns = torch.cat([columns, rest.expand(rows, -1)], 1)
    return columns.gather(1, z.gather(1, columns).topk(k, sorted=False).indices)


def _bags(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Bag i is Σ weights[j] · table[rows[j]] over j in starts[i]:starts[i + 1]."""
    return F.embedding_bag(
        rows, table, starts[:-1], mode="sum", per_sample_weights=weights.contiguous()
    )


def _weight_gradient(weight: Tensor, p: Pattern, values: Tensor, table: Tensor) -> Tensor | None:
    """dense(values)ᵀ @ table.

    If the weight already holds a gradient, add to it in place and return None, as autograd would
    next: on a CPU, paging in a fresh gradient costs several times more than computing it.
    """
    if _crowded(p):
        return Codes(p, values).to_dense().flatten(0, -2).T @ table
    order, starts, tokens = p.by_latent
    values, table = values.index_select(0, order), table.contiguous()
    if not weight.is_leaf or weight.grad is None:
        return _bags(table, tokens, starts, values)
    size = max(1, chunk_bytes(table.device) // 2 // (table.shape[1] * table.element_size()))
    for first in range(0, len(weight), size):
        own = starts[first : first + size + 1]
        span = slice(int(own[0]), int(own[-1]))
        part = _bags(table, tokens[span], own - own[0], values[span])
        weight.grad[first : first + size].add_(part)
    return None


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, z: Tensor, p: Pattern) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.pattern = p
        return z.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), p = ctx.saved_tensors, ctx.pattern
        to_x = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_x = _bags(weight.detach(), p.latents, p.token_starts, grad)
        if ctx.needs_input_grad[1]:
            to_weight = _weight_gradient(weight, p, grad, x.detach())
        if ctx.needs_input_grad[2]:
            to_bias = p.sum_by_latent(grad)
        return to_x, to_weight, to_bias, None, None


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, weight: Tensor, p: Pattern, nonzero: Codes) -> Tensor:
        values = nonzero.values.detach()
        ctx.save_for_backward(values, weight)
        ctx.patterns = p, nonzero.pattern
        return _bags(weight.detach(), nonzero.latents, nonzero.pattern.token_starts, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), (p, nonzero) = ctx.saved_tensors, ctx.patterns
        to_values = to_weight = None
        if ctx.needs_input_grad[0]:
            # grad[token] · weight[latent] for each entry. This is embedding_bag's gradient for its
            # per-sample weights; with latents as the bags, it reads each decoder row once.
            order, starts, tokens = p.by_latent
            dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                weight, grad.contiguous(), tokens, starts[:-1], p.latents.index_select(0, order), 0
            )
            to_values = torch.empty_like(dots).scatter_(0, order, dots)
        if ctx.needs_input_grad[1]:
            to_weight = _weight_gradient(weight, nonzero, values, grad)
        return to_values, to_weight, None, None


class _Norms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        lengths = weight.norm(dim=1)
        ctx.save_for_backward(weight, lengths)
        return lengths

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        weight, lengths = ctx.saved_tensors
        factors = (grad / lengths.clamp(min=1e-30))[:, None]
        if not weight.is_leaf or weight.grad is None:
            return weight * factors
        weight.grad.addcmul_(weight, factors)  # in place, as in `_weight_gradient`
        return None
