"""How faithful a dictionary is on held-out tokens, in float32. docs/metrics.md defines each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unmix.core import ops
from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.stats import Estimate, Ratio, share
from unmix.evals.buffers import Buffers
from unmix.evals.splicing import Loss, spliced_losses
from unmix.inputs.activations import Activations, Captured

DENSE = 0.1  # a latent is dense if it fires on more than this share of tokens
FOLDS = 32


@dataclass(frozen=True)
class Fidelity:
    """BOS never counts. Outliers count only in the `all_tokens` figures.

    `l1` is Σ f‖d‖, in units where the variance is 1 a dimension. `folds` has the squared error and
    the variance of fixed groups of documents, so that two dictionaries can be compared in pairs.
    """

    tokens: int
    outliers: int
    fvu: Estimate
    fvu_all_tokens: Estimate
    mse: Estimate
    l0: Estimate
    l1: Estimate
    dead: Estimate
    dense: Estimate
    shrinkage: Estimate
    loss: Loss | None
    folds: list[tuple[float, float]]


@torch.no_grad()
def measure(
    dictionaries: Sequence[Dictionary], heldout: Activations, loss_tokens: int
) -> list[Fidelity]:
    """Measure dictionaries of one origin on the same tokens. Loss uses the first `loss_tokens`."""
    origin, shift = dictionaries[0].origin, dictionaries[0].decoder_bias
    tokens, each = Buffers(), [Buffers() for _ in dictionaries]
    counts = [torch.zeros(dictionary.width, dtype=torch.long) for dictionary in dictionaries]
    sums = {usual: _Spread(shift) for usual in (True, False)}
    for block in track(heldout, "Measuring", len(heldout)):
        x, h = (block.at[site][block.content] for site in (origin.site, origin.target))
        usual, documents = origin.usual(x, h), block.documents[block.content.cpu()]
        h = origin.wanted(h)
        tokens.add(document=documents, usual=usual)
        sums[True].add(h[usual], documents[usual.cpu()])
        sums[False].add(h, documents)
        for dictionary, columns, count in zip(dictionaries, each, counts, strict=True):
            codes = dictionary.encode(x)
            again = dictionary.decode(codes)
            count += codes.latents[usual[codes.tokens]].bincount(minlength=len(count)).cpu()
            columns.add(error=(h - again).square().sum(1), l0=codes.l0())
            columns.add(l1=ops.decode(codes, dictionary.decoder.norm(dim=1, keepdim=True))[:, 0])
            columns.add(size=again.square().sum(1), overlap=(h * again).sum(1))

    usual, documents = tokens["usual"], tokens["document"]
    losses: Sequence[Loss | None] = [None] * len(dictionaries)
    if isinstance(heldout, Captured) and heldout.model.causal:
        losses = spliced_losses(
            dictionaries, heldout, sums[True].mean.float().to(shift), loss_tokens
        )

    def ratio(top: Tensor, bottom: Tensor | None = None) -> Estimate:
        return Ratio.of(
            top[usual], 1 if bottom is None else bottom[usual], documents[usual]
        ).estimate()

    return [
        Fidelity(
            tokens=int(usual.sum()),
            outliers=int((~usual).sum()),
            fvu=replace(fvu.estimate(), n=int(usual.sum())),
            fvu_all_tokens=replace(
                sums[False].unexplained(columns["error"], documents).estimate(), n=len(usual)
            ),
            mse=ratio(columns["error"]),
            l0=ratio(columns["l0"]),
            l1=ratio(columns["l1"] * (int(usual.sum()) * len(shift) / fvu.bottom.sum()) ** 0.5),
            dead=share(int((count == 0).sum()), len(count)),
            dense=share(int((count > DENSE * usual.sum()).sum()), len(count)),
            shrinkage=ratio(columns["size"], columns["overlap"]),
            loss=loss,
            folds=_folds(fvu),
        )
        for columns, count, loss in zip(each, counts, losses, strict=True)
        for fvu in [sums[True].unexplained(columns["error"][usual], documents[usual])]
    ]


def _folds(fvu: Ratio) -> list[tuple[float, float]]:
    fold = np.unique(fvu.clusters, return_inverse=True)[1] % FOLDS
    return list(
        zip(*(np.bincount(fold, part).tolist() for part in (fvu.top, fvu.bottom)), strict=True)
    )


class _Spread:
    """Each document's Σ‖h − μ‖² about the mean μ of all documents, without keeping h."""

    def __init__(self, shift: Tensor) -> None:
        self.shift, self.columns = shift, Buffers()  # a rough mean, to keep the sums precise

    def add(self, h: Tensor, documents: Tensor) -> None:
        h = (h - self.shift).cpu().double()
        labels, index, counts = documents.unique(return_inverse=True, return_counts=True)
        self.columns.add(
            document=labels,
            count=counts,
            total=h.new_zeros(len(labels), h.shape[1]).index_add_(0, index, h),
            squares=index.bincount(h.square().sum(1)).double(),
        )

    @property
    def mean(self) -> Tensor:
        return self.columns["total"].sum(0) / self.columns["count"].sum() + self.shift.cpu()

    def unexplained(self, errors: Tensor, documents: Tensor) -> Ratio:
        c, mean = self.columns, self.mean - self.shift.cpu()
        spread = c["squares"] - 2 * c["total"] @ mean + c["count"] * (mean @ mean)
        top = torch.cat([errors, torch.zeros(len(spread))])
        bottom = torch.cat([torch.zeros(len(errors)), spread])
        return Ratio.of(top, bottom, torch.cat([documents, c["document"]]))
