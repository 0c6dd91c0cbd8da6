"""Dictionaries that are not trained. Each is fitted to raw inputs and targets [tokens, n]."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import ops
from unmix.core.codes import Codes
from unmix.core.dictionary import Dictionary


def neurons(h: Tensor, k: int) -> Dictionary:
    """The site's own coordinates: each token's k largest."""
    axes, zero = torch.eye(h.shape[1]).to(h), h.new_zeros(h.shape[1])
    return Dictionary(axes, zero, axes.clone(), zero.clone(), k, recipe="neurons")


def pca(h: Tensor, k: int) -> Dictionary:
    """Each principal axis, by falling variance, and its negative: each token's k largest."""
    axes = torch.linalg.eigh(h.T.cov().cpu())[1].T.flip(0).to(h)
    signed, mean = torch.stack([axes, -axes], 1).flatten(0, 1), h.mean(0)
    return Dictionary(signed, -signed @ mean, signed.clone(), mean, k, recipe="pca")


@torch.no_grad()
def random(
    h: Tensor, output: Tensor, width: int, l0: float, seed: int, *, thresholded: bool = False
) -> Dictionary:
    """Random directions, centred on the sample, with the one decoder scale that fits it best.

    The decoder is tied to the encoder. A transcoder's cannot be, so there each latent writes the
    mean of the outputs that it fires on.
    """
    noise = torch.randn(width, h.shape[1], generator=torch.Generator().manual_seed(~seed))
    directions, mean, tied = F.normalize(noise, dim=1).to(h), output.mean(0), output is h
    k = min(max(1, round(l0)), width)
    found = Dictionary(directions, -directions @ h.mean(0), directions, mean, k, recipe="random")
    h, wanted = h[:8192], output[:8192] - mean
    if thresholded:
        found = found.thresholded(h, l0)
    codes = found.encode(h)
    rows = directions if tied else F.normalize(_weighted_sums(codes, wanted), dim=1)
    guess = ops.decode(codes, rows)
    fit = (guess * wanted).sum() / guess.square().sum().clamp(min=1e-30)
    return replace(found, decoder=rows * fit)


def _weighted_sums(codes: Codes, rows: Tensor) -> Tensor:
    """codes.to_dense().T @ rows."""
    order, starts, tokens = codes.pattern.by_latent
    weights = codes.values[order]
    return F.embedding_bag(tokens, rows, starts[:-1], mode="sum", per_sample_weights=weights)
